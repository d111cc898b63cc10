"""Finding and opening input files, showing progress, and saying which file was at fault."""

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
from fedpace.common.errors import InputError

_UNREADABLE = (ValueError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError, csv.Error)


def is_litter(name: str) -> bool:
    """What macOS, Windows and editors leave among people's files."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "Thumbs.db", "desktop.ini")


def entries(folder: Path) -> list[Path]:
    """In order of name, which unlike a directory's own order is the same on every machine."""
    return sorted((p for p in folder.iterdir() if not is_litter(p.name)), key=lambda p: p.name)


def warn_of_unread(where: Path, names: list[str]) -> None:
    if names:
        more = f" and {len(names) - 8:,} more" * (len(names) > 8)
        warn(f"{where}: these files are not read: {', '.join(names[:8])}{more}.")


def suffix(path: PurePath) -> str:
    """In lower case, and looking through `.gz`."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(path)) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline="")


def progress_bar(amount: ProgressColumn | None = None) -> Progress:
    columns = "{task.description}", BarColumn(), amount or MofNCompleteColumn(), TimeElapsedColumn()
    return Progress(*columns, console=err, transient=True, disable=not err.is_terminal)


@contextmanager
def blame(where: object) -> Iterator[None]:
    """Turn a failure to read, or a ValueError that gives a cause, into a message with the place."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{where} is not UTF-8 text. Save it again as UTF-8.") from error
    except (OSError, *_UNREADABLE) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise InputError(f"{where}: {cause.rstrip('.')}.") from error
