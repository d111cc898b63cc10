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
from fedpace.common.data.packed import Packed
from fedpace.common.data.samples import DIGEST_BYTES, SPLITS, Block, Samples, Split, digest_of
from fedpace.common.data.schema import Schema
from fedpace.common.data.tff_layout import UserGroups
from fedpace.common.data.user_lists import Indices, index_of
from fedpace.common.errors import InputError
from fedpace.common.files import check_format

FORMAT = 4
FORMAT_ATTRIBUTE = "fedpace_format"
SCHEMA_ATTRIBUTE = "fedpace_schema"
ORIGIN_ATTRIBUTE = "fedpace_origin"


class DatasetStats(NamedTuple):
    """Of some users, in order."""

    sizes: NDArray[np.int64]
    """Users by splits."""
    digests: NDArray[np.uint8]
    labels: NDArray[Any]
    """Of their training samples, end to end."""


def _stamp(name: str, *sources: Path | IO[bytes]) -> str:
    files = [source.stat() for source in sources if isinstance(source, Path)]
    facts = [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]
    return hashlib.sha256(repr(facts or name).encode()).hexdigest()[:32]


class Dataset:
    """Threads may share one. Opening one of ours costs the same however many users it has."""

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
        """Equal for those who opened the very same files, who need not compare their users."""
        schema, origin = self._read_attributes("train")
        if self._read_attributes("test") != (schema, origin):
            files = " and ".join(self._file_names.values())
            raise InputError(f"{name}: {files} are from different datasets.")
        self.origin = origin
        """How it was made; empty for another tool's files."""
        self.is_ours = schema is not None
        self._layout: Packed | UserGroups
        self.schema, self._layout = self._open_layout(schema)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """`folder` may also be the train file, where a folder holds several datasets."""
        return cls(str(folder), *tff_layout.find_pair(folder))

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    @cached_property
    def users(self) -> list[str]:
        """Everyone in either file, sorted."""
        with self._reading(*SPLITS):
            return self._layout.users()

    @property
    def layout(self) -> str:
        return "packed" if isinstance(self._layout, Packed) else "users"

    def __contains__(self, user: str) -> bool:
        with self._reading(*SPLITS):
            return self._layout.holds(user)

    def stored(self, user: str, split: Split) -> Samples:
        """A user's samples as the file has them; none if the user is not in this split."""
        with self._reading(split):
            x, y = self._layout.stored(user, split) or (np.empty(0), np.empty(0))
            if not (x.size or y.size):
                x = np.empty((0, *self.schema.shape), np.uint8)
            return Samples(x, y.astype(self.schema.target_dtype, copy=False).reshape(-1))

    def read(self, user: str, split: Split) -> Samples:
        """A user's samples as a model takes them, with their labels as they are stored."""
        x, y = self.stored(user, split)
        return Samples(self.schema.model_inputs(x), y)

    def checked(self, user: str, split: Split) -> Samples:
        """As `stored`, having made sure that the samples fit the schema."""
        samples = self.stored(user, split)
        if flaw := _flaw(samples, self.schema):
            raise InputError(f"{self.name}: user {user!r} in {self._file_names[split]} has {flaw}.")
        return samples

    def places(self, users: Iterable[str]) -> Indices:
        """Of those users, among all."""
        return np.array([index_of(self.users, user) for user in users], np.intp)

    def has_annotation(self, name: str) -> bool:
        return bool(self._annotations) and name in self._annotations["train"].names

    def annotation(self, name: str, places: Indices) -> NDArray[Any] | None:
        """For those users' training samples, end to end."""
        with self._reading("train"):
            return self._annotations["train"].get(name, places) if self._annotations else None

    def annotations(self, split: Split, places: Indices) -> Annotations:
        """All that there are for those users' samples, end to end."""
        with self._reading(split):
            return self._annotations[split].everything(places) if self._annotations else {}

    def blocks(self) -> Iterator[tuple[Indices, Block]]:
        """Everyone, checked, with their places among the users."""
        if not isinstance(self._layout, Packed):
            for place, user in enumerate(self.users):
                train, test = (self.checked(user, split) for split in SPLITS)
                yield np.array([place]), Block.of([(user, train, test)])
            return
        with self._reading(*SPLITS):
            for places, block in self._layout.blocks():
                for split, samples in zip(SPLITS, block.splits, strict=True):
                    for user in block.users if _flaw(samples, self.schema) else []:
                        self.checked(user, split)
                yield places, block

    def statistics(self, places: Indices) -> DatasetStats:
        """It reads and checks those users' samples, unless an index stands for them."""
        found = self._of_samples(places)
        if self._annotations and len(places):
            with self._reading("train"):
                found.digests.view("<u8")[:, 0] ^= self._annotations["train"].checksums(places)
        return found

    @cached_property
    def _annotations(self) -> dict[Split, StoredAnnotations]:
        with self._reading(*SPLITS):
            if not (self.is_ours and annotations.HDF5_GROUP in self._files["train"]):
                return {}
            return {s: StoredAnnotations(f[annotations.HDF5_GROUP]) for s, f in self._files.items()}

    def _of_samples(self, places: Indices) -> DatasetStats:
        if isinstance(layout := self._layout, Packed):
            with self._reading(*SPLITS):
                labels = layout.training_labels(places)
                return DatasetStats(layout.sizes[places], layout.digests[places], labels)
        sizes, digests = np.zeros((len(places), len(SPLITS)), np.int64), bytearray()
        each = [np.empty(0, self.schema.target_dtype)]
        for row, place in enumerate(places):
            splits = [self.checked(self.users[place], split) for split in SPLITS]
            sizes[row] = [len(y) for _, y in splits]
            digests += digest_of(splits)
            each.append(splits[0].y)
        table = np.frombuffer(digests, np.uint8).reshape(-1, DIGEST_BYTES)
        return DatasetStats(sizes, table, np.concatenate(each))

    def _open_layout(self, schema: Schema | None) -> tuple[Schema, Packed | UserGroups]:
        if schema and packed.GROUP in self._files["train"]:
            with self._reading(*SPLITS):
                return schema, Packed(self._files, schema.feature)
        examples = {}
        for split, file in self._files.items():
            with self._reading(split):
                examples[split] = file["examples"]
        if schema:
            return schema, UserGroups(examples, (schema.feature, "label"), ours=True)
        with self._reading(*SPLITS):
            features = tff_layout.feature_names(self.name, examples["train"])
            schema = tff_layout.infer_schema(self.name, [*examples.values()], *features)
        return schema, UserGroups(examples, features, ours=False)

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


def _flaw(samples: Samples, schema: Schema) -> str | None:
    x, y = samples
    if x.shape != (len(y), *schema.shape):
        return f"{len(y)} labels and samples of shape {x.shape}"
    if x.dtype.kind not in "iuf":
        return "samples that are not numbers"
    if not len(y):
        return None
    if schema.task == "classification" and not 0 <= y.min() <= y.max() < schema.classes:
        return f"labels outside 0..{schema.classes - 1}"
    if any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in samples):
        return "NaN or infinite values"
    if schema.vocabulary and not 0 <= x.min() <= x.max() < len(schema.vocabulary):
        return "tokens outside the vocabulary"
    return None
