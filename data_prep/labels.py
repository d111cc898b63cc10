"""Labels, by the same rules for every source. A ValueError gives a cause."""

import unicodedata
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.console import note, warn
from fedpace.common.data.cells import read_number
from fedpace.data_prep import limits
from fedpace.data_prep.options import PrepareOptions, StartAgain

Array = NDArray[Any]
# More different numbers than this, unless they count from 0, look like measurements.
FEW_CODES = 20
# Shorter words can well differ only in case, as `a` and `A` or `Co` and `CO` do.
SHORTEST_RESPELT = 3
NO_SEGMENTATION = "fedpace learns one label for a sample, and cannot do segmentation by masks yet"


class Labels:
    """Turns a source's labels into class numbers, or into targets for regression."""

    def __init__(self, options: PrepareOptions, numbered: tuple[str, ...] = ()) -> None:
        """`numbered` has the names of a known dataset's classes, which it gives by number."""
        like = options.like_schema
        self.task = like.task if like else options.task
        self.ignored, self._numbered = not options.labelled, numbered
        self._stated: dict[str, int] = {}
        self._seen: dict[str, int] = {}
        if names := like.labels if like else options.labels:
            self._state(tuple(map(str, range(len(names)))) if names == numbered else names)
        self.were_given, self._are_classes = bool(names), "task" in options.given

    @property
    def stated(self) -> Collection[str]:
        return self._stated

    def encode_all(self, labels: Any, are_names: bool = False) -> Array:
        """For a source whose labels are all at hand. Names are never taken for class numbers."""
        if self.task == "classification" and not (self._stated or self.ignored):
            self._state(_classes(_named(labels)[0], are_names, self._are_classes))
        return self.encode(labels)

    def encode(self, labels: Any) -> Array:
        """For a part of a source. Until `settle` has passed, the numbers are only a guess."""
        if self.ignored:
            return np.zeros(len(labels), np.int32)
        if self.task == "regression":
            return _targets(labels)
        names, rows = _named(labels)
        return np.array([self._number(name) for name in names], np.int32)[rows]

    def settle(self) -> None:
        """Call it once every label has been seen."""
        numbers = [_class_number(name) for name in self._seen]
        if self._numbered and all(n is not None and n < len(self._numbered) for n in numbers):
            return
        classes = _classes(self._seen, are_classes=self._are_classes) if self._seen else ()
        if any(classes[number : number + 1] != (name,) for name, number in self._seen.items()):
            raise StartAgain({"labels": classes})

    def schema_fields(self) -> dict[str, Any]:
        if self.task == "regression":
            return {"task": self.task, "classes": 1, "class_names": ()}
        if not (names := tuple(self._stated)):
            return {}
        plain = names == tuple(map(str, range(len(names))))
        own = self._numbered if len(names) == len(self._numbered) else ()
        return {"classes": len(names), "class_names": own if plain else names}

    def _state(self, names: tuple[str, ...]) -> None:
        self._stated = {name: number for number, name in enumerate(names)}

    def _number(self, name: str) -> int:
        if not self._stated:
            if len(self._seen) > limits.CLASSES:
                _classes(self._seen)
            return self._seen.setdefault(name, _class_number(name) or 0)
        if name in self._stated:
            return self._stated[name]
        if (same := respelling(name, self._stated)) is None:
            shown = ", ".join(list(self._stated)[:12]) + ", ..." * (len(self._stated) > 12)
            raise ValueError(f"the label {name!r} is not among the classes {shown}")
        return self._stated[same]


def respelling(name: str, known: Collection[str]) -> str | None:
    """The one known name that is the same number, or the same word in other case."""
    fitting = [other for other in known if plain_spelling(other) == plain_spelling(name)]
    return fitting[0] if len(fitting) == 1 else None


def plain_spelling(text: str) -> str:
    """The same for all spellings of a number, and for a word in any case or with a full stop."""
    if (number := read_number(text, ".")) is not None:
        return number_name(number)
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".\0")


def commonest_spellings(names: list[str], counts: Array) -> list[str]:
    """Each name in the commonest of its spellings."""
    usual: dict[str, str] = {}
    found, said = list(names), False
    for index in np.lexsort((np.array(names), -counts)) if names else []:
        name, plain = names[index], plain_spelling(names[index])
        if (other := usual.setdefault(plain, name)) == name:
            continue
        if len(plain) >= SHORTEST_RESPELT or plain == "no" or name.strip(".") == other.strip("."):
            found[index] = other
        if not said and found[index] == other:
            note(f"{name!r} and {other!r} look alike, and are both read as {other!r}.")
        elif not said:
            warn(f"{name!r} and {other!r} look alike, and are kept apart.")
        said = True
    return found


