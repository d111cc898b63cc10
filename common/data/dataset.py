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

FORMAT = 1
FORMAT_ATTRIBUTE = "fedpace_format"
SCHEMA_ATTRIBUTE = "fedpace_schema"
ORIGIN_ATTRIBUTE = "fedpace_origin"

Split = Literal["train", "test"]
SPLITS: tuple[Split, Split] = ("train", "test")


class Samples(NamedTuple):
    x: NDArray[Any]
    y: NDArray[np.int32]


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
        schema, origin = self._read_attributes("train")
        if self._read_attributes("test") != (schema, origin):
            files = " and ".join(self._file_names.values())
            raise InputError(f"{name}: {files} are from different datasets.")
        self.origin = origin
        """How it was made; empty for another tool's files."""
        self._ours = schema is not None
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
        return sorted(map(unquote, users) if self._ours else users)

    def __contains__(self, user: str) -> bool:
        with self._reading(*SPLITS):
            return any(self._group(user, split) for split in SPLITS)

    def stored(self, user: str, split: Split) -> Samples:
        """A user's samples as the file has them; none if the user is not in this split."""
        with self._reading(split):
            if group := self._group(user, split):
                x, y = (_array(self._examples[split], f"{group}/{f}") for f in self._features)
                if x.size or y.size:
                    return Samples(x, y.astype(np.int32, copy=False).reshape(-1))
            return Samples(np.empty((0, *self.schema.shape), np.uint8), np.empty(0, np.int32))

    def read(self, user: str, split: Split) -> Samples:
        """A user's samples as a model takes them."""
        stored, y = self.stored(user, split)
        x = stored.astype(self.schema.input_dtype, copy=False)
        x = x.reshape(len(y), *self.schema.input_shape)
        if self.schema.kind == "image" and stored.dtype.kind in "iu":
            x /= 255
        if self.schema.light_background:
            np.subtract(1, x, out=x)
        return Samples(x, y)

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
        if not 0 <= y.min() <= y.max() < self.schema.classes:
            raise InputError(f"{where} has labels outside 0..{self.schema.classes - 1}.")
        if x.dtype.kind == "f" and not np.isfinite(x).all():
            raise InputError(f"{where} has NaN or infinite values.")
        if self.schema.vocabulary and not 0 <= x.min() <= x.max() < len(self.schema.vocabulary):
            raise InputError(f"{where} has tokens outside the vocabulary.")
        return samples

    def survey(self, user: str) -> tuple[int, int, str]:
        """Check a user's samples; give the train and test counts and a digest of the content."""
        digest = hashlib.sha256()
        counts = []
        for split in SPLITS:
            x, y = self.checked(user, split)
            for part in (f"{len(y)};".encode(), x.data, y.data):
                digest.update(part)
            counts.append(len(y))
        return counts[0], counts[1], digest.hexdigest()[:32]

    def _group(self, user: str, split: Split) -> str | None:
        name = group_name(user) if self._ours else user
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
