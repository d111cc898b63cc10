"""HDF5 sources: TensorFlow Federated's files, and datasets that fedpace prepared."""

import shutil
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

import h5py
import numpy as np
from typing_extensions import override

from fedpace.common.data.annotations import GROUP, ID_PREFIX, ROW, TIME, WEIGHT
from fedpace.common.data.dataset import FORMAT_ATTRIBUTE, Dataset
from fedpace.common.data.samples import SPLITS, Samples, Split
from fedpace.common.data.schema import Schema
from fedpace.common.data.texts import TEXT_PREFIX
from fedpace.common.data.tff_layout import check_stored_size, feature_names, find_pair
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.files import wrap_read_errors
from fedpace.data_prep.labels import LabelEncoder
from fedpace.data_prep.numeric import FEMNIST_CLASSES, PixelEncoder, check_lengths, numeric_encoder
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.source import (
    Rows,
    SampleEncoder,
    Source,
    User,
    empty_like,
    in_shards,
    join,
    numbered,
)
from fedpace.data_prep.sources.rows import source_from_rows
from fedpace.data_prep.sources.text import CharacterEncoder
from fedpace.data_prep.targets import strata


class _PassthroughEncoder(SampleEncoder):
    """An encoder that leaves a prepared dataset's samples and schema as they are."""

    def __init__(self, schema: Schema) -> None:
        self._schema, self.kind = schema, schema.kind
        self.supported = frozenset({"pixels"} if schema.kind == "image" else ())
        self.overlap = schema.shape[0] - 1 if schema.default_model == "char-lstm" else 0

    @override
    def schema(self, classes: int) -> Schema:
        return self._schema


def open_hdf5(path: Path, options: PrepareOptions) -> Source:
    """Open a pair of HDF5 files, given their folder or the train file."""
    return _open(str(path), find_pair(path), options)


def open_archive(path: Path, options: PrepareOptions, scratch: Path) -> Source:
    """Open TFF's fed_emnist.tar.bz2."""
    wanted = [f"fed_emnist_{split}.h5" for split in SPLITS]
    files: dict[str, IO[bytes]] = {}
    with wrap_read_errors(path), tarfile.open(path) as archive:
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
        with wrap_read_errors(file if isinstance(file, Path) else name):
            files.append(h5py.File(file, "r", locking=False))
    if FORMAT_ATTRIBUTE in files[0].attrs:
        return _open_prepared(Dataset(name, *pair), options)
    examples = {split: file.get("examples", {}) for split, file in zip(SPLITS, files, strict=True)}
    users = sorted({*examples["train"], *examples["test"]})
    if "snippets" in next(iter(examples["train"].values()), ()):
        return _open_shakespeare(name, examples, users)
    return _open_numeric(name, examples, users, options)


def _open_numeric(
    name: str, examples: dict[Split, Any], users: list[str], options: PrepareOptions
) -> Source:
    feature, label = feature_names(name, examples["train"])
    non_empty = (
        group[feature] for group in examples["train"].values() if len(group.get(feature, ()))
    )
    with wrap_read_errors(name):
        encoder = numeric_encoder(_read_array(next(non_empty, [])), options)
    labels = LabelEncoder(options)

    def read(user: str, split: Split) -> Samples:
        with wrap_read_errors(f"{name}, user {user!r}"):
            group = examples[split].get(user, {feature: [], label: []})
            if not (feature in group and label in group):
                raise ValueError(f"it lacks {feature!r} or {label!r}")
            x, y = _read_array(group[feature]), _read_array(group[label])
            check_lengths(x, y)
            y = y.astype(bytes) if y.dtype == object else y
            return Samples(encoder.encode(x), labels.encode(y))

    if isinstance(encoder, PixelEncoder) and encoder.light and encoder.shape == (28, 28):
        groups = (group for split in examples.values() for group in split.values())
        if any(np.any(_read_array(g.get(label, [])) == len(FEMNIST_CLASSES) - 1) for g in groups):
            encoder.class_names, labels = FEMNIST_CLASSES, LabelEncoder(options, FEMNIST_CLASSES)
    source = _source("HDF5", encoder, users, read)
    source.labels = labels
    return source


