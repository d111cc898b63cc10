"""Writing users into the two HDF5 files of a dataset, which appear only once they are whole."""

import io
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py

from common.dataset import (
    FORMAT,
    FORMAT_ATTRIBUTE,
    ORIGIN_ATTRIBUTE,
    SCHEMA_ATTRIBUTE,
    SPLITS,
    group_name,
)
from common.errors import InputError
from common.schema import FEATURES, Schema
from data_prep.files import entries
from data_prep.source import User

_PARTIAL = ".fedpace-partial"


class Totals(NamedTuple):
    users: int
    train_samples: int
    test_samples: int


class _Output(io.FileIO):
    """Keeps a failed write from HDF5, which after one can neither close a file nor exit cleanly."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with self._noting_failure():
            while rest:
                rest = rest[super().write(rest) :]
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = error


def _raise_failure(outputs: Iterable[IO[bytes]]) -> None:
    for output in outputs:
        if isinstance(output, _Output) and output.failure:
            raise output.failure


def write_files(
    outputs: list[IO[bytes]],
    kind: str,
    users: Iterable[User],
    describe: Callable[[], tuple[Schema, dict[str, Any]]],
) -> Totals:
    """`describe` gives the schema and the origin. It is called last, when they are known."""
    count, samples = 0, [0, 0]
    with ExitStack() as stack:
        # The 1.8 format indexes a group's members, so finding a user does not read every name.
        files = [stack.enter_context(h5py.File(o, "w", libver=("v108", "v108"))) for o in outputs]
        groups = [file.create_group("examples") for file in files]
        for user in users:
            for split, (x, y) in enumerate((user.train, user.test)):
                if len(y) or not user.size:
                    group = groups[split].create_group(group_name(user.name))
                    group[FEATURES[kind]] = x
                    group["label"] = y
                    samples[split] += len(y)
                    _raise_failure(outputs)
            count += 1
        schema, origin = describe()
        for file in files:
            file.attrs[FORMAT_ATTRIBUTE] = FORMAT
            file.attrs[SCHEMA_ATTRIBUTE] = schema.model_dump_json()
            file.attrs[ORIGIN_ATTRIBUTE] = json.dumps(origin)
    _raise_failure(outputs)
    return Totals(count, *samples)


def _check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or entries(folder)):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another -o.")


@contextmanager
def new_dataset(folder: Path) -> Iterator[list[IO[bytes]]]:
    """Files to write train and test to. They get their names only if the block succeeds."""
    token = secrets.token_hex(4)
    partial = [folder / f".{split}-{token}{_PARTIAL}" for split in SPLITS]
    try:
        _check_free(folder)
        with ExitStack() as cleanup:
            for made in reversed([p for p in (folder, *folder.parents) if not p.exists()]):
                made.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, made)
            for abandoned in folder.glob(f".*{_PARTIAL}"):
                abandoned.unlink()
            outputs: list[IO[bytes]] = []
            for path in partial:
                cleanup.callback(path.unlink, missing_ok=True)
                outputs.append(cleanup.enter_context(_Output(path, "x+")))
            yield outputs
            for output in outputs:
                os.fsync(output.fileno())
            _check_free(folder)
            for path, split in zip(partial, SPLITS, strict=True):
                path.rename(folder / f"{split}.h5")
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror or error}.") from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
