"""Writing a file so that a crash leaves either the old one or the new one, whole."""

import fcntl
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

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