def _open_prepared(dataset: Dataset, options: PrepareOptions) -> Source:
    if options.like_schema:
        raise InputError(f"{dataset.name} is prepared already. Give --like with its source.")
    pixels: PixelEncoder | None = None

    def read(user: str, split: Split) -> Samples:
        nonlocal pixels
        x, y = dataset.checked(user, split)
        if dataset.schema.kind == "image" and len(y):
            with wrap_read_errors(f"{dataset.name}, user {user!r}"):
                white = 1 if x.dtype.kind == "f" else 255
                pixels = pixels or PixelEncoder(x, dataset.schema.shape, options, white)
                x = pixels.encode(x).reshape(x.shape)
        return Samples(x, y)

    if dataset.has_annotation(ROW):
        return source_from_rows(
            "HDF5", _PassthroughEncoder(dataset.schema), None, _rows(dataset, read)
        )
    return _source("HDF5", _PassthroughEncoder(dataset.schema), dataset.users, read)


def _rows(dataset: Dataset, read: Callable[[str, Split], Samples]) -> Rows:
    """Rebuild the rows of a dataset that was made from rows, from its annotations."""
    parts = [read(user, split) for split in SPLITS for user in dataset.users]
    sizes, all_users = [len(part.y) for part in parts], np.arange(len(dataset.users))
    train, test = (dataset.annotations(split, all_users) for split in SPLITS)
    annotations = {name: np.concatenate([train[name], test[name]]) for name in train}
    groups, (x, y) = annotations.get(GROUP), join(part for part in parts if len(part.y))
    schema, texts = dataset.schema, [t for n, t in annotations.items() if n.startswith(TEXT_PREFIX)]
    return Rows(
        x,
        strata(y, schema.task, schema.classes, schema.targets) if schema.label_shape else y,
        users=np.repeat(np.array(dataset.users * 2, object), sizes),
        split_ids=np.repeat(np.arange(2, dtype=np.int8), [len(train[ROW]), len(test[ROW])]),
        numbers=annotations[ROW],
        ids={
            n.removeprefix(ID_PREFIX): ids
            for n, ids in annotations.items()
            if n.startswith(ID_PREFIX)
        },
        subjects=None if groups is None else numbered(groups),
        times=annotations.get(TIME),
        weights=annotations.get(WEIGHT),
        targets=y if schema.label_shape else None,
        texts=np.stack(texts, axis=1) if texts else None,
    )


def _read_array(stored: Any) -> Any:
    if isinstance(stored, h5py.Dataset):
        check_stored_size(stored)
    return np.asarray(stored)


def _open_shakespeare(name: str, examples: dict[Split, Any], users: list[str]) -> Source:
    encoder = CharacterEncoder()

    def read(user: str, split: Split) -> Samples:
        with wrap_read_errors(f"{name}, {split}, user {user!r}"):
            if user not in examples[split]:
                return encoder.windows([])
            if "snippets" not in examples[split][user]:
                raise ValueError("it has no `snippets`")
            speeches = _read_array(examples[split][user]["snippets"])
            return encoder.windows(bytes(speech).decode() for speech in speeches)

    return _source("TFF's Shakespeare", encoder, users, read)


def _source(
    name: str, encoder: SampleEncoder, users: list[str], read: Callable[[str, Split], Samples]
) -> Source:
    def user(name: str) -> User:
        train, test = (read(name, split) for split in SPLITS)
        like = train if len(train.y) else test
        return User(name, *(part if len(part.y) else empty_like(like) for part in (train, test)))

    return Source(name, encoder, *in_shards(users, user), split=True)
