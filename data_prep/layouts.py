"""Gathering users into blocks, choosing a layout, and writing the blocks to two HDF5 files."""

import zlib
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import h5py
import numpy as np

from fedpace.common.data import packed, user_lists
from fedpace.common.data.samples import DIGEST_BYTES, Block, Samples, digest_of
from fedpace.common.data.schema import Schema
from fedpace.common.data.tff_layout import group_name
from fedpace.common.data.user_lists import MANY_USERS
from fedpace.common.errors import InputError
from fedpace.data_prep.options import Layout, RestartConversion
from fedpace.data_prep.source import Array, User

BLOCK_USERS, BLOCK_BYTES = 4096, 2**22
LOOK_AHEAD_BYTES = 2**24

_METADATA_CACHE_BYTES = 256 * 1024
_CHUNK_BYTES, _BUFFER_BYTES = 2**16, 2**22


def in_blocks(users: Iterable[User], sample_bytes: int = 0) -> Iterator[Block]:
    """Gather users into blocks.

    The first `MANY_USERS` get a block each, since the low bits of a dataset's means depend on its
    blocks. `sample_bytes` is the true size of a sample where `x` holds only references to samples.
    """
    users, batch, size = iter(users), [], 0
    yield from (Block.of([user]) for user in islice(users, MANY_USERS))
    for user in users:
        batch.append(user)
        size += sample_bytes * user.size or user.train.x.nbytes + user.test.x.nbytes
        if len(batch) == BLOCK_USERS or size >= BLOCK_BYTES:
            yield Block.of(batch)
            batch, size = [], 0
    if batch:
        yield Block.of(batch)


def layout_for(users: int) -> Layout:
    """Return the default layout for that many users."""
    return "packed" if users > MANY_USERS else "users"


def with_layout(blocks: Iterator[Block]) -> tuple[Layout, Iterator[Block]]:
    """Choose the layout for a stream of blocks, and return it with the same blocks.

    A stream does not say how many users it has, so this looks ahead, and restarts the conversion if
    that misled it.
    """
    seen, users, size = [], 0, 0
    for block in blocks:
        seen.append(block)
        users += len(block.users)
        size += sum(x.nbytes for x, _ in block.splits)
        if users > MANY_USERS or size > LOOK_AHEAD_BYTES:
            break
    all_blocks = chain(iter(seen), blocks)
    return layout_for(users), all_blocks if users > MANY_USERS else _restart_if_many(all_blocks)


def _restart_if_many(blocks: Iterator[Block]) -> Iterator[Block]:
    users = 0
    for block in blocks:
        if (users := users + len(block.users)) > MANY_USERS:
            reason = f"There are over {MANY_USERS:,} users. Starting again, to pack them."
            raise RestartConversion({"layout": "packed"}, reason)
        yield block


class GroupWriter:
    """A writer of the layout with an HDF5 group for each user."""

    def __init__(self, files: list[h5py.File], feature: str) -> None:
        for file in files:
            _limit_metadata_cache(file)
        self._examples, self._feature = [file.create_group("examples") for file in files], feature

    def add(self, block: Block) -> None:
        """Write a block's users."""
        for (name, *splits), sizes in zip(block.each(), block.sizes, strict=True):
            for examples, samples in zip(self._examples, splits, strict=True):
                if len(samples.y) or not sizes.any():
                    group = examples.create_group(group_name(name))
                    group[self._feature], group["label"] = samples

    def finish(self, schema: Schema) -> None:
        """Do nothing, since each user is complete once it is added."""


