"""HDF5 in TensorFlow Federated's layout: its own files, and datasets that fedpace made."""

import math
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import h5py

from common.data.dataset import SPLITS, Dataset, Samples, Split
from common.data.schema import Schema
from common.data.tff_layout import find_pair
from common.errors import InputError
from data_prep.files import blame
from data_prep.numeric import FEMNIST_CLASSES, Pixels
from data_prep.options import PrepareOptions
from data_prep.source import USERS_PER_SHARD, Coding, Shard, Source, User, nothing
from data_prep.sources.text import Characters


class _AsStored(Coding):
    def __init__(self, schema: Schema) -> None:
        self._schema, self.kind = schema, schema.kind
        self.takes = frozenset({"pixels"} if schema.kind == "image" else ())
        self.overlap = schema.shape[0] - 1 if schema.default_model == "char-lstm" else 0

    def schema(self, classes: int) -> Schema:
        schema = self._schema
        femnist = (schema.shape, schema.classes, schema.light_background) == ((28, 28), 62, True)
        names = schema.class_names or (FEMNIST_CLASSES if femnist else ())
        return schema.model_copy(update={"class_names": names})


def open_hdf5(path: Path, options: PrepareOptions) -> Source:
    pair = find_pair(path)
    with blame(pair[0]), h5py.File(pair[0], "r", locking=False) as file:
        first = next(iter(file.get("examples", {}).values()), ())
        speeches = "snippets" in first
    return _shakespeare(*pair) if speeches else _numbers(Dataset(str(path), *pair), options)


def open_archive(path: Path, options: PrepareOptions, scratch: Path) -> Source:
    """TFF's fed_emnist.tar.bz2."""
    wanted = [f"fed_emnist_{split}.h5" for split in SPLITS]
    files: dict[str, IO[bytes]] = {}
    with blame(path), tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in wanted and member.isfile() and (packed := archive.extractfile(member)):
                files[name] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
                shutil.copyfileobj(packed, files[name])
    if len(files) < len(wanted):
        raise InputError(f"{path} does not hold {' and '.join(wanted)}. Unpack it first.")
    return _numbers(Dataset(str(path), *(files[name] for name in wanted)), options)


def _numbers(dataset: Dataset, options: PrepareOptions) -> Source:
    pixels: Pixels | None = None

    def read(user: str, split: Split) -> Samples:
        nonlocal pixels
        x, y = dataset.checked(user, split)
        if dataset.schema.kind == "image" and len(y):
            with blame(f"{dataset.name}, user {user!r}"):
                white = 1 if x.dtype.kind == "f" else 255
                pixels = pixels or Pixels(x, dataset.schema.shape, options, white)
                x = pixels.encode(x).reshape(x.shape)
        return Samples(x, y)

    return _source("HDF5", _AsStored(dataset.schema), dataset.users, read)


def _shakespeare(*paths: Path) -> Source:
    coding, examples = Characters(), {}
    for split, path in zip(SPLITS, paths, strict=True):
        with blame(path):
            examples[split] = h5py.File(path, "r", locking=False).get("examples", {})

    def read(user: str, split: Split) -> Samples:
        with blame(f"{paths[SPLITS.index(split)]}, user {user!r}"):
            if user not in examples[split]:
                return coding.windows([])
            if "snippets" not in examples[split][user]:
                raise ValueError("it has no `snippets`")
            speeches = examples[split][user]["snippets"][()]
            return coding.windows(bytes(speech).decode() for speech in speeches)

    users = sorted({*examples["train"], *examples["test"]})
    return _source("TFF's Shakespeare", coding, users, read)


def _source(
    name: str, coding: Coding, users: list[str], read: Callable[[str, Split], Samples]
) -> Source:
    def user(name: str) -> User:
        train, test = (read(name, split) for split in SPLITS)
        like = train if len(train.y) else test
        return User(name, *(part if len(part.y) else nothing(like) for part in (train, test)))

    def shards() -> Iterator[Shard]:
        for start in range(0, len(users), USERS_PER_SHARD):
            yield [user(name) for name in users[start : start + USERS_PER_SHARD]]

    return Source(name, coding, shards(), math.ceil(len(users) / USERS_PER_SHARD), split=True)
