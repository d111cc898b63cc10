"""Arrays on disk, so that memory grows neither with the users nor with the cohort.

A user's file is named for the round that wrote it, and never changes in a later one. A checkpoint
lists the files that are valid, so a crash between checkpoints spoils nothing."""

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
from fedpace.common.files import sync
from fedpace.common.model.weights import Weights
from fedpace.server.state import PartState, ServerState

FOLDER_NAME = "user-states"


class StorageError(RunError):
    """A fault of a file or of the disk, and not of the algorithm that asked for it."""


class ArrayStore:
    """A versioned array for each user, as one round finds and changes it."""

    def __init__(
        self, folder: Path, part: str, rounds: Mapping[str, int], round_number: int
    ) -> None:
        self._folder, self._part, self.round = folder, part, round_number
        self.rounds = dict(rounds)
        """The round in which each user's array was last written."""

    def get(self, user: str) -> NDArray[Any] | None:
        """Return a user's array, or None if it has none."""
        return _load(self._path(user)) if user in self.rounds else None

    def __getitem__(self, user: str) -> NDArray[Any]:
        if (array := self.get(user)) is None:
            raise KeyError(user)
        return array

    def __contains__(self, user: object) -> bool:
        return user in self.rounds

    def __setitem__(self, user: str, array: ArrayLike) -> None:
        self.rounds[user] = self.round
        try:
            self._folder.mkdir(exist_ok=True)
            np.save(self._path(user), array, allow_pickle=False)
        except OSError as error:
            cause = error.strerror or "the disk may be full"
            raise StorageError(f"Cannot write to {self._folder}: {cause}.") from error

    def keep_only(self, users: Set[str]) -> None:
        """Forget the arrays of all other users."""
        self.rounds = {
            user: round_number for user, round_number in self.rounds.items() if user in users
        }

    def _path(self, user: str) -> Path:
        return self._folder / _file_name(self._part, user, self.rounds[user])


class ArrayStores(dict[str, ArrayStore]):
    """One round's array stores, by name. Each is opened when it is first used."""

    def __init__(self, folder: Path, state: ServerState) -> None:
        self._folder, self._state = folder, state

    def __missing__(self, name: str) -> ArrayStore:
        rounds = self._state.parts.get(name, PartState({}, {})).user_rounds
        return self.setdefault(name, ArrayStore(self._folder, name, rounds, self._state.round + 1))

    def snapshot(self) -> dict[str, PartState]:
        """Return the versions of every opened store's arrays, for the server's state."""
        return {name: PartState({}, store.rounds) for name, store in self.items()}


def files_of(state: ServerState) -> set[str]:
    """Return the names of the files that a state refers to."""
    return {
        _file_name(name, user, round_number)
        for name, part in state.parts.items()
        for user, round_number in part.user_rounds.items()
    }


def sync_round(folder: Path, state: ServerState) -> None:
    """Wait until the files that a state's last round wrote are on the disk."""
    names = [name for name in files_of(state) if name.endswith(f"-{state.round}.npy")]
    for name in [*names, "."] if names else []:
        sync(folder / name)


def check_whole(folder: Path, names: Set[str]) -> None:
    """Raise StorageError for a missing or cut file. Mapping one compares its size with its header,
    and reads no more."""
    for name in sorted(names):
        _load(folder / name, mmap_mode="r")


def keep_only(folder: Path, names: Set[str], up_to_round: float) -> None:
    """Delete the other files, except those written after that round."""
    for file in folder.glob("*.npy"):
        round_number = file.stem.rpartition("-")[2]
        if file.name not in names and not (
            round_number.isdecimal() and int(round_number) > up_to_round
        ):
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
    """Arrays that must wait within a round. The first few stay in memory, and the rest go to a
    temporary file in that folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.room = folder, ROOM_BYTES

    def put(self, arrays: Weights) -> "SpilledArrays":
        """Hold arrays until they are taken."""
        return SpilledArrays(self, arrays)

    def write(self, array: NDArray[Any]) -> int:
        """Append an array to the file, and return where it starts."""
        start, rest = self._file.seek(0, os.SEEK_END), array.ravel().view(np.uint8).data
        while rest:
            rest = rest[self._file.write(rest) :]
        return start

    def read(self, start: int, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
        """Return values from the file."""
        self._file.seek(start)
        return np.frombuffer(self._file.read(count * dtype.itemsize), dtype, count)

    @cached_property
    def _file(self) -> IO[bytes]:
        # It has no name, so it goes however the process ends.
        file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


class SpilledArrays:
    """Some arrays in a `SpillBuffer`."""

    def __init__(self, buffer: SpillBuffer, arrays: Weights) -> None:
        self._buffer, self._bytes = buffer, sum(array.nbytes for array in arrays)
        self.shapes, self._dtypes = [a.shape for a in arrays], [a.dtype for a in arrays]
        self._held = arrays if self._bytes <= buffer.room else None
        self._starts = list(map(buffer.write, arrays)) if self._held is None else []
        buffer.room -= 0 if self._held is None else self._bytes

    def part(self, position: int, values: range) -> NDArray[Any]:
        """Return some values of one array, as if it were flat."""
        if self._held is not None:
            return self._held[position].reshape(-1)[values.start : values.stop]
        dtype = self._dtypes[position]
        start = self._starts[position] + values.start * dtype.itemsize
        return self._buffer.read(start, dtype, len(values))

    def take(self) -> Weights:
        """Return the arrays. It may be called only once."""
        if (held := self._held) is not None:
            self._held, self._buffer.room = None, self._buffer.room + self._bytes
            return held
        shapes = enumerate(self.shapes)
        return [self.part(at, range(math.prod(shape))).reshape(shape) for at, shape in shapes]
