"""Reading a dataset, one user at a time, from HDF5 in TensorFlow Federated's layout."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Self
from urllib.parse import unquote

import h5py
import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from common.data import tff_layout
from common.data.schema import Schema
from common.errors import InputError
from common.json_records import check_format

FORMAT = 2
FORMAT_ATTRIBUTE = "fedpace_format"
SCHEMA_ATTRIBUTE = "fedpace_schema"
ORIGIN_ATTRIBUTE = "fedpace_origin"

Split = Literal["train", "test"]
SPLITS: tuple[Split, Split] = ("train", "test")


class Samples(NamedTuple):
    x: NDArray[Any]
    y: NDArray[Any]
    """Class numbers as int32, or targets as float32."""


def group_name(user: str) -> str:
    """A user's id as an HDF5 name, in which `/` would nest, NUL ends and `.` means the parent."""
    escaped = user.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return "%2E" if user == "." else escaped


def _array(group: Any, path: str) -> NDArray[Any]:
    # h5py's low-level calls, because its objects cost more than reading a small user does.
    stored = h5py.h5d.open(group.id, path.encode())
    array = np.empty(stored.shape, stored.dtype)
    if array.size:
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array


def _stamp(name: str, *sources: Path | IO[bytes]) -> str:
    files = [source.stat() for source in sources if isinstance(source, Path)]
    facts = [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files]
    return hashlib.sha256(repr(facts or name).encode()).hexdigest()[:32]


class Dataset:
    """Threads may share one. Opening one of ours costs the same however many users it has."""

    def __init__(self, name: str, train: Path | IO[bytes], test: Path | IO[bytes]) -> None:
        self.name = name
        self._files, self._examples, self._file_names = {}, {}, {}
        for split, source in zip(SPLITS, (train, test), strict=True):
            self._file_names[split] = source.name if isinstance(source, Path) else f"{split}.h5"
            with self._reading(split):
                # Without locking, since read-only mounts and network drives often refuse it.
                self._files[split] = h5py.File(source, "r", locking=False)
                self._examples[split] = self._files[split]["examples"]
        self.stamp = _stamp(name, train, test)
        """Equal for those who opened the very same files, who need not compare their users."""
        schema, origin = self._read_attributes("train")
        if self._read_attributes("test") != (schema, origin):
            files = " and ".join(self._file_names.values())
            raise InputError(f"{name}: {files} are from different datasets.")
        self.origin = origin
        """How it was made; empty for another tool's files."""
        self.is_ours = schema is not None
        if schema:
            self._features = schema.feature, "label"
        else:
            with self._reading(*SPLITS):
                self._features = tff_layout.feature_names(name, self._examples["train"])
                schema = tff_layout.infer_schema(name, [*self._examples.values()], *self._features)
        self.schema: Schema = schema

    @classmethod
    def open(cls, folder: Path) -> Self:
        """`folder` may also be the train file, where a folder holds several datasets."""
        return cls(str(folder), *tff_layout.find_pair(folder))

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    @cached_property
    def users(self) -> list[str]:
        """Everyone with a group in either file, sorted."""
        names: list[bytes] = []
        for split in SPLITS:
            with self._reading(split):
                self._examples[split].id.links.iterate(names.append)
        with self._reading(*SPLITS):
            users = {name.decode() for name in names}
        return sorted(map(unquote, users) if self.is_ours else users)

    def __contains__(self, user: str) -> bool:
        with self._reading(*SPLITS):
            return any(self._group(user, split) for split in SPLITS)

    def stored(self, user: str, split: Split) -> Samples:
        """A user's samples as the file has them; none if the user is not in this split."""
        with self._reading(split):
            if group := self._group(user, split):
                x, y = (_array(self._examples[split], f"{group}/{f}") for f in self._features)
                if x.size or y.size:
                    return Samples(x, y.astype(self.schema.target_dtype, copy=False).reshape(-1))
            no_labels = np.empty(0, self.schema.target_dtype)
            return Samples(np.empty((0, *self.schema.shape), np.uint8), no_labels)

    def read(self, user: str, split: Split) -> Samples:
        """A user's samples as a model takes them, with their labels as they are stored."""
        x, y = self.stored(user, split)
        return Samples(self.schema.model_inputs(x), y)

    def checked(self, user: str, split: Split) -> Samples:
        """As `stored`, having made sure that the samples fit the schema."""
        x, y = samples = self.stored(user, split)
        where = f"{self.name}: user {user!r} in {self._file_names[split]}"
        if x.shape != (len(y), *self.schema.shape):
            raise InputError(f"{where} has {len(y)} labels and samples of shape {x.shape}.")
        if x.dtype.kind not in "iuf":
            raise InputError(f"{where} has samples that are not numbers.")
        if not len(y):
            return samples
        if (
            self.schema.task == "classification"
            and not 0 <= y.min() <= y.max() < self.schema.classes
        ):
            raise InputError(f"{where} has labels outside 0..{self.schema.classes - 1}.")
        if any(part.dtype.kind == "f" and not np.isfinite(part).all() for part in samples):
            raise InputError(f"{where} has NaN or infinite values.")
        if self.schema.vocabulary and not 0 <= x.min() <= x.max() < len(self.schema.vocabulary):
            raise InputError(f"{where} has tokens outside the vocabulary.")
        return samples

    def survey(self, user: str) -> tuple[NDArray[Any], int, str]:
        """Check a user's samples; give its train labels, its test count and a digest of it all."""
        digest = hashlib.sha256()
        labels = []
        for split in SPLITS:
            x, y = self.checked(user, split)
            for part in (f"{len(y)};".encode(), x.data, y.data):
                digest.update(part)
            labels.append(y)
        return labels[0], len(labels[1]), digest.hexdigest()[:32]

    def _group(self, user: str, split: Split) -> str | None:
        name = group_name(user) if self.is_ours else user
        return name if name and self._examples[split].id.links.exists(name.encode()) else None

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
