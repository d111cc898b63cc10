"""Preparing and inspecting a dataset from Python."""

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
    """A prepared dataset. Use it wherever its path would go, as in `{"data.path": data}`."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).resolve()
        """The dataset's folder."""
        with closing(Dataset.open(self.path)) as dataset:
            self._summary, self._users = Summary(dataset), list(dataset.users)
            self._text = self._summary.text()
            self.facts: dict[str, Any] = self._summary.facts()
            """The statistics that `fedpace inspect --json` prints."""

    @cached_property
    def users(self) -> Table:
        """A table of each user's numbers of training and test samples."""
        sizes = zip(self._users, self._summary.sizes.tolist(), strict=True)
        return Table({"user": u, "train_samples": n, "test_samples": m} for u, (n, m) in sizes)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return self._text

    def plot(self) -> "Picture":
        """Draw the users' sizes, their label distributions and some samples, as a PNG image."""
        with tempfile.TemporaryDirectory() as scratch, closing(Dataset.open(self.path)) as dataset:
            picture.draw(dataset, self._summary, target := Path(scratch, "data.png"))
            return Picture(target.read_bytes())


class Picture(bytes):
    """The bytes of a PNG image, which a notebook displays."""

    def _repr_png_(self) -> bytes:
        return bytes(self)

    def __repr__(self) -> str:
        return f"<PNG of {len(self):,} bytes>"


def prepare(source: Any, out: str | PathLike[str], **options: Any) -> Data:
    """Convert a source to a dataset in the folder `out`, as `fedpace prepare` does.

    The options are that command's flags, such as `s="niid"` or `power_law=1`. Besides a path or a
    dataset's name, `source` may be a data frame, `(x, y)`, `(x, y, user)`, or a dictionary of such
    arrays.
    """
    convert(source, Path(out), prepare_options(options))
    return Data(out)


def prepare_options(keywords: dict[str, Any]) -> PrepareOptions:
    """Validate keyword arguments as flags of `fedpace prepare`."""
    flags = {k: os.fspath(v) if isinstance(v, PathLike) else v for k, v in keywords.items()}
    return PrepareOptions.model_validate(flags)