def with_one_spelling(labels: Array, stated: Collection[str]) -> Array:
    if labels.dtype.kind != "U" or labels.ndim != 1 or stated:
        return labels
    names, rows, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(np.array(commonest_spellings(names.tolist(), counts))[rows])


def number_name(number: float) -> str:
    return f"{number + 0.0:.15g}"


def in_order(names: Collection[str]) -> list[str]:
    numbers = {name: read_number(name, ".") for name in names}
    by_value = None not in numbers.values()
    return sorted(names, key=lambda name: (numbers[name] if by_value else 0, name))


def _named(labels: Any) -> tuple[list[str], Array]:
    """The different labels as text, and each sample's place among them."""
    distinct, rows = np.unique(_one_each(labels), return_inverse=True)
    if distinct.dtype.kind == "f" and not np.isfinite(distinct).all():
        raise ValueError("a label is NaN, null or infinite")
    if distinct.dtype.kind == "f":
        # By way of text, or float32's 0.1 would be called 0.100000001.
        return [number_name(float(str(value))) for value in distinct], rows
    if distinct.dtype.kind in "biu":
        return [str(int(value)) for value in distinct], rows
    texts = [text.decode() if isinstance(text, bytes) else text for text in distinct.tolist()]
    if "" in texts:
        raise ValueError("a label is empty")
    numbers = {number: None for text in texts if (number := read_number(text, ".")) is not None}
    return list(map(number_name, numbers)) if len(numbers) == len(texts) else texts, rows


def _one_each(labels: Any) -> Array:
    wanted = "y must hold one label for each sample, or a row with a single 1"
    try:
        y = np.asarray(labels)
        y = y.astype(np.float64) if y.dtype.kind not in "biufSU" else y
    except (TypeError, ValueError):
        raise ValueError(wanted) from None
    if y.ndim == 2 and y.shape[1] > 1 and y.dtype.kind in "biuf":
        if not (one_hot := ((y == 0) | (y == 1)).all(axis=1) & (y.sum(axis=1) == 1)).all():
            raise ValueError(f"{wanted}, and row {np.argmin(one_hot)} is neither")
        return np.asarray(y.argmax(axis=1))
    if y.ndim == 0 or y.size != len(y):
        raise ValueError(f"{wanted}, and it has shape {y.shape}{_if_masks(y)}")
    return y.reshape(-1)


def _targets(labels: Any) -> Array:
    try:
        with np.errstate(over="ignore"):
            y = np.asarray(labels).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"regression needs numbers as labels ({error})") from None
    if y.ndim == 0 or y.size != len(y):
        raise ValueError(
            f"y has shape {y.shape}; regression needs one number a sample{_if_masks(y)}"
        )
    if not (finite := np.isfinite(y)).all():
        raise ValueError(f"the label of sample {np.argmin(finite)} is NaN, null or infinite")
    return y.reshape(-1)


def _if_masks(y: Array) -> str:
    return f". {NO_SEGMENTATION}" * (y.ndim > 2)


def _class_number(name: str) -> int | None:
    is_number = name.isascii() and name.isdecimal() and len(name) < 9 and name == str(int(name))
    return int(name) if is_number and int(name) < limits.CLASSES else None


def _classes(
    names: Collection[str], are_names: bool = False, are_classes: bool = False
) -> tuple[str, ...]:
    """Labels that count from 0 keep their numbers, even with a few left out."""
    numbers = [number for name in names if (number := _class_number(name)) is not None]
    if len(numbers) == len(names) and not are_names:
        count = max(numbers, default=0) + 1
        if count <= 2 * len(numbers) and (0 in numbers or count == 2):
            return tuple(map(str, range(count)))
    values = [value for name in names if (value := read_number(name, ".")) is not None]
    if len(values) == len(names) > FEW_CODES and not are_names:
        doubt = f"{len(names):,} or more different numbers are the labels"
        remedy = "If they are measurements, add --task regression"
        if len(names) > limits.CLASSES or any(value != round(value) for value in values):
            raise ValueError(f"{doubt}. {remedy}. If they are classes, list them in --labels")
        if not are_classes:
            raise ValueError(f"{doubt}. {remedy}. If they are classes, add --task classification")
    if len(names) > limits.CLASSES:
        raise ValueError(f"there are more different labels than the limit of {limits.CLASSES:,}")
    return tuple(in_order(names))
