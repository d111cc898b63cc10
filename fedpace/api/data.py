"""Preparing a dataset, and looking at it."""

import os
import tempfile
from contextlib import closing
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from fedpace.common.data.dataset import Dataset
from fedpace.data_prep import picture
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.prepare import prepare as convert
from fedpace.data_prep.summary import Summary
from fedpace.report.table import Table


class Data:
    """A prepared dataset. It stands in for its path, as in `{"data.path": data}`."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).resolve()
        """Its folder."""
        with closing(Dataset.open(self.path)) as dataset:
            self._summary, self._users = Summary(dataset), list(dataset.users)
            self._text = self._summary.text()
            facts = self._summary.facts()
        self.facts: dict[str, Any] = facts
        """What `fedpace inspect --json` prints."""

    @cached_property
    def users(self) -> Table:
        """Each user's numbers of training and test samples."""
        sizes = zip(self._users, self._summary.sizes.tolist(), strict=True)
        return Table({"user": u, "train_samples": n, "test_samples": m} for u, (n, m) in sizes)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return self._text

    def plot(self) -> "Picture":
        """Users' sizes, their label mixes and some samples."""
        with tempfile.TemporaryDirectory() as scratch, closing(Dataset.open(self.path)) as dataset:
            picture.draw(dataset, self._summary, target := Path(scratch, "data.png"))
            return Picture(target.read_bytes())


class Picture(bytes):
    """A PNG file's bytes, which a notebook shows."""

    def _repr_png_(self) -> bytes:
        return bytes(self)

    def __repr__(self) -> str:
        return f"<PNG of {len(self):,} bytes>"


def prepare(source: Any, out: str | PathLike[str], **options: Any) -> Data:
    """As `fedpace prepare`. The options are its flags, such as `s="niid"` or `power_law=1`.

    `source` may also be a data frame, `(x, y)`, `(x, y, user)`, or a dictionary of such arrays.
    """
    given = {k: os.fspath(v) if isinstance(v, PathLike) else v for k, v in options.items()}
    convert(source, Path(out), PrepareOptions.model_validate(given))
    return Data(out)
