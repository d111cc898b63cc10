"""Sources that are one block of rows: NumPy's .npz and MNIST's idx files."""

import math
import re
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.console import warn
from common.data.dataset import Samples
from data_prep import limits
from data_prep.files import blame, open_bytes
from data_prep.numeric import check_lengths, number_classes, numeric_coding
from data_prep.options import PrepareOptions
from data_prep.partition import rows_by_owner
from data_prep.source import Array, Coding, Source, User, take

IDX_NAME = re.compile(r"(.*?)(train|t10k|test)?[-_.]?(images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?")
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NPZ_NAME = re.compile(r"(?:(train|test)_)?(.*?)(?:_(train|test))?")
_NPZ_ROLES = {"x": "x", "images": "x", "features": "x", "y": "y", "labels": "y", "label": "y"}
_NPZ_ROLES |= {"user": "user", "users": "user"}


class Rows(NamedTuple):
    x: Array
    y: Array
    users: Array | None
    in_test: Array


def source_from_rows(name: str, coding: Coding, rows: Rows) -> Source:
    """Users are in the order of their first rows."""
    ids = np.full(len(rows.y), "0") if rows.users is None else rows.users.astype(str)
    names, firsts, owners = np.unique(ids, return_index=True, return_inverse=True)
    if names[0] == "":
        raise ValueError(f"sample {firsts[0]} has an empty user id")
    samples, held, users = Samples(rows.x, rows.y), rows_by_owner(owners, len(names)), []
    for owner in np.argsort(firsts):
        own, in_test = held[owner], rows.in_test[held[owner]]
        users.append(
            User(str(names[owner]), take(samples, own[~in_test]), take(samples, own[in_test]))
        )
    split = bool(rows.in_test.any())
    return Source(name, coding, [users], split=split, has_users=rows.users is not None)


def source_from_numbers(
    name: str, splits: list[dict[str, Array]], options: PrepareOptions
) -> Source:
    """`splits` has x, y and perhaps user, for train and perhaps for test."""
    for split in splits:
        if any(array.ndim == 0 for array in split.values()) or split["x"].dtype.kind not in "biuf":
            raise ValueError("x must be an array of numbers, and y an array of their labels")
        check_lengths(split["x"], split["y"])
        if split["y"].shape[1:] == (1,):
            split["y"] = split["y"][:, 0]
        if "user" in split and split["user"].shape != (len(split["y"]),):
            raise ValueError(f"user has shape {split['user'].shape}; it needs one id a sample")
        if split.keys() != splits[0].keys() or split["x"].shape[1:] != splits[0]["x"].shape[1:]:
            raise ValueError("train and test differ in their samples' shape, or in having users")
    arrays = {role: np.concatenate([split[role] for split in splits]) for role in splits[0]}
    coding = numeric_coding(arrays["x"], options)
    y, coding.class_names = number_classes(arrays["y"])
    in_test = np.arange(len(y)) >= len(splits[0]["y"])
    rows = Rows(coding.encode(arrays["x"]), y, arrays.get("user"), in_test)
    return source_from_rows(name, coding, rows)


def open_npz(path: Path, options: PrepareOptions) -> Source:
    with zipfile.ZipFile(path) as archive:
        size = sum(entry.file_size for entry in archive.infolist())
    limits.check_size(f"{path}, unpacked,", size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
    splits: dict[str, dict[str, Array]] = {}
    unused = []
    with np.load(path, allow_pickle=False) as arrays:
        for name in arrays.files:
            found = _NPZ_NAME.fullmatch(name.lower())
            if not found or not (role := _NPZ_ROLES.get(found[2])):
                unused.append(name)
                continue
            split = splits.setdefault(found[1] or found[3] or "train", {})
            if role in split:
                raise ValueError(f"more than one of {arrays.files} could be {role}")
            try:
                split[role] = np.asarray(arrays[name])
            except ValueError as error:
                cause = "holds Python objects or ragged rows" if "pickle" in str(error) else error
                raise ValueError(f"cannot read {name!r}: it {cause}") from None
        if "train" not in splits or any({"x", "y"} - split.keys() for split in splits.values()):
            raise ValueError(
                f"it holds {arrays.files}, not x and y, nor x_train, y_train, x_test and y_test"
            )
    if unused:
        warn(f"{path}: the arrays {unused} are not used. Ids go in one named user.")
    return source_from_numbers("NumPy arrays", [splits[s] for s in sorted(splits)[::-1]], options)


def open_idx(paths: list[Path], options: PrepareOptions) -> Source:
    splits: dict[str, dict[str, Path]] = {"train": {}}
    for path in paths:
        if found := IDX_NAME.fullmatch(path.name.lower()):
            split = splits.setdefault("test" if found[2] in ("t10k", "test") else "train", {})
            role = _NPZ_ROLES[found[3]]
            # A file and the .gz that it was unpacked from often lie side by side.
            if (
                split.setdefault(role, path).name != path.name.removesuffix(".gz")
                and split[role] != path
            ):
                raise ValueError(f"{split[role].name} and {path.name} are of different datasets")
    for name, files in splits.items():
        if len(files) < 2:
            raise ValueError(f"the {name} {'labels' if 'x' in files else 'images'} file is missing")
    arrays = [{role: _read_idx(path) for role, path in s.items()} for s in splits.values()]
    return source_from_numbers("idx files", arrays, options)


def _read_idx(path: Path) -> Array:
    with blame(path), open_bytes(path) as file:
        magic = file.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES:
            raise ValueError("it is not an idx file")
        dtype = np.dtype(_IDX_TYPES[magic[2]])
        shape = [int.from_bytes(file.read(4)) for _ in range(magic[3])]
        size = math.prod(shape) * dtype.itemsize
        limits.check_size(path, size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
        data = file.read(size + 1)
        if len(data) != size:
            raise ValueError(
                "it was cut short" if len(data) < size else "it is too long for its header"
            )
        return np.frombuffer(data, dtype).reshape(shape)
