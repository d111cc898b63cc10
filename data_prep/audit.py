"""Looking over the samples as they are written, for what would spoil a result unnoticed."""

from array import array
from collections import Counter

import numpy as np

from common.console import warn
from common.data.schema import Kind, Schema
from data_prep.source import User

# From this share on, a model that always guesses one class looks good.
LOPSIDED = 0.8
SHOWN = 8


class Audit:
    """It keeps 8 bytes for each sample."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._hashes = array("q"), array("q")
        self._trained = Counter[int]()
        self._tested = Counter[int]()
        self._blank = Counter[str]()

    def look_at(self, user: User) -> User:
        for hashes, (x, y) in zip(self._hashes, (user.train, user.test), strict=True):
            if not len(y):
                continue
            rows = np.ascontiguousarray(x).reshape(len(y), -1)
            whole = rows.view(np.dtype((np.void, rows[0].nbytes)))[:, 0].tolist()
            hashes.extend(map(hash, zip(whole, y.tolist(), strict=True)))
            if self._kind == "image" and (blank := np.sum(rows.min(axis=1) == rows.max(axis=1))):
                self._blank[user.name] += int(blank)
        if user.train.y.dtype.kind != "f":
            self._trained.update(user.train.y.tolist())
            self._tested.update(user.test.y.tolist())
        return user

    def report(self, schema: Schema) -> None:
        train, test = (np.frombuffer(hashes, np.int64) for hashes in self._hashes)
        train.sort()
        if twins := np.sum(train.take(np.searchsorted(train, test), mode="clip") == test):
            warn(
                f"{twins:,} of {len(test):,} test samples are also among the training samples, "
                "which flatters a score. --drop-duplicates removes those within a user."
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
            warn(
                f"{share:.0%} of the training samples are {names[number]!r}, so accuracy will "
                "reward always guessing that. Train with eval.metric=auc or balanced_accuracy."
            )
