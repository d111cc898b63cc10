"""What every source gives to the rest of the conversion."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Column, Kind, Roles, Schema
from fedpace.data_prep.labels import Labels

Array = NDArray[Any]
USERS_PER_SHARD = 100
"""As in LEAF's FEMNIST, for the large sources that do not come in shards."""


def take(samples: Samples, rows: Any) -> Samples:
    return Samples(samples.x[rows], samples.y[rows])


def nothing(like: Samples) -> Samples:
    return take(like, np.empty(0, int))


def join(parts: Iterable[Samples]) -> Samples:
    xs, ys = zip(*parts, strict=True)
    return Samples(np.concatenate(xs), np.concatenate(ys))


class User(NamedTuple):
    name: str
    train: Samples
    test: Samples

    @classmethod
    def unsplit(cls, name: str, samples: Samples) -> Self:
        """Until the split, all of a user's samples count as training data."""
        return cls(name, samples, nothing(samples))

    @property
    def size(self) -> int:
        return len(self.train.y) + len(self.test.y)


Shard = Iterable[User]
"""Good for one pass."""


@dataclass(frozen=True)
class Rows:
    """All of a source's samples, in its own order, with what is known of each."""

    x: Array
    y: Array
    users: Array | None
    """As Python's strings, of which a user's rows can share one."""
    sides: Array
    """Each row's `Side`, by the source's own split."""
    numbers: Array
    """Each row's place in its file, from 1."""
    ids: dict[str, Array] = field(default_factory=dict)
    """Columns of text that say which row is which."""
    subjects: Array | None = None
    """Equal numbers for the rows of one patient, customer or the like."""
    copies: Array | None = None
    """Equal numbers for rows that are copies of one another."""
    times: Array | None = None
    """Numbers that put the rows in order of time."""
    weights: Array | None = None

    def only(self, kept: Array) -> "Rows":
        if kept.all():
            return self
        arrays: Any = {
            n: part[kept] for n, part in vars(self).items() if isinstance(part, np.ndarray)
        }
        return replace(self, ids={name: ids[kept] for name, ids in self.ids.items()}, **arrays)


def numbered(values: Array) -> Array:
    """The different values as 0, 1 and so on, in the order in which they first come."""
    if values.dtype == object:
        listed = values.tolist()
        numbers = {value: number for number, value in enumerate(dict.fromkeys(listed))}
        return np.fromiter(map(numbers.__getitem__, listed), np.intp, len(listed))
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(firsts))[inverse])


class Coding(ABC):
    """How one kind of sample is held during a conversion, and how it is stored."""

    kind: Kind
    takes: frozenset[str] = frozenset()
    """The source options that it uses."""
    overlap = 0
    """How many of the following samples share content with a sample."""

    @abstractmethod
    def schema(self, classes: int) -> Schema:
        """Asked for last, with one more than the highest label in the source."""

    def load(self, x: Array) -> Array:
        """The samples themselves, where `x` only stands for them."""
        return x

    def finish(self, users: Iterable[User]) -> Iterator[User]:
        """The chosen users as they are to be stored."""
        for name, *splits in users:
            yield User(name, *(Samples(self.load(x), y) for x, y in splits))


@dataclass
class Source:
    format: str
    coding: Coding
    shards: Iterable[Shard]
    shard_count: int = 1
    split: bool = False
    """It comes with a test set."""
    has_users: bool = True
    """If not, it gives one user who holds everything."""
    takes: frozenset[str] = frozenset()
    """The options that it uses, beyond its coding's."""
    seed: int | None = None
    """What it was generated from."""
    labels: Labels | None = None
    """None for a known dataset, whose classes are fixed."""
    rows: Rows | None = None
    """For a source that is read whole. The x of its shards' samples are then places in these."""
    has_gaps: bool = False
    columns: tuple[Column, ...] = ()
    label_column: str | None = None
    roles: Roles = field(default_factory=Roles)
    id_ranges: tuple[int, ...] = ()

    def schema(self, classes: int) -> Schema:
        fields = self.labels.schema_fields() if self.labels else {}
        if self.columns or self.label_column:
            fields |= {"columns": self.columns, "label_column": self.label_column}
        if self.labels:
            fields |= {"roles": self.roles, "id_ranges": self.id_ranges}
        return self.coding.schema(classes).model_copy(update=fields)
