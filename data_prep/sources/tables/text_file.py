"""A text file that holds a table, in the encoding that it was saved in."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

from fedpace.common.console import note
from fedpace.common.data.cells import DELIMITERS, LINE_BYTES, read_rows
from fedpace.common.errors import InputError
from fedpace.common.text_encoding import CHUNK_BYTES, encoding_of
from fedpace.data_prep import limits
from fedpace.data_prep.files import open_bytes
from fedpace.data_prep.options import PrepareOptions


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    line_count: int
    delimiters = DELIMITERS

    @classmethod
    def scan(cls, path: Path, options: PrepareOptions) -> Self:
        """Checks the limits before any line is held in memory."""
        size = lines = unended = 0
        for chunk in _chunks(path):
            limits.check_table(f"{path}, unpacked,", size := size + len(chunk))
            ends = chunk.count(b"\n") or chunk.count(b"\r")
            lines, unended = lines + ends, 0 if ends else unended + len(chunk)
            if unended > LINE_BYTES:
                raise InputError(
                    f"{path}, line {lines + 1} is over the limit of {LINE_BYTES // 10**6} MB. A "
                    "table has one row on each line."
                )
        encoding = options.encoding or encoding_of(_chunks(path))
        if not (options.encoding or encoding.lower().startswith("utf-8")):
            note(f"{path} is read as {encoding}. --encoding names another.")
        return cls(path, encoding, lines + 1)

    @property
    def name(self) -> str:
        return str(self.path)

    def lines(self) -> Iterator[str]:
        try:
            with io.TextIOWrapper(open_bytes(self.path), self.encoding, newline="") as file:
                # Files that were joined end to end have a byte order mark each.
                yield from (line.removeprefix("\ufeff") for line in file)
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not all {self.encoding} text. Give its encoding with --encoding."
            ) from error

    def rows(self, delimiter: str, keep_empty: bool = False) -> Iterator[tuple[int, list[str]]]:
        return read_rows(self.lines(), delimiter, keep_empty)


def _chunks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        yield from iter(partial(file.read, CHUNK_BYTES), b"")