class PackedWriter:
    """A writer of the packed layout, with all of a split's samples in one array."""

    def __init__(self, files: list[h5py.File], feature: str) -> None:
        self._files, self._groups = files, [file.create_group(packed.GROUP) for file in files]
        self._arrays = [
            (_AppendableArray(g, feature), _AppendableArray(g, "label")) for g in self._groups
        ]
        self._users: list[str] = []
        self._digests = bytearray()
        self._sizes, self._checksums = ([array("q") for _ in files] for _ in range(2))

    def add(self, block: Block) -> None:
        """Append a block's samples, and record its users' digests and checksums."""
        splits = []
        for split, (x, y) in enumerate(block.splits):
            y = y.astype(np.float32 if y.dtype.kind == "f" else np.int32, copy=False)
            splits.append(Samples(*map(_AppendableArray.add, self._arrays[split], (x, y))))
            self._sizes[split].extend(block.sizes[:, split].tolist())
        self._users += block.users
        for _, *user_splits in block._replace(splits=splits).each():
            self._digests += digest_of(user_splits)
            for checksums, (x, y) in zip(self._checksums, user_splits, strict=True):
                checksums.append(zlib.crc32(y.data, zlib.crc32(x.data)))

    def finish(self, schema: Schema) -> None:
        """Write the sorted users, their digests and each split's index."""
        order = sorted(range(len(self._users)), key=self._users.__getitem__)
        users = user_lists.as_array([self._users[index] for index in order])
        digests = np.frombuffer(self._digests, np.uint8).reshape(-1, DIGEST_BYTES)[order]
        self._groups[0]["users"], self._groups[0]["digests"] = users, digests
        indexes = []
        for split, (x, y) in enumerate(self._arrays):
            x.close(np.empty((0, *schema.shape), np.uint8))
            y.close(np.empty((0, *schema.label_shape), schema.target_dtype))
            sizes = np.array(self._sizes[split], np.int64)
            columns = sizes.cumsum() - sizes, sizes, self._checksums[split]
            indexes.append(np.rec.fromarrays(columns, dtype=packed.ENTRY)[order])
            self._groups[split]["index"] = indexes[-1]
        seal = packed.pair_checksum(users, digests, *indexes)
        for file in self._files:
            file.attrs[packed.SEAL_ATTRIBUTE] = seal


class _AppendableArray:
    """An HDF5 array to which rows are appended through a buffer."""

    def __init__(self, group: Any, name: str) -> None:
        self._group, self._name = group, name
        self._stored: Any = None
        self._pending: list[Array] = []
        self._bytes = self._checksum = 0

    def add(self, rows: Array) -> Array:
        """Append rows, and return them in the type that they are stored in."""
        if not len(rows):
            return rows
        if self._stored is None:
            shape, chunk = rows.shape[1:], max(1, _CHUNK_BYTES // rows[:1].nbytes)
            self._stored = self._group.create_dataset(
                self._name, (0, *shape), rows.dtype, maxshape=(None, *shape), chunks=(chunk, *shape)
            )
        if not np.can_cast(rows.dtype, dtype := self._stored.dtype):
            raise InputError(
                f"Some users have {dtype} and others {rows.dtype}, which cannot be packed into one "
                "array. Add --layout users."
            )
        self._pending.append(rows := np.ascontiguousarray(rows, dtype))
        self._bytes += rows.nbytes
        if self._bytes >= _BUFFER_BYTES:
            self._flush()
        return rows

    def close(self, if_empty: Array) -> None:
        """Write the buffered rows and the checksum, or `if_empty` if there were no rows."""
        self._flush()
        if self._stored is None:
            self._group[self._name] = if_empty
        self._group[self._name].attrs[packed.CHECKSUM_ATTRIBUTE] = self._checksum

    def _flush(self) -> None:
        if self._pending:
            rows, start = np.concatenate(self._pending), len(self._stored)
            self._stored.resize(start + len(rows), axis=0)
            self._stored[start:] = rows
            self._checksum = zlib.crc32(rows.data, self._checksum)
        self._pending, self._bytes = [], 0


def _limit_metadata_cache(file: h5py.File) -> None:
    """Shrink HDF5's metadata cache, which would grow with users that are never read again."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
