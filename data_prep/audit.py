"""Looking over the samples as they are written, for what would spoil a result unnoticed."""

from array import array
from collections import Counter

import numpy as np

from fedpace.common.console import note, warn
from fedpace.common.data.samples import Block, row_hashes
from fedpace.common.data.schema import Kind, Schema
from fedpace.data_prep.source import Array

# From this share on, a model that always guesses one class looks good.
LOPSIDED = 0.8
SHOWN = 8
# So that a sample and its label cannot stand in for one another.
_MIXER = 1_000_003


def count_among(hashes: Array, ordered: Array) -> int:
    """How many of the hashes are among the sorted ones."""
    if not len(ordered):
        return 0
    return int(np.sum(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes))


class Audit:
    """It keeps 8 bytes for each sample."""

    def __init__(self, kind: Kind, finds_twins: bool) -> None:
        """Only a source that streams can have copies on both sides."""
        self._kind, self._finds_twins = kind, finds_twins
        self._hashes = array("q"), array("q")
        self._trained = Counter[int]()
        self._tested = Counter[int]()
        self._blank = Counter[str]()

    def look_at(self, block: Block) -> Block:
        for split, (x, y) in enumerate(block.splits):
            if not len(y):
                continue
            if self._finds_twins:
                self._hashes[split].frombytes((row_hashes(x) + _MIXER * row_hashes(y)).tobytes())
            if self._kind == "image":
                rows = x.reshape(len(y), -1)
                owners = block.owners(split)[rows.min(axis=1) == rows.max(axis=1)]
                self._blank.update(block.users[owner] for owner in owners)
            if y.dtype.kind != "f":
                (self._trained, self._tested)[split].update(y.tolist())
        return block

    def report(self, schema: Schema) -> None:
        train, test = (np.frombuffer(hashes, np.int64) for hashes in self._hashes)
        train.sort()
        if twins := count_among(test, train):
            warn(
                f"{twins:,} of {len(test):,} test samples are also among the training samples, "
                "as LEAF's split leaves them. --drop-duplicates removes those within a user."
            )
        if self._blank:
            first = next(iter(self._blank))
            warn(f"{self._blank.total():,} images are blank. The first is of the user {first!r}.")
        if schema.task == "classification":
            self._report_classes(schema.labels)

    def _report_classes(self, names: tuple[str, ...]) -> None:
        if empty := [repr(name) for number, name in enumerate(names) if not self._trained[number]]:
            shown = ", ".join(empty[:SHOWN]) + ", ..." * (len(empty) > SHOWN)
            warn(f"{len(empty):,} of {len(names):,} classes have no training sample: {shown}.")
        if self._tested and self._tested.keys().isdisjoint(self._trained):
            warn("No test sample is of a class that is trained on. Spell the labels alike in both.")
        ((number, count),) = self._trained.most_common(1)
        if (share := count / self._trained.total()) >= LOPSIDED:
            note(
                f"{share:.0%} of the training samples are {names[number]!r}, so accuracy will "
                "reward always guessing that. Train with eval.metric=auc or balanced_accuracy."
            )
