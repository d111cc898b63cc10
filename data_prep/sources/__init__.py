"""Telling what a source is, and opening it."""

from pathlib import Path

from data_prep.files import entries
from data_prep.options import PrepareOptions
from data_prep.source import Source


def open_source(name: str | Path, options: PrepareOptions, scratch: Path) -> Source:
    from data_prep.sources.leaf_json import open_leaf

    path = Path(name)
    if (path / "train").is_dir():
        return open_leaf(entries(path / "train"), entries(path / "test"), options, scratch)
    path = path / "all_data" if (path / "all_data").is_dir() else path
    return open_leaf(entries(path) if path.is_dir() else [path], [], options, scratch)
