"""What a real node keeps on its disk for one run: its users' states and privacy accounts.

A node cannot know whether the server will accept a trip, or lose it in a crash. So each trip writes
a new version, and the server names the one that the next trip starts from.
"""

import hashlib
import os
import secrets
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedpace.common.environment import STATE_VARIABLE
from fedpace.common.errors import RunError
from fedpace.common.files import check_format, remove_temporary_files, write_atomically
from fedpace.common.parts import UserState
from fedpace.common.protocol.messages import ClientState

FORMAT = 1
# Where the nodes of `--on cluster` keep theirs, within the run folder.
IN_RUN_FOLDER = "nodes"
# A version is its trip's round followed by random bits, since a round can be run twice.
RANDOM_BITS = 32


def default_root() -> Path:
    """Return the folder in which a node keeps its files unless it is given another."""
    states = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(os.environ.get(STATE_VARIABLE) or Path(states, "fedpace"))


class NodeFolder:
    """One run's files under a node's folder. Several nodes may share it."""

    def __init__(self, root: Path, run: str) -> None:
        self.path = root / run

    def read(self, user: str, version: int) -> UserState | None:
        """Return that version of a user's state, or None if it is missing or damaged."""
        path = self._of(user) / f"{version}.npz"
        try:
            with np.load(path, allow_pickle=False) as file:
                check_format(path, int(file["format"]), FORMAT)
                return {name: file[name] for name in file if name != "format"}
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile):
            return None

    def write(self, user: str, round_number: int, state: ClientState) -> int:
        """Store a new version of a user's state for good, and return it."""
        version = round_number << RANDOM_BITS | secrets.randbits(RANDOM_BITS)
        arrays: dict[str, Any] = {"format": FORMAT, **state}
        save = partial(np.savez, allow_pickle=False, **arrays)
        try:
            write_atomically(self.file(user, f"{version}.npz"), save)
        except OSError as error:
            raise RunError(f"Cannot write to {self.path}: {error.strerror}.") from error
        return version

    def prune(self, user: str, checkpointed: int, latest: int, round_number: int) -> None:
        """Delete the versions from before the checkpoint's, and those that were never accepted."""
        remove_temporary_files(self._of(user) / ".npz")
        for path in self._of(user).glob("[0-9]*.npz"):
            written = int(path.stem) >> RANDOM_BITS
            if (
                written < checkpointed >> RANDOM_BITS
                or latest >> RANDOM_BITS < written < round_number
            ):
                path.unlink(missing_ok=True)

    def file(self, user: str, name: str) -> Path:
        """Return the path of one of a user's files, in a folder that only this account can read."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        self._of(user).mkdir(exist_ok=True)
        return self._of(user) / name

    def _of(self, user: str) -> Path:
        return self.path / hashlib.sha256(user.encode()).hexdigest()[:32]
