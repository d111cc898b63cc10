"""Turning a source's shards into a dataset's users: sample, filter, split and partition."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from random import Random

import numpy as np

from fedpace.common.console import note, warn
from fedpace.common.data.samples import Block
from fedpace.common.errors import InputError
from fedpace.data_prep import leaf_steps, partition
from fedpace.data_prep.disk_buffer import DiskBuffer
from fedpace.data_prep.files import wrap_read_errors
from fedpace.data_prep.layouts import in_blocks
from fedpace.data_prep.options import (
    PARTITION_OPTIONS,
    SOURCE_OPTIONS,
    SPLIT_OPTIONS,
    PrepareOptions,
    flag,
)
from fedpace.data_prep.rows.annotating import Annotator
from fedpace.data_prep.rows.groups import connected, groups_of
from fedpace.data_prep.rows.splitting import RowSplitter
from fedpace.data_prep.source import Array, Shard, Source, User, empty_like, join, take

DEFAULT_USERS = 100
SAMPLES_PER_DEFAULT_USER = 20


class Pipeline:
    """The steps from a source's shards to blocks of users, as the options ask for them."""

    def __init__(self, source: Source, options: PrepareOptions, scratch: Path) -> None:
        self._source, self._options, self._scratch = source, options, scratch
        self._splits = options.resplit or not source.split
        asks_for_users = bool(options.given & PARTITION_OPTIONS - source.supported)
        self._assigns = asks_for_users or not source.has_users
        self._partitions = self._assigns or options.mix is not None
        self.classes = 0
        """The number of classes, counted before sampling so that it does not depend on it."""
        self._check_options()
        self._groups = groups_of(source.rows) if source.rows else np.empty(0, np.intp)
        self._has_groups = self._groups.max(initial=-1) + 1 < len(self._groups)
        self.annotator = (
            Annotator(source.rows, self._groups, source.encoder) if source.rows else None
        )

    def defaults_used(self) -> dict[str, object]:
        """Return the options that shaped the result, whether or not they were given."""
        options = self._options
        names = ["sf", "smplseed"] * bool(options.s) + ["iu"] * (options.s == "iid")
        names += ["t", "tf", "spltseed"] * self._splits
        used = {name: getattr(options, name) for name in names}
        if self._source.seed is not None or self._partitions:
            used["seed"] = self._seed
        return used

    def blocks(self, shards: Iterable[Shard]) -> Iterator[Block]:
        """Run the steps lazily, and return the dataset's users in blocks."""
        if self.annotator:
            return self.annotator.blocks(self._users(shards))
        return in_blocks(self._source.encoder.finish(self._users(shards)))

    def _users(self, shards: Iterable[Shard]) -> Iterable[User]:
        options = self._options
        shards = self._cleaned(shards)
        if options.s == "niid":
            shards = leaf_steps.sample_niid(shards, options.sf, Random(options.smplseed))
        elif options.s == "iid":
            shards = leaf_steps.sample_iid(shards, options.sf, options.iu, Random(options.smplseed))
        users: Iterable[User] = (u for u in chain.from_iterable(shards) if u.size >= options.k)
        holds_out = self._splits and options.t == "user"
        if self._splits and not holds_out and self._source.rows:
            users = map(RowSplitter(self._source.rows, self._groups, options).split, users)
        elif self._splits and not holds_out:
            users = self._split_by_sample(users)
        if self._partitions or holds_out:
            users = self._regroup(users, holds_out)
        if options.user_prefix:
            users = (user._replace(name=options.user_prefix + user.name) for user in users)
        return users

    @property
    def _seed(self) -> int:
        return self._options.seed or 0 if self._source.seed is None else self._source.seed

    def _check_options(self) -> None:
        source, options = self._source, self._options
        given = options.given
        check_source_options(source, options)
        for name in sorted(given & {"labels", "stratify"}):
            if source.schema(1).task == "regression" and not (
                name == "labels" and source.schema(1).label_shape
            ):
                raise InputError(f"{flag(name)} needs classes, and regression has none. Remove it.")
        if options.stratify and source.encoder.overlap:
            raise InputError("Running text is split in order, not by class. Remove --stratify.")
        if not self._splits and (names := sorted(given & SPLIT_OPTIONS)):
            raise InputError(
                f"This source is already split into train and test. Leave out {flag(names[0])} to "
                "keep that split, or add --resplit to pool the two and start again."
            )
        if options.resplit and not source.split:
            raise InputError("This source has no test set to pool. Remove --resplit.")
        if "seed" in given and source.seed is None and not self._partitions:
            raise InputError(
                "--seed is for partitions and generated data, and does nothing here. "
                "LEAF's steps take --smplseed and --spltseed."
            )
        if not source.has_users and (options.s == "niid" or "iu" in given):
            raise InputError(
                "This source has no users for -s niid or --iu to choose from. Use -s iid --sf F "
                "for a part of it, and --dirichlet or --classes-per-user for skew."
            )
        if self._assigns and options.mix is not None:
            raise InputError("--mix needs the source's own users, not new ones. Use --dirichlet.")
        if "spltseed" in given and source.encoder.overlap and options.t == "sample":
            warn("--spltseed has no effect: running text is split in order, as in LEAF.")

    def _cleaned(self, shards: Iterable[Shard]) -> Iterator[Shard]:
        yield from (map(self._clean, shard) for shard in shards)
        if self._source.labels:
            with wrap_read_errors("The labels"):
                self._source.labels.finalize()

    def _clean(self, user: User) -> User:
        for _, y in (user.train, user.test):
            if len(y) and y.dtype.kind != "f":
                self.classes = max(self.classes, int(y.max()) + 1)
        if self._options.drop_duplicates:
            user = _without_duplicates(user, self._source)
        return User.unsplit(user.name, join(user[1:])) if self._options.resplit else user

    def _split_by_sample(self, users: Iterable[User]) -> Iterator[User]:
        options, left_out = self._options, 0
        rng, overlap = Random(options.spltseed), self._source.encoder.overlap
        for user in users:
            if halves := leaf_steps.split_by_sample(
                user, options.tf, overlap, rng, options.stratify
            ):
                yield halves
            else:
                left_out += 1
        if left_out:
            warn(
                f"{left_out} users are too small to split into train and test, and are left out, "
                "as in LEAF. -t user keeps them."
            )

    def _regroup(self, users: Iterable[User], holds_out: bool) -> Iterator[User]:
        """Partition the samples or hold out whole users, which needs all users at once.

        Only row numbers are moved, while the samples wait on disk.
        """
        buffers = DiskBuffer(self._scratch), DiskBuffer(self._scratch)
        names, sizes = [], []
        for name, *splits in users:
            names.append(name)
            sizes.append([len(rows) for rows in map(DiskBuffer.add, buffers, splits)])
        if not np.sum(sizes):
            return
        owners = [np.repeat(np.arange(len(names)), counts) for counts in np.transpose(sizes)]
        groups = [self._groups_in(buffer) for buffer in buffers]
        if self._partitions:
            # A group is assigned whole, by its first sample.
            found = (np.unique(each, return_index=True, return_inverse=True) for each in groups)
            _, firsts, inverses = zip(*found, strict=True)
            names, owners = self._partition(
                names,
                [ids[first] for ids, first in zip(owners, firsts, strict=True)],
                [buffer.labels[first] for buffer, first in zip(buffers, firsts, strict=True)],
            )
            owners = [ids[inverse] for ids, inverse in zip(owners, inverses, strict=True)]
        rows = (partition.rows_by_owner(split, len(names)) for split in owners)
        all_users = list(zip(names, *rows, strict=True))
        if self._assigns:
            min_size = max(1, self._options.k)
            all_users = [user for user in all_users if len(user[1]) + len(user[2]) >= min_size]
            if left_out := len(names) - len(all_users):
                warn(
                    f"{left_out} users got fewer than {min_size} samples, and are left out. Lower "
                    "--users or -k to avoid that."
                )
        trains = np.ones(len(all_users), bool)
        if holds_out:
            trains = self._training_users([groups[0][rows] for _, rows, _ in all_users])
        for (name, train_rows, test_rows), in_train in zip(all_users, trains, strict=True):
            train, test = buffers[0].read(train_rows), buffers[1].read(test_rows)
            yield User(name, train, test) if in_train else User(name, empty_like(train), train)

    def _groups_in(self, buffer: DiskBuffer) -> Array:
        rows = np.arange(len(buffer.labels))
        return self._groups[buffer.read(rows).x] if self._has_groups and len(rows) else rows

    def _training_users(self, groups: list[Array]) -> Array:
        """Return a mask of the users to train on, given the groups of each user's samples.

        Users who share a group stay in the same split.
        """
        sizes, units = list(map(len, groups)), np.arange(len(groups))
        if self._has_groups and groups:
            joined = connected(np.repeat(units, sizes), np.concatenate(groups))
            units = joined[np.cumsum(sizes) - 1]
            if len(units) > 1 and np.bincount(units).max() > max(2, self._options.tf * len(units)):
                raise InputError(
                    "-t user would score on what was trained on, as nearly all users share "
                    "subjects or copies of rows. -t sample keeps each of those on one side."
                )
        count, rng = units.max(initial=-1) + 1, Random(self._options.spltseed)
        return np.asarray(leaf_steps.random_mask(count, int(self._options.tf * count), rng)[units])

    def _partition(
        self, names: list[str], owners: list[Array], labels: list[Array]
    ) -> tuple[list[str], list[Array]]:
        """Partition train and test separately, so that every partition has the same test set."""
        options, rng = self._options, np.random.RandomState(self._seed)
        if options.mix is not None:
            return names, [partition.mix(split, options.mix, rng) for split in owners]
        total = sum(map(len, labels))
        default = min(DEFAULT_USERS, max(2, total // SAMPLES_PER_DEFAULT_USER))
        count = options.users or (len(names) if self._source.has_users else default)
        if not self._source.has_users and not options.users:
            note(
                f"The source names no users, so its samples are divided among {count}. --users "
                "sets how many."
            )
        if count > total:
            unit = "subjects or distinct samples" if self._has_groups else "samples"
            raise InputError(
                f"There are too few {unit} ({total}) for {count} users. Lower --users."
            )
        names = [str(index).zfill(len(str(count - 1))) for index in range(count)]
        return names, partition.assign(labels, count, options, rng)


def check_source_options(source: Source, options: PrepareOptions) -> None:
    """Refuse the given options that this source does not support."""
    supported = source.supported | source.encoder.supported
    if source.labels:
        supported |= {"task", "labels"}
    if options.task in ("regression", "multitask") or options.scale == "none":
        supported |= {"scale"}
    like, task = options.like_schema, options.stated_task
    needs_several = task in ("multilabel", "multitask", "segmentation") or (
        like and like.label_shape
    )
    if needs_several and options.labelled and not source.rows:
        raise InputError(
            f"This source ({source.format}) has one label for each sample, and this task ({task}) "
            "needs several. Give a table, arrays, or folders of images and masks."
        )
    for name in sorted(options.given & SOURCE_OPTIONS - supported):
        raise InputError(
            f"{flag(name)} does not apply to this source ({source.format}). Remove it."
        )


def _without_duplicates(user: User, source: Source) -> User:
    """Keep the first of a user's equal samples, preferring train to test."""
    seen, splits = set(), []
    for samples in (user.train, user.test):
        kept = []
        for row, label in enumerate(samples.y):
            x = samples.x[row : row + 1]
            if source.rows and source.rows.targets is not None:
                label = source.rows.targets[x].tobytes()
            sample = (source.encoder.load(source.rows.x[x] if source.rows else x).tobytes(), label)
            if sample not in seen:
                seen.add(sample)
                kept.append(row)
        splits.append(take(samples, np.array(kept, int)))
    return User(user.name, *splits)
