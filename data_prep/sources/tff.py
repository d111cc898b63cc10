"""HDF5 in TensorFlow Federated's layout: its own files, and datasets that fedpace made."""

import math
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

import h5py
import numpy as np

from fedpace.common.data.annotations import GROUP, ID_PREFIX, ROW, TIME, WEIGHT
from fedpace.common.data.dataset import FORMAT_ATTRIBUTE, Dataset
from fedpace.common.data.samples import SPLITS, Samples, Split
from fedpace.common.data.schema import Schema
from fedpace.common.data.tff_layout import check_stored_size, feature_names, find_pair
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.files import blame
from fedpace.data_prep.labels import Labels
from fedpace.data_prep.numeric import FEMNIST_CLASSES, Pixels, check_lengths, numeric_coding
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import (
    USERS_PER_SHARD,
    Coding,
    Rows,
    Shard,
    Source,
    User,
    join,
    nothing,
    numbered,
)
from fedpace.data_prep.sources.rows import source_from_rows
from fedpace.data_prep.sources.text import Characters


class _AsStored(Coding):
    def __init__(self, schema: Schema) -> None:
        self._schema, self.kind = schema, schema.kind
        self.takes = frozenset({"pixels"} if schema.kind == "image" else ())
        self.overlap = schema.shape[0] - 1 if schema.default_model == "char-lstm" else 0

    def schema(self, classes: int) -> Schema:
        return self._schema


def open_hdf5(path: Path, options: PrepareOptions) -> Source:
    pair = find_pair(path)
    return _open(str(path), pair, options)


def open_archive(path: Path, options: PrepareOptions, scratch: Path) -> Source:
    """TFF's fed_emnist.tar.bz2."""
    wanted = [f"fed_emnist_{split}.h5" for split in SPLITS]
    files: dict[str, IO[bytes]] = {}
    with blame(path), tarfile.open(path) as archive:
        for member in archive:
            size = member.offset_data + member.size
            limits.check_size(f"{path}, unpacked,", size, limits.SHARD_BYTES, "Unpack it first.")
            name = PurePosixPath(member.name).name
            if name in wanted and member.isfile() and (packed := archive.extractfile(member)):
                files[name] = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
                shutil.copyfileobj(packed, files[name])
    if len(files) < len(wanted):
        raise InputError(f"{path} does not hold {' and '.join(wanted)}. Unpack it first.")
    return _open(str(path), [files[name] for name in wanted], options)


def _open(name: str, pair: Sequence[Path | IO[bytes]], options: PrepareOptions) -> Source:
    files = []
    for file in pair:
        with blame(file if isinstance(file, Path) else name):
            files.append(h5py.File(file, "r", locking=False))
    if FORMAT_ATTRIBUTE in files[0].attrs:
        return _ours(Dataset(name, *pair), options)
    examples = {split: file.get("examples", {}) for split, file in zip(SPLITS, files, strict=True)}
    users = sorted({*examples["train"], *examples["test"]})
    if "snippets" in next(iter(examples["train"].values()), ()):
        return _shakespeare(name, examples, users)
    return _numbers(name, examples, users, options)


def _numbers(
    name: str, examples: dict[Split, Any], users: list[str], options: PrepareOptions
) -> Source:
    feature, label = feature_names(name, examples["train"])
    held = (group[feature] for group in examples["train"].values() if len(group.get(feature, ())))
    with blame(name):
        coding = numeric_coding(_whole(next(held, [])), options)
    labels = Labels(options)

    def read(user: str, split: Split) -> Samples:
        with blame(f"{name}, user {user!r}"):
            group = examples[split].get(user, {feature: [], label: []})
            if not (feature in group and label in group):
                raise ValueError(f"it lacks {feature!r} or {label!r}")
            x, y = _whole(group[feature]), _whole(group[label])
            check_lengths(x, y)
            y = y.astype(bytes) if y.dtype == object else y
            return Samples(coding.encode(x), labels.encode(y))

    if isinstance(coding, Pixels) and coding.light and coding.shape == (28, 28):
        groups = (group for split in examples.values() for group in split.values())
        if any(np.any(_whole(g.get(label, [])) == len(FEMNIST_CLASSES) - 1) for g in groups):
            coding.class_names, labels = FEMNIST_CLASSES, Labels(options, FEMNIST_CLASSES)
    source = _source("HDF5", coding, users, read)
    source.labels = labels
    return source


def _ours(dataset: Dataset, options: PrepareOptions) -> Source:
    if options.like_schema:
        raise InputError(f"{dataset.name} is prepared already. Give --like with its source.")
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

    if dataset.has_annotation(ROW):
        return source_from_rows("HDF5", _AsStored(dataset.schema), None, _rows(dataset, read))
    return _source("HDF5", _AsStored(dataset.schema), dataset.users, read)


def _rows(dataset: Dataset, read: Callable[[str, Split], Samples]) -> Rows:
    """A dataset that was made from rows, with all that it has kept of them."""
    parts = [read(user, split) for split in SPLITS for user in dataset.users]
    sizes, everyone = [len(part.y) for part in parts], np.arange(len(dataset.users))
    train, test = (dataset.annotations(split, everyone) for split in SPLITS)
    kept = {name: np.concatenate([train[name], test[name]]) for name in train}
    groups, (x, y) = kept.get(GROUP), join(part for part in parts if len(part.y))
    return Rows(
        x,
        y,
        users=np.repeat(np.array(dataset.users * 2, object), sizes),
        sides=np.repeat(np.arange(2, dtype=np.int8), [len(train[ROW]), len(test[ROW])]),
        numbers=kept[ROW],
        ids={n.removeprefix(ID_PREFIX): ids for n, ids in kept.items() if n.startswith(ID_PREFIX)},
        subjects=None if groups is None else numbered(groups),
        times=kept.get(TIME),
        weights=kept.get(WEIGHT),
    )


def _whole(stored: Any) -> Any:
    if isinstance(stored, h5py.Dataset):
        check_stored_size(stored)
    return np.asarray(stored)


def _shakespeare(name: str, examples: dict[Split, Any], users: list[str]) -> Source:
    coding = Characters()

    def read(user: str, split: Split) -> Samples:
        with blame(f"{name}, {split}, user {user!r}"):
            if user not in examples[split]:
                return coding.windows([])
            if "snippets" not in examples[split][user]:
                raise ValueError("it has no `snippets`")
            speeches = _whole(examples[split][user]["snippets"])
            return coding.windows(bytes(speech).decode() for speech in speeches)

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
