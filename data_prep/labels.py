"""Encoding labels, by the same rules for every source. Bad labels raise ValueError."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.console import note, warn
from fedpace.common.data.cells import read_number
from fedpace.common.data.spellings import (
    are_one_word,
    class_number,
    in_order,
    normalize_spelling,
    number_name,
    numbered_classes,
)
from fedpace.common.errors import short_list
from fedpace.data_prep import limits
from fedpace.data_prep.missing import real_words
from fedpace.data_prep.options import PrepareOptions, RestartConversion

Array = NDArray[Any]
# More different numbers than this, unless they count from 0, look like measurements.
MAX_CLASS_CODES = 20


class LabelEncoder:
    """An encoder from a source's labels to class numbers, or to targets for regression."""

    def __init__(self, options: PrepareOptions, known_names: tuple[str, ...] = ()) -> None:
        """`known_names` are the class names of a known dataset whose labels are numbers."""
        like = options.like_schema
        self.task = like.task if like else options.task
        self.ignored, self._known_names = not options.labelled, known_names
        self._class_numbers: dict[str, int] = {}
        self._seen: dict[str, int] = {}
        if names := like.labels if like else options.labels:
            self._fix_classes(tuple(map(str, range(len(names)))) if names == known_names else names)
        self.were_given, self._are_classes = bool(names), "task" in options.given
        self.several: dict[str, Any] = {}
        """The fields of the schema, if a sample has several labels."""

    @property
    def class_names(self) -> Collection[str]:
        """The names of the classes, or nothing if they are not fixed yet."""
        return self._class_numbers

    def encode_all(self, labels: Any, are_names: bool = False) -> Array:
        """Fix the classes from all of a source's labels, and encode those.

        With `are_names`, labels such as "3" are never taken for class numbers.
        """
        if self.task == "classification" and not (self._class_numbers or self.ignored):
            self._fix_classes(
                _class_names(_distinct_labels(labels)[0], are_names, self._are_classes)
            )
        return self.encode(labels)

    def encode(self, labels: Any) -> Array:
        """Encode some of a source's labels. The numbers are provisional until `finalize` passes."""
        if self.ignored:
            return np.zeros(len(labels), np.int32)
        if self.task == "regression":
            return _targets(labels)
        names, rows = _distinct_labels(labels)
        return np.array([self._number(name) for name in names], np.int32)[rows]

    def finalize(self) -> None:
        """Restart the conversion if the provisional class numbers were wrong.

        Call it once every label has been seen.
        """
        numbers = [class_number(name) for name in self._seen]
        if self._known_names and all(n is not None and n < len(self._known_names) for n in numbers):
            return
        classes = _class_names(self._seen, are_classes=self._are_classes) if self._seen else ()
        if any(classes[number : number + 1] != (name,) for name, number in self._seen.items()):
            raise RestartConversion({"labels": classes})

    def schema_fields(self) -> dict[str, Any]:
        """Return the fields of the schema that describe the labels."""
        if self.several:
            return self.several
        if self.task == "regression":
            return {"task": self.task, "classes": 1, "class_names": ()}
        if not (names := tuple(self._class_numbers)):
            return {}
        plain = names == tuple(map(str, range(len(names))))
        known = self._known_names if len(names) == len(self._known_names) else ()
        return {"classes": len(names), "class_names": known if plain else names}

    def _fix_classes(self, names: tuple[str, ...]) -> None:
        self._class_numbers = {name: number for number, name in enumerate(names)}

    def _number(self, name: str) -> int:
        if not self._class_numbers:
            if len(self._seen) > limits.CLASSES:
                _class_names(self._seen)
            return self._seen.setdefault(name, class_number(name) or 0)
        if name in self._class_numbers:
            return self._class_numbers[name]
        if (same := _other_spelling(name, self._class_numbers)) is None:
            classes = short_list(list(self._class_numbers))
            raise ValueError(
                f"the label {name!r} is not among the classes {classes}. Correct it, or list all "
                "the classes in --labels"
            )
        return self._class_numbers[same]


