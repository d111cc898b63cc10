"""Writing a file so that a crash leaves either the old one or the new one, whole."""

import fcntl
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from fedpace.common.errors import InputError

_DRAFT = ".draft-"


def write_atomically(
    path: Path, content: bytes | Callable[[Path], object], *, replace: bool = True
) -> None:
    """`content` may be a function that writes to the path that it is given. Without `replace`, a
    file that is there by the end raises FileExistsError."""
    # The name ends as the file's does, since Keras goes by that.
    draft = path.with_name(f"{_DRAFT}{secrets.token_hex(4)}-{path.name}")
    try:
        if isinstance(content, bytes):
            draft.write_bytes(content)
        else:
            content(draft)
        sync(draft)
        if not replace:
            path.touch(exist_ok=False)
        draft.replace(path)
        sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those of this file that a killed process left. Only for one who holds the folder's lock."""
    for draft in path.parent.glob(f"{_DRAFT}*{path.name}"):
        draft.unlink()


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
    """Gives a file descriptor to close. The system drops the lock with the process, so none is
    ever stale."""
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
        raise InputError(f"Another fedpace command is writing {path}.") from error
    return handle


R = TypeVar("R", bound=BaseModel)


def read_record(path: Path, kind: type[R], newest_format: int, subject: str) -> R:
    """`subject` is what the folder should hold, such as "run"."""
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
    write_atomically(path, f"{record.model_dump_json(indent=2)}\n".encode())


def check_format(source: object, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{source} is in a newer format. Upgrade fedpace to read it.")
