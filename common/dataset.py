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

from common.errors import InputError
from common.schema import Schema

FORMAT = 1
FORMAT_ATTRIBUTE = "fedpace_format"
SCHEMA_ATTRIBUTE = "fedpace_schema"

Split = Literal["train", "test"]
SPLITS: tuple[Split, Split] = ("train", "test")


class Samples(NamedTuple):
    x: NDArray[Any]
    y: NDArray[np.int32]


def group_name(user: str) -> str:
    """A user's id as an HDF5 name, in which `/` would nest and `.` means the parent."""
    return "%2E" if user == "." else user.replace("%", "%25").replace("/", "%2F")


class Dataset:
    """Opening one costs the same however many users it has."""

    def __init__(self, name: str, train: Path | IO[bytes], test: Path | IO[bytes]) -> None:
        self.name = name
        self._files = {}
        for split, source in zip(SPLITS, (train, test), strict=True):
            with self._reading(split):
                # Without locking, since read-only mounts and network drives often refuse it.
                self._files[split] = h5py.File(source, "r", locking=False)
        self.schema = self._read_schema("train")
        if self._read_schema("test") != self.schema:
            raise InputError(f"{name}: train.h5 and test.h5 are from different datasets.")

    @classmethod
    def open(cls, folder: Path) -> Self:
        train, test = (folder / f"{split}.h5" for split in SPLITS)
        for path in (train, test):
            if not path.is_file():
                raise InputError(f"{path} does not exist. `fedpace prepare` makes a dataset.")
        return cls(str(folder), train, test)

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    @cached_property
    def users(self) -> list[str]:
        """Everyone with a group in either file, sorted."""
        names: set[str] = set()
        for split in SPLITS:
            with self._reading(split):
                names.update(self._files[split]["examples"])
        return sorted(map(unquote, names))

    def stored(self, user: str, split: Split) -> Samples:
        """A user's samples as the file has them; none if the user is not in this split."""
        with self._reading(split):
            group = self._files[split].get(f"examples/{group_name(user)}")
            if group is None:
                return Samples(np.empty((0, *self.schema.shape), np.uint8), np.empty(0, np.int32))
            return Samples(group[self.schema.feature][()], group["label"][()].astype(np.int32))

    def read(self, user: str, split: Split) -> Samples:
        """A user's samples as a model takes them."""
        stored, y = self.stored(user, split)
        x = stored.astype(self.schema.input_dtype).reshape(len(y), *self.schema.input_shape)
        if self.schema.kind == "image" and stored.dtype == np.uint8:
            x /= 255
        if self.schema.light_background:
            np.subtract(1, x, out=x)
        return Samples(x, y)

    def survey(self, user: str) -> tuple[int, int, str]:
        """Check a user's samples; give the train and test counts and a digest of the content."""
        digest = hashlib.sha256()
        counts = []
        for split in SPLITS:
            x, y = self.stored(user, split)
            where = f"{self.name}: user {user!r} in {split}.h5"
            if x.shape != (len(y), *self.schema.shape):
                raise InputError(f"{where} has {len(y)} labels and samples of shape {x.shape}.")
            if len(y) and not 0 <= y.min() <= y.max() < self.schema.classes:
                raise InputError(f"{where} has labels outside 0..{self.schema.classes - 1}.")
            if x.dtype.kind == "f" and not np.isfinite(x).all():
                raise InputError(f"{where} has NaN or infinite values.")
            for part in (f"{len(y)};".encode(), x.tobytes(), y.tobytes()):
                digest.update(part)
            counts.append(len(y))
        return counts[0], counts[1], digest.hexdigest()[:32]

    def _read_schema(self, split: Split) -> Schema:
        with self._reading(split):
            attributes = self._files[split].attrs
            if attributes[FORMAT_ATTRIBUTE] > FORMAT:
                raise InputError(f"{self.name} is in a newer format. Upgrade fedpace to read it.")
            return Schema.model_validate_json(attributes[SCHEMA_ATTRIBUTE])

    @contextmanager
    def _reading(self, split: Split) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{self.name}: cannot read {split}.h5 ({error}). Copy or prepare it again."
            ) from error
