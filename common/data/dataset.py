"""Reading a dataset from its two HDF5 files, in either layout."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from fedpace.common.data import annotations, packed, tff_layout
from fedpace.common.data.annotations import Annotations, StoredAnnotations
from fedpace.common.data.packed import PackedReader
from fedpace.common.data.samples import DIGEST_BYTES, SPLITS, Block, Samples, Split, digest_of
from fedpace.common.data.schema import NO_LABEL, Schema
from fedpace.common.data.texts import text_features
from fedpace.common.data.tff_layout import GroupReader
from fedpace.common.data.user_lists import Indices, index_of
from fedpace.common.errors import InputError
from fedpace.common.files import check_format

FORMAT = 6
FORMAT_ATTRIBUTE = "fedpace_format"
SCHEMA_ATTRIBUTE = "fedpace_schema"
ORIGIN_ATTRIBUTE = "fedpace_origin"


class DatasetStats(NamedTuple):
    """The sizes, digests and training labels of some users, in order."""

    sizes: NDArray[np.int64]
    """The numbers of samples, with a row for each user and a column for each split."""
    digests: NDArray[np.uint8]
    labels: NDArray[Any]
    """The labels of the users' training samples, concatenated, if a sample has only one."""


def _stamp(name: str, *sources: Path | IO[bytes]) -> str:
    files = [source.stat() for source in sources if isinstance(source, Path)]
    identity = [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]
    return hashlib.sha256(repr(identity or name).encode()).hexdigest()[:32]


