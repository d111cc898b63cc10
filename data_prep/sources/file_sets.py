"""Tables or NumPy files: one, one for each split, or one for each user."""

import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np

from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.files import entries, suffix, warn_of_unread
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import Source
from fedpace.data_prep.sources import arrays
from fedpace.data_prep.splits import Named, Side, read_name, side_of, split_of

SUFFIXES = (
    ".csv",
    ".tsv",
    ".data",
    ".parquet",
    ".pq",
    ".xlsx",
    ".xlsm",
    ".jsonl",
    ".ndjson",
    ".npz",
)
DEEPEST = 3
_PROSE = re.compile(r"read.?me|licen[cs]e|notes?|names|description|citation", re.IGNORECASE)


class DataFile(NamedTuple):
    path: Path
    user: str | None = None
    side: Side = Side.TRAIN


def is_data(path: PurePath) -> bool:
    """The extension may be a side's name, as in `adult.test`."""
    return suffix(path) in SUFFIXES or side_of(suffix(path)[1:]) is not None


def find(folder: Path) -> list[DataFile]:
    """With the training files first. A file's user is what its path says beside its side."""
    files = sorted(_below(folder, DEEPEST), key=lambda file: file.side)
    pooled = len({file.user for file in files if file.side == Side.TRAIN}) < 2
    return [f._replace(user=None if pooled else f.user or _stem(f.path)) for f in files]


def open_files(where: Path, files: list[DataFile], options: PrepareOptions) -> Source:
    limits.check_table(where, sum(file.path.stat().st_size for file in files))
    if where.is_dir():
        _warn_of_unread(where, [file.path for file in files])
    of_arrays = {suffix(file.path) in (".npz", ".npy") for file in files}
    if len(of_arrays) > 1:
        raise InputError(f"{where} holds both tables and NumPy files. Keep one kind.")
    names = {f.path: str(f.path.relative_to(where)) if files[1:] else None for f in files}
    if of_arrays == {False}:
        # Arrow takes a while to import.
        from fedpace.data_prep.sources.tables.reading import read_tables
        from fedpace.data_prep.sources.tables.sheet import Part
        from fedpace.data_prep.sources.tables.table import open_tables

        parts, size = [], 0
        for path, user, side in files:
            for table, own_side in read_tables(path, options):
                limits.check_table(f"{where}, unpacked,", size := size + table.size)
                parts.append(Part(table, user, own_side or side, names[path]))
        return open_tables(str(where), parts, options)
    limits.check_table(f"{where}, unpacked,", sum(arrays.unpacked_size(f.path) for f in files))
    blocks = []
    for path, user, side in files:
        for rows in arrays.read_numpy_file(path, options):
            count = len(rows.y)
            users = np.full(count, user, object) if user and rows.users is None else rows.users
            ids = rows.ids | ({"file": np.full(count, names[path], object)} if files[1:] else {})
            blocks.append(replace(rows, users=users, sides=np.maximum(rows.sides, side), ids=ids))
    return arrays.open_blocks("NumPy arrays", blocks, options)


def _below(folder: Path, depth: int) -> list[DataFile]:
    folders = (path for path in entries(folder) if depth and path.is_dir())
    inner = {path.name: files for path in folders if (files := _below(path, depth - 1))}
    loose = _loose(folder)
    if loose and Side.TRAIN not in map(side_of, inner):
        held = {name: named for name in inner if (named := read_name(name)).side}
        return loose + [f for name, named in held.items() for f in _within(named, inner[name])]
    if split := split_of(folder, inner):
        return [file for name, named in split.items() for file in _within(named, inner[name])]
    if len(inner) == 1:
        return next(iter(inner.values()))
    return [file for name, files in inner.items() for file in _within(Named(None, name), files)]


def _within(folder: Named, files: list[DataFile]) -> list[DataFile]:
    """The files of a folder that names their side, their user or both."""
    users = [read_name(file.user or "").rest for file in files]
    if folder.rest:
        users = [f"{folder.rest}/{u}" if len(set(users)) > 1 else folder.rest for u in users]
    return [
        DataFile(file.path, user, folder.side or file.side)
        for file, user in zip(files, users, strict=True)
    ]


def _loose(folder: Path) -> list[DataFile]:
    inside = [path for path in entries(folder) if path.is_file()]
    paths = list(filter(is_data, inside))
    if Side.TEST in (side_of(_stem(path)) for path in paths):
        # A competition's example of an answer, which is then named among the unread files.
        paths = [path for path in paths if not path.stem.lower().endswith("submission")]
    # Beside other tables, a .txt file is more often about them.
    texts = (p for p in inside if suffix(p) == ".txt" and not _PROSE.search(p.name))
    paths = sorted(paths + [path for path in texts if not paths or side_of(_stem(path))])
    stems = {_stem(path): path for path in paths}
    if len(stems) < len(paths):
        raise InputError(f"{folder} holds files that differ only in their type. Keep one of each.")
    if split := split_of(folder, stems):
        return [
            DataFile(stems[stem], rest, side or Side.TRAIN) for stem, (side, rest) in split.items()
        ]
    return [DataFile(path, stem) for stem, path in stems.items()]


def _warn_of_unread(where: Path, read: list[Path]) -> None:
    used = {path for file in read for path in (file, *file.parents)}
    folders = {folder for folder in used - set(read) if folder.is_relative_to(where)}
    unread = {path for folder in folders for path in entries(folder)} - used
    warn_of_unread(where, [str(path.relative_to(where)) for path in sorted(unread)])


def _stem(path: Path) -> str:
    stem, side = Path(path.name.removesuffix(".gz")).stem, side_of(suffix(path)[1:])
    return stem if side is None else f"{stem}.{side.name.lower()}"
