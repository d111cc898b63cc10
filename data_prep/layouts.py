"""Writing blocks of users into two open HDF5 files, in either layout."""

import zlib
from array import array
from typing import Any

import h5py
import numpy as np

from fedpace.common.data import packed, user_lists
from fedpace.common.data.samples import DIGEST_BYTES, Block, Samples, digest_of
from fedpace.common.data.schema import Schema
from fedpace.common.data.tff_layout import group_name
from fedpace.common.errors import InputError
from fedpace.data_prep.source import Array

_METADATA_CACHE_BYTES = 256 * 1024
_CHUNK_BYTES, _BUFFER_BYTES = 2**16, 2**22


class GroupWriter:
    least_format = 1

    def __init__(self, files: list[h5py.File], feature: str) -> None:
        for file in files:
            _limit_metadata_cache(file)
        self._examples, self._feature = [file.create_group("examples") for file in files], feature

    def add(self, block: Block) -> None:
        for (name, *splits), sizes in zip(block.each(), block.sizes, strict=True):
            for examples, samples in zip(self._examples, splits, strict=True):
                if len(samples.y) or not sizes.any():
                    group = examples.create_group(group_name(name))
                    group[self._feature], group["label"] = samples

    def finish(self, schema: Schema) -> None:
        """Every user is whole once it is added."""


class PackedWriter:
    least_format = 3

    def __init__(self, files: list[h5py.File], feature: str) -> None:
        self._files, self._groups = files, [file.create_group(packed.GROUP) for file in files]
        self._arrays = [(_Growing(g, feature), _Growing(g, "label")) for g in self._groups]
        self._users: list[str] = []
        self._digests = bytearray()
        self._sizes, self._checksums = ([array("q") for _ in files] for _ in range(2))

    def add(self, block: Block) -> None:
        splits = []
        for split, (x, y) in enumerate(block.splits):
            y = y.astype(np.float32 if y.dtype.kind == "f" else np.int32, copy=False)
            splits.append(Samples(*map(_Growing.add, self._arrays[split], (x, y))))
            self._sizes[split].extend(block.sizes[:, split].tolist())
        self._users += block.users
        for _, *own in block._replace(splits=splits).each():
            self._digests += digest_of(own)
            for checksums, (x, y) in zip(self._checksums, own, strict=True):
                checksums.append(zlib.crc32(y.data, zlib.crc32(x.data)))

    def finish(self, schema: Schema) -> None:
        order = sorted(range(len(self._users)), key=self._users.__getitem__)
        users = user_lists.as_array([self._users[place] for place in order])
        digests = np.frombuffer(self._digests, np.uint8).reshape(-1, DIGEST_BYTES)[order]
        self._groups[0]["users"], self._groups[0]["digests"] = users, digests
        indexes = []
        for split, (x, y) in enumerate(self._arrays):
            x.close(np.empty((0, *schema.shape), np.uint8))
            y.close(np.empty(0, schema.target_dtype))
            sizes = np.array(self._sizes[split], np.int64)
            columns = sizes.cumsum() - sizes, sizes, self._checksums[split]
            indexes.append(np.rec.fromarrays(columns, dtype=packed.ENTRY)[order])
            self._groups[split]["index"] = indexes[-1]
        seal = packed.seal_of(users, digests, *indexes)
        for file in self._files:
            file.attrs[packed.SEAL_ATTRIBUTE] = seal


class _Growing:
    """An HDF5 array to which rows are added."""

    def __init__(self, group: Any, name: str) -> None:
        self._group, self._name = group, name
        self._stored: Any = None
        self._waiting: list[Array] = []
        self._bytes = self._checksum = 0

    def add(self, rows: Array) -> Array:
        """Gives them as they will be read."""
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
        self._waiting.append(rows := np.ascontiguousarray(rows, dtype))
        self._bytes += rows.nbytes
        if self._bytes >= _BUFFER_BYTES:
            self._flush()
        return rows

    def close(self, if_empty: Array) -> None:
        self._flush()
        if self._stored is None:
            self._group[self._name] = if_empty
        self._group[self._name].attrs[packed.CHECKSUM_ATTRIBUTE] = self._checksum

    def _flush(self) -> None:
        if self._waiting:
            rows, start = np.concatenate(self._waiting), len(self._stored)
            self._stored.resize(start + len(rows), axis=0)
            self._stored[start:] = rows
            self._checksum = zlib.crc32(rows.data, self._checksum)
        self._waiting, self._bytes = [], 0


def _limit_metadata_cache(file: h5py.File) -> None:
    """A user is written once, so caching thousands of them only makes memory grow."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