class Dataset:
    """A dataset's train and test files, open for reading.

    Threads may share one. Opening a dataset that fedpace wrote costs the same however many users it
    has.
    """

    def __init__(self, name: str, train: Path | IO[bytes], test: Path | IO[bytes]) -> None:
        self.name = name
        self._files, self._file_names = {}, {}
        for split, source in zip(SPLITS, (train, test), strict=True):
            self._file_names[split] = source.name if isinstance(source, Path) else f"{split}.h5"
            with self._reading(split):
                # Without locking, since read-only mounts and network drives often refuse it.
                # Without a cache, or reading a small user would read a whole chunk.
                self._files[split] = h5py.File(source, "r", locking=False, rdcc_nbytes=0)
        self.stamp = _stamp(name, train, test)
        """The files' identity. Processes with equal stamps need not compare their users."""
        schema, origin = self._read_attributes("train")
        if self._read_attributes("test") != (schema, origin):
            files = " and ".join(self._file_names.values())
            raise InputError(f"{name}: {files} are from different datasets. Copy both again.")
        self.origin = origin
        """The source and options that it was prepared with, or {} for another tool's files."""
        self.is_ours = schema is not None
        self._layout: PackedReader | GroupReader
        self.schema, self._layout = self._open_layout(schema)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Open the dataset in a folder, or by its train file if the folder holds several."""
        return cls(str(folder), *tff_layout.find_pair(folder))

    def close(self) -> None:
        """Close both files."""
        for file in self._files.values():
            file.close()

    @cached_property
    def users(self) -> list[str]:
        """The sorted ids of the users in either file."""
        with self._reading(*SPLITS):
            return self._layout.users()

    @property
    def layout(self) -> str:
        """The name of the storage layout: "packed" or "users"."""
        return "packed" if isinstance(self._layout, PackedReader) else "users"

    def __contains__(self, user: str) -> bool:
        with self._reading(*SPLITS):
            return self._layout.has_user(user)

    def stored(self, user: str, split: Split) -> Samples:
        """Return a user's samples as the file stores them, or empty arrays if it has none."""
        with self._reading(split):
            x, y = self._layout.stored(user, split) or (np.empty(0), np.empty(0))
            if not (x.size or y.size):
                x = np.empty((0, *self.schema.shape), np.uint8)
            y = y.astype(self.schema.target_dtype, copy=False)
            return Samples(x, y.reshape(-1, *self.schema.label_shape))

    def texts(self, user: str, split: Split) -> dict[str, list[str]]:
        """Return a user's texts by column, after checking them against its samples."""
        x, found = self.stored(user, split).x, dict[str, list[str]]()
        spans = [(column, span) for column, span in self.schema.spans if column.is_text]
        with self._reading(split):
            for number, (column, span) in enumerate(spans):
                index = index_of(self.users, user)
                texts = [] if index is None else self._annotations[split].texts(number, index)
                if not np.array_equal(text_features(texts), x[:, span]):
                    raise ValueError(f"the texts of {user!r} have changed since they were written")
                found[column.name] = texts
        return found

    def read(self, user: str, split: Split) -> Samples:
        """Return a user's samples as model inputs, with the labels as they are stored."""
        x, y = self.stored(user, split)
        return Samples(self.schema.model_inputs(x), y)

    def checked(self, user: str, split: Split) -> Samples:
        """Return a user's stored samples, after checking that they fit the schema."""
        samples = self.stored(user, split)
        if violation := _schema_violation(samples, self.schema):
            raise InputError(
                f"{self.name}: user {user!r} in {self._file_names[split]} has {violation}. "
                "Correct the data, or prepare it again."
            )
        return samples

    def indices_of(self, users: Iterable[str]) -> Indices:
        """Return the indices of those users in `self.users`."""
        return np.array([index_of(self.users, user) for user in users], np.intp)

    def has_annotation(self, name: str) -> bool:
        """Return whether the training samples have that annotation."""
        return bool(self._annotations) and name in self._annotations["train"].names

    def annotation(
        self, name: str, indices: Indices, split: Split = "train"
    ) -> NDArray[Any] | None:
        """Return one annotation of those users' samples in a split, concatenated, or None."""
        with self._reading(split):
            return self._annotations[split].get(name, indices) if self._annotations else None

    def own_id(self, user: str) -> str:
        """Return a user's id as the files have it."""
        return user

    def annotations(self, split: Split, indices: Indices) -> Annotations:
        """Return all annotations of those users' samples in a split, concatenated."""
        with self._reading(split):
            return self._annotations[split].read_all(indices) if self._annotations else {}

    def blocks(self) -> Iterator[tuple[Indices, Block]]:
        """Yield all users in checked blocks, each block with its users' indices."""
        if not isinstance(self._layout, PackedReader):
            for index, user in enumerate(self.users):
                train, test = (self.checked(user, split) for split in SPLITS)
                yield np.array([index]), Block.of([(user, train, test)])
            return
        with self._reading(*SPLITS):
            for indices, block in self._layout.blocks():
                for split, samples in zip(SPLITS, block.splits, strict=True):
                    for user in block.users if _schema_violation(samples, self.schema) else []:
                        self.checked(user, split)
                yield indices, block

    def statistics(self, indices: Indices) -> DatasetStats:
        """Return those users' sizes, digests and training labels.

        This reads and checks their samples, unless the layout is packed and so has an index.
        """
        found = self._sample_statistics(indices)
        if self._annotations and len(indices):
            with self._reading("train"):
                found.digests.view("<u8")[:, 0] ^= self._annotations["train"].checksums(indices)
        return found

    @cached_property
    def _annotations(self) -> dict[Split, StoredAnnotations]:
        with self._reading(*SPLITS):
            if not (self.is_ours and annotations.HDF5_GROUP in self._files["train"]):
                return {}
            return {s: StoredAnnotations(f[annotations.HDF5_GROUP]) for s, f in self._files.items()}

    @property
    def _no_labels(self) -> NDArray[Any]:
        return np.empty(0, self.schema.target_dtype)

    def _sample_statistics(self, indices: Indices) -> DatasetStats:
        if isinstance(layout := self._layout, PackedReader):
            with self._reading(*SPLITS):
                several = self.schema.label_shape
                labels = self._no_labels if several else layout.training_labels(indices)
                return DatasetStats(layout.sizes[indices], layout.digests[indices], labels)
        sizes, digests = np.zeros((len(indices), len(SPLITS)), np.int64), bytearray()
        all_labels = [self._no_labels]
        for row, index in enumerate(indices):
            splits = [self.checked(self.users[index], split) for split in SPLITS]
            sizes[row] = [len(y) for _, y in splits]
            digests += digest_of(splits)
            all_labels += [splits[0].y] * (not self.schema.label_shape)
        table = np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES)
        return DatasetStats(sizes, table, np.concatenate(all_labels))

    def _open_layout(self, schema: Schema | None) -> tuple[Schema, PackedReader | GroupReader]:
        if schema and packed.GROUP in self._files["train"]:
            with self._reading(*SPLITS):
                return schema, PackedReader(self._files, schema.feature)
        examples = {}
        for split, file in self._files.items():
            with self._reading(split):
                examples[split] = file["examples"]
        if schema:
            return schema, GroupReader(examples, (schema.feature, "label"), is_ours=True)
        with self._reading(*SPLITS):
            features = tff_layout.feature_names(self.name, examples["train"])
            schema = tff_layout.infer_schema(self.name, [*examples.values()], *features)
        return schema, GroupReader(examples, features, is_ours=False)

    def _read_attributes(self, split: Split) -> tuple[Schema | None, dict[str, Any]]:
        with self._reading(split):
            attributes = self._files[split].attrs
            if FORMAT_ATTRIBUTE not in attributes:
                return None, {}
            check_format(self.name, attributes[FORMAT_ATTRIBUTE], FORMAT)
            schema = Schema.model_validate_json(attributes[SCHEMA_ATTRIBUTE])
            return schema, from_json(attributes.get(ORIGIN_ATTRIBUTE, "{}"))

    @contextmanager
    def _reading(self, *splits: Split) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            files = " or ".join(self._file_names[split] for split in splits)
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"{self.name}: cannot read {files} ({cause}). Copy or prepare it again."
            ) from error


def _schema_violation(samples: Samples, schema: Schema) -> str | None:
    x, y = samples
    if x.shape != (len(y), *schema.shape):
        return f"{len(y)} labels and samples of shape {x.shape}"
    if x.dtype.kind not in "iuf":
        return "samples that are not numbers"
    if not len(y):
        return None
    lowest = NO_LABEL if schema.label_shape else 0
    highest = 1 if schema.task == "multilabel" else schema.classes - 1
    if not schema.has_float_labels and not lowest <= y.min() <= y.max() <= highest:
        return f"labels outside 0..{highest}"
    y = y[schema.is_known(y)] if schema.label_shape else y
    if any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in (x, y)):
        return "NaN or infinite values"
    if schema.vocabulary and not 0 <= x.min() <= x.max() < len(schema.vocabulary):
        return "tokens outside the vocabulary"
    return None
