"""TensorFlow Federated's layout, with an HDF5 group for each user.

fedpace writes it for datasets with few users. Other tools' files store no schema, so one is
inferred.
"""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.samples import Samples, Split
from fedpace.common.data.schema import MOST_CLASSES, Schema, has_light_background
from fedpace.common.errors import InputError

SUFFIXES = (".h5", ".hdf5")
_CONVERT = "Convert it with `fedpace prepare` first."
_SAMPLES, _LABELS = ("pixels", "image", "x"), ("label", "y")


def find_pair(path: Path) -> tuple[Path, Path]:
    """Return the train and test files, given their folder or the train file."""
    if path.is_file():
        trains = [path]
    elif (path / "train.h5").is_file():
        trains = [path / "train.h5"]
    else:
        trains = sorted(p for p in path.glob("*train*") if not p.name.startswith("."))
    trains = [p for p in trains if p.suffix in SUFFIXES and "train" in p.name]
    if not trains:
        missing = (
            f"{path} is not a train.h5" if path.is_file() else f"{path / 'train.h5'} does not exist"
        )
        raise InputError(f"{missing}. `fedpace prepare` makes a dataset.")
    if len(trains) > 1:
        names = ", ".join(p.name for p in trains)
        raise InputError(f"{path} holds several datasets ({names}). Give the path of one of these.")
    test = trains[0].with_name("test".join(trains[0].name.rsplit("train", 1)))
    if not test.is_file():
        raise InputError(f"{test} does not exist. `fedpace prepare` makes a dataset.")
    return trains[0], test


def feature_names(name: str, examples: Any) -> tuple[str, str]:
    """Return the names of the arrays that hold the first user's inputs and labels."""
    if not len(examples):
        raise InputError(f"{name} has no users.")
    members = list(examples[next(iter(examples))])
    if "snippets" in members:
        raise InputError(f"{name} holds raw text. {_CONVERT}")
    samples, labels = ([n for n in known if n in members] for known in (_SAMPLES, _LABELS))
    if not samples or not labels:
        raise InputError(
            f"{name}: users hold {members}, but need one of {_SAMPLES} and one of {_LABELS}."
        )
    return samples[0], labels[0]


def infer_schema(name: str, splits: list[Any], feature: str, label: str) -> Schema:
    """Infer the schema of another tool's files, reading every label to count the classes."""
    first, highest = None, 0
    for examples in splits:
        for user, group in examples.items():
            for member in (feature, label):
                check_stored_size(group[member])
            y = group[label][()]
            if y.dtype.kind not in "biuf" or not (np.isfinite(y) & (y == np.rint(y))).all():
                raise InputError(
                    f"{name}: user {user!r} has labels that are not whole numbers. {_CONVERT}"
                )
            highest = max(highest, int(y.max(initial=0)))
            if highest >= MOST_CLASSES:
                raise InputError(
                    f"{name}: user {user!r} has labels over {MOST_CLASSES - 1}. {_CONVERT}"
                )
            if first is None and len(y):
                first = group[feature][:1000]
    if first is None or first.dtype.kind not in "iuf" or not 2 <= first.ndim <= 4:
        raise InputError(f"{name}: {feature!r} holds no images or vectors of numbers. {_CONVERT}")
    image = first.ndim > 2
    white = 1 if first.dtype.kind == "f" else 255
    return Schema(
        kind="image" if image else "vector",
        shape=first.shape[1:],
        classes=highest + 1,
        default_model="cnn" if image else "softmax",
        light_background=has_light_background(first / white),
    )


USER_BYTES = 2 * 10**9


def group_name(user: str) -> str:
    """Escape a user's id as an HDF5 name, in which `/`, NUL and `.` have special meanings."""
    escaped = user.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return "%2E" if user == "." else escaped


class GroupReader:
    """A reader of the layout with an HDF5 group for each user."""

    def __init__(
        self, examples: Mapping[Split, Any], features: tuple[str, str], is_ours: bool
    ) -> None:
        self._examples, self._features, self._is_ours = examples, features, is_ours

    def users(self) -> list[str]:
        """Return the sorted ids of the users in either file."""
        names: list[bytes] = []
        for examples in self._examples.values():
            examples.id.links.iterate(names.append)
        users = {name.decode() for name in names}
        return sorted(map(unquote, users) if self._is_ours else users)

    def has_user(self, user: str) -> bool:
        """Return whether either file has that user."""
        return any(self._group(user, split) for split in self._examples)

    def stored(self, user: str, split: Split) -> Samples | None:
        """Return a user's samples in a split, or None if that file lacks the user."""
        if not (group := self._group(user, split)):
            return None
        paths = (f"{group}/{feature}" for feature in self._features)
        return Samples(*(_array(self._examples[split], path, self._is_ours) for path in paths))

    def _group(self, user: str, split: Split) -> str | None:
        name = group_name(user) if self._is_ours else user
        return name if name and self._examples[split].id.links.exists(name.encode()) else None


def check_stored_size(stored: Any) -> None:
    """Refuse an HDF5 array that is too large to read, which even a small file can declare."""
    if math.prod(stored.shape) * stored.dtype.itemsize > USER_BYTES:
        raise ValueError(f"one user's samples are over the limit of {USER_BYTES / 10**9:g} GB")


def _array(group: Any, path: str, is_ours: bool) -> NDArray[Any]:
    # h5py's low-level calls, because its objects cost more than reading a small user does.
    stored = h5py.h5d.open(group.id, path.encode())
    if not is_ours:
        check_stored_size(stored)
    array = np.empty(stored.shape, stored.dtype)
    if array.size:
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array
