"""Finding and opening input files, showing progress, and naming the file in read errors."""

import csv
import gzip
import io
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, cast

from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, TimeElapsedColumn

from fedpace.common.console import err, warn
from fedpace.common.errors import InputError, short_list

_UNREADABLE = (ValueError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError, csv.Error)


def is_system_file(name: str) -> bool:
    """Return whether a file is one that macOS, Windows or an editor leaves in a folder."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[Path]:
    """List a folder without its system files, sorted so that every machine gets the same order."""
    return sorted((p for p in folder.iterdir() if not is_system_file(p.name)), key=lambda p: p.name)


def warn_of_unread(where: Path, names: list[str]) -> None:
    """Warn that these files of a source are ignored, if there are any."""
    if names:
        warn(f"{where}: these files are not read: {short_list(names, 8)}.")


def suffix(path: PurePath) -> str:
    """Return the file's extension in lower case, ignoring a final `.gz`."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading, decompressing it if its name ends in `.gz`."""
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    """Open a UTF-8 text file, which may be gzipped."""
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline="")


def progress_bar(amount: ProgressColumn | None = None) -> Progress:
    """Return a progress bar that shows only on a terminal, and disappears when it is done."""
    columns = "{task.description}", BarColumn(), amount or MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=err, transient=True, disable=not err.is_terminal)


@contextmanager
def wrap_read_errors(where: object) -> Iterator[None]:
    """Turn a read failure or a ValueError into an InputError that starts with `where`."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{where} is not UTF-8 text. Save it again as UTF-8.") from error
    except (OSError, *_UNREADABLE) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"{where}: {cause.rstrip('.')}.") from error
