"""Atomic writes, folder locks, and JSON records with a format version."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from fedpace.common.errors import InputError

_TEMPORARY_PREFIX = ".draft-"


def write_atomically(
    path: Path, content: bytes | Callable[[Path], object], *, replace: bool = True
) -> None:
    """Write a file so that a crash leaves either the old one or the whole new one.

    `content` may be a function that writes to the path that it is given. Without `replace`, an
    existing file raises FileExistsError.
    """
    # The temporary file keeps the extension, from which Keras chooses the format.
    temporary = path.with_name(f"{_TEMPORARY_PREFIX}{secrets.token_hex(4)}-{path.name}")
    try:
        if isinstance(content, bytes):
            temporary.write_bytes(content)
        else:
            content(temporary)
        sync(temporary)
        if not replace:
            path.touch(exist_ok=False)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def remove_temporary_files(path: Path) -> None:
    """Delete the temporary copies of a file that a killed process left.

    The caller must hold the folder's lock.
    """
    for temporary in path.parent.glob(f"{_TEMPORARY_PREFIX}*{path.name}"):
        temporary.unlink()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
        # On macOS, fsync leaves the bytes in the drive's cache. Network drives refuse this call.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            with suppress(OSError):
                fcntl.fcntl(handle, full_sync)
    finally:
        os.close(handle)


def lock_folder(path: Path, kind: str, *, create: bool) -> int:
    """Lock a folder for writing, and return a file descriptor that unlocks it when closed.

    The system releases the lock when the process ends, so it is never stale.
    """
    try:
        if create:
            path.mkdir(parents=True, exist_ok=True)
        handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"Cannot use {path} as a {kind} folder: {error.strerror}.") from error
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(handle)
        raise InputError(
            f"Another fedpace command is writing {path}. Wait for it, or use another folder."
        ) from error
    return handle


def is_locked(path: Path) -> bool:
    """Return whether a command holds a folder's lock."""
    handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(handle)
    return False


@contextmanager
def locked_folder(path: Path, kind: str) -> Iterator[None]:
    """Create a folder if need be, and hold its lock. A new one is removed if it stays empty."""
    is_new = not path.exists()
    handle = lock_folder(path, kind, create=True)
    try:
        yield
    finally:
        os.close(handle)
        if is_new:
            with suppress(OSError):
                path.rmdir()


R = TypeVar("R", bound=BaseModel)


def read_record(path: Path, kind: type[R], newest_format: int, subject: str) -> R:
    """Read and validate a versioned JSON file.

    `subject` names what its folder should hold, such as "run", for the error message.
    """
    try:
        # Unlike Python's parser, this one has a limit on nesting.
        fields = from_json(path.read_text(encoding="utf-8-sig"))
        check_format(path, fields["format"], newest_format)
        return kind.model_validate(fields)
    except OSError as error:
        raise InputError(f"{path.parent} holds no {subject}: {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {' '.join(str(error).split())[:200]}") from error


def write_record(path: Path, record: BaseModel) -> None:
    """Write a model to a JSON file atomically."""
    write_atomically(path, f"{record.model_dump_json(indent=2)}\n".encode())


def file_sha256(path: Path) -> str:
    """Return the digest of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_format(source: object, found: int, newest: int) -> None:
    """Refuse a file whose format is newer than this release can read."""
    if found > newest:
        raise InputError(f"{source} is in a newer format. Upgrade fedpace to read it.")
