"""An array for each user, on disk, so that memory does not grow with the users.

A file is named for the round that wrote it and never changed in a later one. A checkpoint lists
the files that count, so a crash between checkpoints spoils nothing.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

FOLDER_NAME = "user-states"


def file_name(part: str, user: str, round_number: int) -> str:
    return f"{part}-{hashlib.sha256(user.encode()).hexdigest()[:32]}-{round_number}.npy"


class UserStates:
    def __init__(self, folder: Path, part: str, rounds: Mapping[str, int]) -> None:
        self._folder, self._part = folder, part
        self.rounds = dict(rounds)
        """When each user's array was last written."""
        self.round = 0

    def get(self, user: str) -> NDArray[Any] | None:
        if user not in self.rounds:
            return None
        array: NDArray[Any] = np.load(self._path(user), allow_pickle=False)
        return array

    def __setitem__(self, user: str, array: ArrayLike) -> None:
        self.rounds[user] = self.round
        self._folder.mkdir(exist_ok=True)
        np.save(self._path(user), array, allow_pickle=False)

    def _path(self, user: str) -> Path:
        return self._folder / file_name(self._part, user, self.rounds[user])
