"""An array for each user, on disk, so that memory does not grow with the users.

A file is named for the round that wrote it and never changed in a later one. A checkpoint lists
the files that count, so a crash between checkpoints spoils nothing.
"""

import hashlib
import math
import os
import tempfile
import weakref
from collections.abc import Mapping, Set
from functools import cached_property
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedpace.common.errors import RunError
from fedpace.common.model.weights import Weights
from fedpace.server.state import PartState, ServerState

FOLDER_NAME = "user-states"


class StorageError(RunError):
    """The fault of a file or of the disk, and not of the algorithm that asked for it."""


class UserStates:
    """One part's, during one round."""

    def __init__(self, folder: Path, part: str, rounds: Mapping[str, int], number: int) -> None:
        self._folder, self._part, self.round = folder, part, number
        self.rounds = dict(rounds)
        """When each user's array was last written."""

    def get(self, user: str) -> NDArray[Any] | None:
        return _load(self._path(user)) if user in self.rounds else None

    def __setitem__(self, user: str, array: ArrayLike) -> None:
        self.rounds[user] = self.round
        try:
            self._folder.mkdir(exist_ok=True)
            np.save(self._path(user), array, allow_pickle=False)
        except OSError as error:
            cause = error.strerror or "the disk may be full"
            raise StorageError(f"Cannot write to {self._folder}: {cause}.") from error

    def keep_only(self, users: Set[str]) -> None:
        self.rounds = {user: number for user, number in self.rounds.items() if user in users}

    def _path(self, user: str) -> Path:
        return self._folder / _file_name(self._part, user, self.rounds[user])


class Shelves(dict[str, UserStates]):
    """The server's own arrays on disk during one round, by the name of their kind."""

    def __init__(self, folder: Path, state: ServerState) -> None:
        self._folder, self._state = folder, state

    def __missing__(self, name: str) -> UserStates:
        rounds = self._state.parts.get(name, PartState({}, {})).user_rounds
        return self.setdefault(name, UserStates(self._folder, name, rounds, self._state.round + 1))

    def snapshot(self) -> dict[str, PartState]:
        return {name: PartState({}, shelf.rounds) for name, shelf in self.items()}


def files_of(state: ServerState) -> set[str]:
    return {
        _file_name(name, user, number)
        for name, part in state.parts.items()
        for user, number in part.user_rounds.items()
    }


def check_whole(folder: Path, names: Set[str]) -> None:
    """Mapping a file compares its size with its header, and reads no more."""
    for name in sorted(names):
        _load(folder / name, mmap_mode="r")


def keep_only(folder: Path, names: Set[str], up_to_round: float) -> None:
    for file in folder.glob("*.npy"):
        number = file.stem.rpartition("-")[2]
        if file.name not in names and not (number.isdecimal() and int(number) > up_to_round):
            file.unlink()


def _load(path: Path, mmap_mode: Literal["r"] | None = None) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.load(path, mmap_mode, allow_pickle=False)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, EOFError, SyntaxError, TokenError) as error:
        raise StorageError(f"{path} is damaged or cut short.") from error
    return array


def _file_name(part: str, user: str, round_number: int) -> str:
    return f"{part}-{hashlib.sha256(user.encode()).hexdigest()[:32]}-{round_number}.npy"


ROOM_BYTES = 2**25


class SpillBuffer:
    """The first few stay in memory, and the rest go to a file in that folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.room = folder, ROOM_BYTES

    def park(self, arrays: Weights) -> "SpilledArrays":
        return SpilledArrays(self, arrays)

    def write(self, array: NDArray[Any]) -> int:
        """Gives where it starts."""
        start, rest = self._file.seek(0, os.SEEK_END), array.ravel().view(np.uint8).data
        while rest:
            rest = rest[self._file.write(rest) :]
        return start

    def read(self, start: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        self._file.seek(start)
        return np.frombuffer(self._file.read(count * dtype.itemsize), dtype, count)

    @cached_property
    def _file(self) -> IO[bytes]:
        # It has no name, so it goes however the process ends.
        file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


class SpilledArrays:
    def __init__(self, overflow: SpillBuffer, arrays: Weights) -> None:
        self._overflow, self._bytes = overflow, sum(array.nbytes for array in arrays)
        self.shapes, self._dtypes = [a.shape for a in arrays], [a.dtype for a in arrays]
        self._held = arrays if self._bytes <= overflow.room else None
        self._starts = list(map(overflow.write, arrays)) if self._held is None else []
        overflow.room -= 0 if self._held is None else self._bytes

    def part(self, position: int, values: range) -> NDArray[Any]:
        """Of one of the arrays, as if it were flat."""
        if self._held is not None:
            return self._held[position].reshape(-1)[values.start : values.stop]
        dtype = self._dtypes[position]
        start = self._starts[position] + values.start * dtype.itemsize
        return self._overflow.read(start, dtype, len(values))

    def take(self) -> Weights:
        """Once only."""
        if (held := self._held) is not None:
            self._held, self._overflow.room = None, self._overflow.room + self._bytes
            return held
        shapes = enumerate(self.shapes)
        return [self.part(at, range(math.prod(shape))).reshape(shape) for at, shape in shapes]
