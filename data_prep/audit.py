"""Checking samples as they are written, for problems that would silently spoil a result."""

from array import array
from collections import Counter

import numpy as np

from fedpace.common.console import note, warn
from fedpace.common.data.samples import Block, row_hashes
from fedpace.common.data.schema import Kind, Schema
from fedpace.common.errors import quoted_list
from fedpace.data_prep.source import Array

# From this share on, a model that always predicts one class looks good.
DOMINANT_SHARE = 0.8
# Keeps the hashes of a sample and of its label from being interchangeable.
_LABEL_FACTOR = 1_000_003


def count_among(hashes: Array, ordered: Array) -> int:
    """Return how many of the hashes occur in the sorted array `ordered`."""
    if not len(ordered):
        return 0
    return int(np.sum(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes))


class Audit:
    """A check for leaked test samples, blank images, and empty or dominant classes.

    It keeps 8 bytes for each sample.
    """

    def __init__(self, kind: Kind, finds_duplicates: bool) -> None:
        """`finds_duplicates` is for streamed sources, whose splits can share samples."""
        self._kind, self._finds_duplicates = kind, finds_duplicates
        self._hashes = array("q"), array("q")
        self._train_counts = Counter[int]()
        self._test_counts = Counter[int]()
        self._blank = Counter[str]()

    def observe(self, block: Block) -> Block:
        """Record a block's samples, and return the block unchanged."""
        for split, (x, y) in enumerate(block.splits):
            if not len(y):
                continue
            if self._finds_duplicates:
                self._hashes[split].frombytes(
                    (row_hashes(x) + _LABEL_FACTOR * row_hashes(y)).tobytes()
                )
            if self._kind == "image":
                rows = x.reshape(len(y), -1)
                owners = block.owners(split)[rows.min(axis=1) == rows.max(axis=1)]
                self._blank.update(block.users[owner] for owner in owners)
            if y.dtype.kind != "f" and y.ndim == 1:
                (self._train_counts, self._test_counts)[split].update(y.tolist())
        return block

    def report(self, schema: Schema) -> None:
        """Warn of the problems in the blocks that were observed."""
        train, test = (np.frombuffer(hashes, np.int64) for hashes in self._hashes)
        train.sort()
        if duplicates := count_among(test, train):
            warn(
                f"{duplicates:,} of {len(test):,} test samples are also among the training "
                "samples, as LEAF's split leaves them. --drop-duplicates removes those within a "
                "user."
            )
        if self._blank:
            first = next(iter(self._blank))
            warn(
                f"{self._blank.total():,} images are blank. Check the source, starting with the "
                f"user {first!r}."
            )
        if schema.task == "classification":
            self._report_classes(schema.labels)

    def _report_classes(self, names: tuple[str, ...]) -> None:
        if empty := [name for label, name in enumerate(names) if not self._train_counts[label]]:
            warn(
                f"{len(empty):,} of {len(names):,} classes have no training sample: "
                f"{quoted_list(empty)}."
            )
        if self._test_counts and self._test_counts.keys().isdisjoint(self._train_counts):
            warn("No test sample is of a class that is trained on. Spell the labels alike in both.")
        ((label, count),) = self._train_counts.most_common(1)
        if (share := count / self._train_counts.total()) >= DOMINANT_SHARE:
            note(
                f"{share:.0%} of the training samples are {names[label]!r}, so accuracy will "
                "reward always predicting that. Train with eval.metric=auc or balanced_accuracy."
            )
