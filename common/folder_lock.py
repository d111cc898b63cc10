"""Keeping a folder to one command at a time."""

import fcntl
import os
from pathlib import Path

from common.errors import InputError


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
