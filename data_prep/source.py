"""The types through which every source passes its samples to the rest of the conversion."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Column, Kind, Roles, Schema
from fedpace.data_prep.labels import LabelEncoder

Array = NDArray[Any]
USERS_PER_SHARD = 100
"""The size of a shard for sources that do not come in shards, as in LEAF's FEMNIST."""


def take(samples: Samples, rows: Any) -> Samples:
    """Return the samples at those rows."""
    return Samples(samples.x[rows], samples.y[rows])


def empty_like(like: Samples) -> Samples:
    """Return empty samples with the shape and types of `like`."""
    return take(like, np.empty(0, int))


def join(parts: Iterable[Samples]) -> Samples:
    """Concatenate samples."""
    xs, ys = zip(*parts, strict=True)
    return Samples(np.concatenate(xs), np.concatenate(ys))


class User(NamedTuple):
    """A user's id with its training and test samples."""

    name: str
    train: Samples
    test: Samples

    @classmethod
    def unsplit(cls, name: str, samples: Samples) -> Self:
        """Return a user whose samples all count as training data until they are split."""
        return cls(name, samples, empty_like(samples))

    @property
    def size(self) -> int:
        """The number of samples in both splits."""
        return len(self.train.y) + len(self.test.y)


Shard = Iterable[User]
"""Some of a source's users, which can be iterated once."""


def in_shards(names: Sequence[str], read: Callable[[str], User]) -> tuple[Iterator[Shard], int]:
    """Return shards that read those users lazily, and the number of shards."""
    starts = range(0, len(names), USERS_PER_SHARD)
    return (list(map(read, names[i : i + USERS_PER_SHARD])) for i in starts), len(starts)


@dataclass(frozen=True)
class Rows:
    """All of a source's samples in its own order, with what is known about each."""

    x: Array
    y: Array
    users: Array | None
    """Each row's user id, as Python strings so that a user's rows share one."""
    split_ids: Array
    """Each row's `SplitId` in the source's own split."""
    numbers: Array
    """Each row's number in its file, from 1."""
    ids: dict[str, Array] = field(default_factory=dict)
    """The columns of text that identify the rows."""
    subjects: Array | None = None
    """A number that the rows of one patient, customer or the like share."""
    copies: Array | None = None
    """A number that copies of a row share."""
    times: Array | None = None
    """Numbers that put the rows in order of time."""
    weights: Array | None = None
    labels: tuple[Column, ...] = ()
    """The labels that lie side by side in `y`, if the source has named several."""
    has_colour_masks: bool = False
    """Whether `y` has each pixel's colour, as 0xRRGGBB."""
    columns: tuple[Column, ...] = ()
    """The named arrays that lie side by side in `x`, if it has several."""
    targets: Array | None = None
    """The encoded labels, if a sample has several. `y` then has one that stands for them, by which
    the rows are split and partitioned."""
    texts: Array | None = None
    """The free text, as Python strings in a column for each text column."""

    def only(self, kept: Array) -> "Rows":
        """Return the rows that the mask selects."""
        if kept.all():
            return self
        arrays: Any = {
            n: part[kept] for n, part in vars(self).items() if isinstance(part, np.ndarray)
        }
        return replace(self, ids={name: ids[kept] for name, ids in self.ids.items()}, **arrays)


def numbered(values: Array) -> Array:
    """Number the distinct values from 0, in order of first appearance."""
    if values.dtype == object:
        listed = values.tolist()
        numbers = {value: number for number, value in enumerate(dict.fromkeys(listed))}
        return np.fromiter(map(numbers.__getitem__, listed), np.intp, len(listed))
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(np.argsort(np.argsort(firsts))[inverse])


def owner_numbers(users: Array | None, rows: int) -> Array:
    """Return each row's user as a number, which is 0 for all rows if there are no users."""
    return np.zeros(rows, np.intp) if users is None else numbered(users)


class SampleEncoder(ABC):
    """The way in which one kind of sample is held during a conversion and then stored."""

    kind: Kind
    supported: frozenset[str] = frozenset()
    """The source options that it supports."""
    overlap = 0
    """The number of following samples that share content with a sample."""

    @abstractmethod
    def schema(self, classes: int) -> Schema:
        """Return the schema, once all samples are read. `classes` is the highest label plus 1."""

    def load(self, x: Array) -> Array:
        """Return the samples themselves, where `x` holds only references to them."""
        return x

    def finish(self, users: Iterable[User]) -> Iterator[User]:
        """Yield the selected users as they are to be stored."""
        for name, *splits in users:
            yield User(name, *(Samples(self.load(x), y) for x, y in splits))


@dataclass
class Source:
    """An opened source: its shards of users, its encoders, and what is known about it."""

    format: str
    encoder: SampleEncoder
    shards: Iterable[Shard]
    shard_count: int = 1
    split: bool = False
    """Whether it comes with a test set."""
    has_users: bool = True
    """Whether it names users. If not, it yields one user who holds everything."""
    supported: frozenset[str] = frozenset()
    """The options that it supports, besides its encoder's."""
    seed: int | None = None
    """The seed of generated data."""
    labels: LabelEncoder | None = None
    """The label encoder, or None for a known dataset whose classes are fixed."""
    rows: Rows | None = None
    """The rows of a source that is read whole. The `x` in its shards then holds indices of
    these."""
    has_missing: bool = False
    columns: tuple[Column, ...] = ()
    label_column: str | None = None
    roles: Roles = field(default_factory=Roles)
    id_ranges: tuple[int, ...] = ()

    def schema(self, classes: int) -> Schema:
        """Return the schema of the samples before any filling or scaling."""
        fields = self.labels.schema_fields() if self.labels else {}
        if self.columns or self.label_column:
            fields |= {"columns": self.columns, "label_column": self.label_column}
        if any(column.is_text for column in self.columns):
            fields["default_model"] = "bag-of-words"
        if fields.get("task") == "segmentation":
            fields["default_model"] = "unet"
        if self.labels:
            fields |= {"roles": self.roles, "id_ranges": self.id_ranges}
        return self.encoder.schema(classes).model_copy(update=fields)