def _other_spelling(name: str, known: Collection[str]) -> str | None:
    """Return the one known name that is another spelling of `name`, or None."""
    fitting = [other for other in known if normalize_spelling(other) == normalize_spelling(name)]
    return fitting[0] if len(fitting) == 1 else None


def commonest_spellings(names: list[str], counts: Array) -> list[str]:
    """Replace each name with the most frequent of its spellings."""
    usual: dict[str, str] = {}
    found, reported = list(names), False
    for index in np.lexsort((np.array(names), -counts)) if names else []:
        name, plain = names[index], normalize_spelling(names[index])
        if (other := usual.setdefault(plain, name)) == name:
            continue
        if are_one_word(name, other):
            found[index] = other
        if not reported and found[index] == other:
            note(f"{name!r} and {other!r} look alike, and are both read as {other!r}.")
        elif not reported:
            warn(f"{name!r} and {other!r} look alike, and are kept apart. Correct any typo.")
        reported = True
    return found


def with_one_spelling(labels: Array, class_names: Collection[str]) -> Array:
    """Unify the spellings of text labels, unless the classes were listed."""
    if labels.dtype.kind != "U" or labels.ndim != 1 or class_names:
        return labels
    names, rows, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(np.array(commonest_spellings(names.tolist(), counts))[rows])


def _distinct_labels(labels: Any) -> tuple[list[str], Array]:
    """Return the distinct labels as text, and each sample's index among them."""
    distinct, rows = np.unique(_flat_labels(labels), return_inverse=True)
    if distinct.dtype.kind == "f" and not np.isfinite(distinct).all():
        raise ValueError("a label is NaN, null or infinite. Correct it, or remove that sample")
    if distinct.dtype.kind == "f":
        # Through text, since float32's 0.1 would otherwise be named 0.100000001.
        return [number_name(float(str(value))) for value in distinct], rows
    if distinct.dtype.kind in "biu":
        return [str(int(value)) for value in distinct], rows
    texts = [text.decode() if isinstance(text, bytes) else text for text in distinct.tolist()]
    if "" in texts:
        raise ValueError("a label is empty. Fill it in, or remove that sample")
    numbers = {number: None for text in texts if (number := read_number(text, ".")) is not None}
    return list(map(number_name, numbers)) if len(numbers) == len(texts) else texts, rows


def _flat_labels(labels: Any) -> Array:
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
        raise ValueError(f"{wanted}, and it has shape {y.shape}")
    return y.reshape(-1)


def _targets(labels: Any) -> Array:
    try:
        with np.errstate(over="ignore"):
            y = np.asarray(labels).astype(np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"regression needs numbers as labels ({error})") from None
    if y.ndim == 0 or y.size != len(y):
        raise ValueError(
            f"y has shape {y.shape}; regression needs a number or a row for each sample"
        )
    if not (finite := np.isfinite(y)).all():
        raise ValueError(f"the label of sample {np.argmin(finite)} is NaN, null or infinite")
    return y.reshape(-1)


def _class_names(
    names: Collection[str], are_names: bool = False, are_classes: bool = False
) -> tuple[str, ...]:
    """Return the class names for these labels."""
    if not are_names and (numbered := numbered_classes(names)):
        return numbered
    numbers = {} if are_names else {name: read_number(name, ".") for name in names}
    words = [name for name, value in numbers.items() if value is None]
    if markers := sorted(set(words).difference(real_words(words, is_label=True))):
        raise ValueError(
            f"the label {markers[0]!r} stands for a missing value. Correct it, or remove that "
            "sample. If it is a class, list the classes in --labels"
        )
    values = [value for value in numbers.values() if value is not None]
    if len(values) == len(names) > MAX_CLASS_CODES:
        finding = f"{len(names):,} or more different numbers are the labels"
        remedy = "If they are measurements, add --task regression"
        if len(names) > limits.CLASSES or any(value != round(value) for value in values):
            raise ValueError(f"{finding}. {remedy}. If they are classes, list them in --labels")
        if not are_classes:
            raise ValueError(f"{finding}. {remedy}. If they are classes, add --task classification")
    if len(names) > limits.CLASSES:
        raise ValueError(
            f"there are more different labels than the limit of {limits.CLASSES:,}. Merge some"
        )
    return tuple(in_order(names))
