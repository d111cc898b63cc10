"""Tables or NumPy files: one, one for each split, or one for each user."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.errors import InputError
from data_prep import limits
from data_prep.files import entries, suffix, warn_of_unread
from data_prep.options import PrepareOptions
from data_prep.source import Source
from data_prep.sources import arrays
from data_prep.splits import role_of, split_of

SUFFIXES = (".csv", ".tsv", ".data", ".parquet", ".pq", ".npz")


class DataFile(NamedTuple):
    path: Path
    user: str | None = None
    in_test: bool = False


def find(folder: Path) -> list[DataFile]:
    inner = {p.name: files for p in entries(folder) if p.is_dir() and (files := _files(p))}
    if split := split_of(folder, inner):
        found = [DataFile(p, _stem(p), in_test) for n, in_test in split.items() for p in inner[n]]
        pooled = all(len(inner[name]) == 1 for name in split)
        return _in_order([file._replace(user=None) if pooled else file for file in found])
    files = _files(folder)
    if len(files) > 1 and (split := split_of(folder, {role_of(_stem(p)) or p.name for p in files})):
        roles = {path: role_of(_stem(path)) or "" for path in files}
        found = [DataFile(p, _owner(p), split[role]) for p, role in roles.items() if role in split]
        pooled = len({file.user for file in found}) == 1
        return _in_order([file._replace(user=None) if pooled else file for file in found])
    if len({_stem(path) for path in files}) < len(files):
        raise InputError(f"{folder} holds files that differ only in their type. Keep one of each.")
    return [DataFile(path, _stem(path) if len(files) > 1 else None) for path in files]


def open_files(where: Path, files: list[DataFile], options: PrepareOptions) -> Source:
    size = sum(file.path.stat().st_size for file in files)
    limits.check_size(where, size, limits.TABLE_BYTES, "Use LEAF JSON shards.")
    if where.is_dir():
        _warn_of_unread(where, [file.path for file in files])
    of_arrays = {suffix(file.path) in (".npz", ".npy") for file in files}
    if len(of_arrays) > 1:
        raise InputError(f"{where} holds both tables and NumPy files. Keep one kind.")
    if of_arrays == {False}:
        # Arrow takes a while to import.
        from data_prep.sources.tables.sheet import Part
        from data_prep.sources.tables.table import open_tables, read_table

        parts = [Part(read_table(path, options), user, in_test) for path, user, in_test in files]
        return open_tables(str(where), parts, options)
    blocks = []
    for path, user, in_test in files:
        for block in arrays.read_numpy_file(path, options):
            owners = np.full(len(block.y), user) if user and block.users is None else block.users
            blocks.append(block._replace(users=owners, in_test=in_test or block.in_test))
    return arrays.open_blocks("NumPy arrays", blocks, options)


def _warn_of_unread(where: Path, read: list[Path]) -> None:
    folders = dict.fromkeys([where, *(path.parent for path in read)])
    present = {path for folder in folders for path in entries(folder) if path.is_file()}
    warn_of_unread(where, [str(path.relative_to(where)) for path in sorted(present - set(read))])


def _files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if suffix(path) in SUFFIXES and path.is_file()]


def _in_order(files: list[DataFile]) -> list[DataFile]:
    return sorted(files, key=lambda file: file.in_test)


def _stem(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).stem


def _owner(path: Path) -> str:
    """What comes before the split's name, as in `north_train`."""
    stem = _stem(path)
    starts = (i + 1 for i, letter in enumerate(stem) if letter in "-_. ")
    return stem[: max((start for start in starts if role_of(stem[start:])), default=1) - 1]
