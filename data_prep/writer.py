"""Writing the two HDF5 files of a dataset, which appear only once they are complete."""

import io
import json
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import h5py
import numpy as np
from typing_extensions import override

from fedpace.common.data.annotations import Annotations, write_annotations
from fedpace.common.data.dataset import FORMAT, FORMAT_ATTRIBUTE, ORIGIN_ATTRIBUTE, SCHEMA_ATTRIBUTE
from fedpace.common.data.samples import SPLITS, Block
from fedpace.common.data.schema import FEATURES, Schema
from fedpace.common.data.schema_file import read_schema, write_schema
from fedpace.common.errors import InputError
from fedpace.common.files import lock_folder, sync
from fedpace.data_prep.files import entries
from fedpace.data_prep.layouts import GroupWriter, PackedWriter
from fedpace.data_prep.options import Layout
from fedpace.data_prep.source import Array

_PARTIAL = ".fedpace-partial"


class Totals(NamedTuple):
    """The counts, schema and layout of a dataset that was written."""

    users: int
    train_samples: int
    test_samples: int
    schema: Schema
    layout: Layout


class _Output(io.FileIO):
    """A file that records a failed write instead of raising it.

    After a failed write, HDF5 can neither close a file nor exit cleanly.
    """

    failure: OSError | None = None

    @override
    def write(self, data: Any) -> int:
        rest = memoryview(data)
        with self._noting_failure():
            while rest:
                rest = rest[super().write(rest) :]
        return len(data)

    @override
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


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C and other signals, which an HDF5 callback would swallow, losing a write."""
    signums = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    in_main = threading.current_thread() is threading.main_thread()
    caught: list[int] = []
    handlers = {
        signum: signal.signal(signum, lambda signum, _: caught.append(signum))
        for signum in signums
        if in_main and callable(signal.getsignal(signum))
    }
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, handler)
        for pending in caught:
            signal.raise_signal(pending)


def write_files(
    outputs: list[IO[bytes]],
    kind: str,
    layout: Layout,
    blocks: Iterable[Block],
    describe: Callable[[], tuple[Schema, dict[str, Any]]],
    annotations: Callable[[], list[tuple[Array, Annotations]]] = list,
) -> Totals:
    """Write blocks of users to the train and test files, and return their totals.

    `describe` returns the schema and the origin, and `annotations` those of each split, if there
    are any. Both are called after the last block.
    """
    count, sizes, files = 0, np.zeros(len(SPLITS), np.int64), []
    try:
        with _uninterrupted():
            # The 1.8 format indexes a group's members, so finding a user does not read every name.
            files += [h5py.File(output, "w", libver=("v108", "v108")) for output in outputs]
            writer = (PackedWriter if layout == "packed" else GroupWriter)(files, FEATURES[kind])
        for block in blocks:
            with _uninterrupted():
                _raise_failure(outputs)
                writer.add(block)
            count, sizes = count + len(block.users), sizes + block.sizes.sum(axis=0)
        schema, origin = describe()
        annotated = annotations()
        with _uninterrupted():
            _raise_failure(outputs)
            writer.finish(schema)
            for file, split_annotations in zip(files, annotated, strict=False):
                write_annotations(file, *split_annotations)
            for file in files:
                file.attrs[FORMAT_ATTRIBUTE] = FORMAT
                file.attrs[SCHEMA_ATTRIBUTE] = schema.model_dump_json()
                file.attrs[ORIGIN_ATTRIBUTE] = json.dumps(origin)
    finally:
        with _uninterrupted():
            for file in files:
                file.close()
    _raise_failure(outputs)
    return Totals(count, int(sizes[0]), int(sizes[1]), schema, layout)


def _check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or entries(folder)):
        raise InputError(f"{folder} already exists and is not an empty folder. Choose another -o.")


@contextmanager
def new_dataset(folder: Path) -> Iterator[tuple[list[IO[bytes]], Path]]:
    """Yield the train and test files of a new dataset, and a folder for temporary files.

    The files get their final names only if the block succeeds.
    """
    scratch = folder / _PARTIAL
    try:
        _check_free(folder)
        with ExitStack() as cleanup:
            for made in reversed([p for p in (folder, *folder.parents) if not p.exists()]):
                made.mkdir(exist_ok=True)
                cleanup.callback(_remove_if_empty, made)
            cleanup.callback(os.close, lock_folder(folder, "dataset", create=False))
            partial = [folder / f".{split}{_PARTIAL}" for split in SPLITS]
            for path in partial:
                cleanup.callback(path.unlink, missing_ok=True)
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
            # A killed command may have left one.
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            yield [cleanup.enter_context(_Output(path, "w+")) for path in partial], scratch
            for path in partial:
                sync(path)
            _check_free(folder)
            with _uninterrupted():
                for path, split in zip(partial, SPLITS, strict=True):
                    path.rename(folder / f"{split}.h5")
                write_schema(folder, read_schema(folder))
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror or error}.") from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
