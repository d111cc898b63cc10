"""Sources of tables or NumPy files: a single file, one for each split, or one for each user."""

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
from fedpace.data_prep.splits import ParsedName, SplitId, detect_split, parse_name, split_id_of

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
MAX_DEPTH = 3
_DOCUMENTATION = re.compile(r"read.?me|licen[cs]e|notes?|names|description|citation", re.IGNORECASE)


class DataFile(NamedTuple):
    """A file of samples, with the user and the split that its path names."""

    path: Path
    user: str | None = None
    split_id: SplitId = SplitId.TRAIN


def is_data(path: PurePath) -> bool:
    """Return whether the extension is a data format's, or a split's name as in `adult.test`."""
    return suffix(path) in SUFFIXES or split_id_of(suffix(path)[1:]) is not None


def find(folder: Path) -> list[DataFile]:
    """Return a folder's data files, training files first.

    A file's user is what remains of its path without the split's name.
    """
    files = sorted(_files_below(folder, MAX_DEPTH), key=lambda file: file.split_id)
    pooled = len({file.user for file in files if file.split_id == SplitId.TRAIN}) < 2
    return [f._replace(user=None if pooled else f.user or _stem(f.path)) for f in files]


def open_files(where: Path, files: list[DataFile], options: PrepareOptions) -> Source:
    """Open a set of tables or of NumPy files as one source."""
    limits.check_table(where, sum(file.path.stat().st_size for file in files))
    if where.is_dir():
        _warn_of_unread(where, [file.path for file in files])
    of_arrays = {suffix(file.path) in (".npz", ".npy") for file in files}
    if len(of_arrays) > 1:
        raise InputError(f"{where} holds both tables and NumPy files. Keep one kind.")
    names = {f.path: str(f.path.relative_to(where)) if files[1:] else None for f in files}
    if of_arrays == {False}:
        # Arrow takes a while to import.
        from fedpace.data_prep.sources.tables.readers import read_tables
        from fedpace.data_prep.sources.tables.sheet import SourceTable
        from fedpace.data_prep.sources.tables.table import open_tables

        parts, size = [], 0
        for path, user, split_id in files:
            for table, sheet_split in read_tables(path, options):
                limits.check_table(f"{where}, unpacked,", size := size + table.size)
                parts.append(SourceTable(table, user, sheet_split or split_id, names[path]))
        return open_tables(str(where), parts, options)
    limits.check_table(f"{where}, unpacked,", sum(arrays.unpacked_size(f.path) for f in files))
    blocks = []
    for path, user, split_id in files:
        for rows in arrays.read_numpy_file(path, options):
            count = len(rows.y)
            users = np.full(count, user, object) if user and rows.users is None else rows.users
            ids = rows.ids | ({"file": np.full(count, names[path], object)} if files[1:] else {})
            blocks.append(
                replace(rows, users=users, split_ids=np.maximum(rows.split_ids, split_id), ids=ids)
            )
    return arrays.open_blocks("NumPy arrays", blocks, options)


def _files_below(folder: Path, depth: int) -> list[DataFile]:
    folders = (path for path in entries(folder) if depth and path.is_dir())
    inner = {path.name: files for path in folders if (files := _files_below(path, depth - 1))}
    loose = _direct_files(folder)
    if loose and SplitId.TRAIN not in map(split_id_of, inner):
        held_out = {name: parsed for name in inner if (parsed := parse_name(name)).split_id}
        return loose + [
            f for name, parsed in held_out.items() for f in _within(parsed, inner[name])
        ]
    if split := detect_split(folder, inner):
        return [file for name, parsed in split.items() for file in _within(parsed, inner[name])]
    if len(inner) == 1:
        return next(iter(inner.values()))
    return [
        file for name, files in inner.items() for file in _within(ParsedName(None, name), files)
    ]


def _within(folder: ParsedName, files: list[DataFile]) -> list[DataFile]:
    """Apply the split and the user that a folder's name gives to the files inside it."""
    users = [parse_name(file.user or "").rest for file in files]
    if folder.rest:
        users = [f"{folder.rest}/{u}" if len(set(users)) > 1 else folder.rest for u in users]
    return [
        DataFile(file.path, user, folder.split_id or file.split_id)
        for file, user in zip(files, users, strict=True)
    ]


def _direct_files(folder: Path) -> list[DataFile]:
    inside = [path for path in entries(folder) if path.is_file()]
    paths = list(filter(is_data, inside))
    if SplitId.TEST in (split_id_of(_stem(path)) for path in paths):
        # A competition's sample submission, which is then listed among the unread files.
        paths = [path for path in paths if not path.stem.lower().endswith("submission")]
    # Beside other tables, a .txt file is more often about them.
    texts = (p for p in inside if suffix(p) == ".txt" and not _DOCUMENTATION.search(p.name))
    paths = sorted(paths + [path for path in texts if not paths or split_id_of(_stem(path))])
    stems = {_stem(path): path for path in paths}
    if len(stems) < len(paths):
        raise InputError(f"{folder} holds files that differ only in their type. Keep one of each.")
    if split := detect_split(folder, stems):
        return [
            DataFile(stems[stem], rest, split_id or SplitId.TRAIN)
            for stem, (split_id, rest) in split.items()
        ]
    return [DataFile(path, stem) for stem, path in stems.items()]


def _warn_of_unread(where: Path, read: list[Path]) -> None:
    used = {path for file in read for path in (file, *file.parents)}
    folders = {folder for folder in used - set(read) if folder.is_relative_to(where)}
    unread = {path for folder in folders for path in entries(folder)} - used
    warn_of_unread(where, [str(path.relative_to(where)) for path in sorted(unread)])


def _stem(path: Path) -> str:
    stem, split_id = Path(path.name.removesuffix(".gz")).stem, split_id_of(suffix(path)[1:])
    return stem if split_id is None else f"{stem}.{split_id.name.lower()}"
