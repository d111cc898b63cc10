"""Reading TensorFlow Federated's layout, which has an HDF5 group for each user."""

import math
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np
from numpy.typing import NDArray

from common.data.samples import Samples, Split

USER_BYTES = 2 * 10**9


def group_name(user: str) -> str:
    """A user's id as an HDF5 name, in which `/` would nest, NUL ends and `.` means the parent."""
    escaped = user.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return "%2E" if user == "." else escaped


class UserGroups:
    def __init__(
        self, examples: Mapping[Split, Any], features: tuple[str, str], ours: bool
    ) -> None:
        self._examples, self._features, self._is_ours = examples, features, ours

    def users(self) -> list[str]:
        names: list[bytes] = []
        for examples in self._examples.values():
            examples.id.links.iterate(names.append)
        users = {name.decode() for name in names}
        return sorted(map(unquote, users) if self._is_ours else users)

    def holds(self, user: str) -> bool:
        return any(self._group(user, split) for split in self._examples)

    def stored(self, user: str, split: Split) -> Samples | None:
        if not (group := self._group(user, split)):
            return None
        paths = (f"{group}/{feature}" for feature in self._features)
        return Samples(*(_array(self._examples[split], path, self._is_ours) for path in paths))

    def _group(self, user: str, split: Split) -> str | None:
        name = group_name(user) if self._is_ours else user
        return name if name and self._examples[split].id.links.exists(name.encode()) else None


def check_stored_size(stored: Any) -> None:
    """A small file can declare an HDF5 array of any size."""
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
