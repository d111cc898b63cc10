"""Making a node from what its operator said."""

import atexit
from functools import cache
from pathlib import Path

from fedpace.client.engines.cache import PROCESS_CACHE, EngineCache
from fedpace.client.engines.registry import keras_engine
from fedpace.client.node import Node
from fedpace.client.policy import SitePolicy
from fedpace.client.results import ResultFolder
from fedpace.client.rules import Rules
from fedpace.client.site import Site
from fedpace.common.data.dataset import Dataset
from fedpace.common.model.keras_model import KerasModel


def open_dataset(path: str | None) -> Dataset:
    """Return the dataset at that path, or the built-in one. Each is opened once in a process."""
    return _opened(path, Path(path).absolute() if path else None)


@cache
def _opened(path: str | None, absolute: Path | None) -> Dataset:
    """A relative path names another dataset once the working folder has changed."""
    if path:
        dataset = Dataset.open(Path(path))
    else:
        # It loads the libraries of every source.
        from fedpace.data_prep.builtin import builtin_dataset

        dataset = builtin_dataset()
    # Left open, a dataset in memory is closed by HDF5 after Python has gone, which crashes.
    atexit.register(dataset.close)
    return dataset


def make_node(
    name: str,
    data: str | None,
    model: str | None,
    objective: str | None = None,
    part: str | None = None,
    *,
    step_rate: float | None = None,
    workers: int = 1,
    site: Site | None = None,
    width: float | None = None,
    policy: Path | None = None,
    results: Path | None = None,
) -> Node:
    """Return a node on Keras, which may load the named model, objective and client part. With a
    `site` it is a real node, and otherwise a simulated one. A real one may have a policy file,
    and a folder for results."""
    allowed = SitePolicy(model, objective, part, Rules.read(policy) if policy else None)
    return Node(
        name,
        open_dataset(data),
        keras_engine,
        not data,
        allowed,
        step_rate,
        workers,
        bool(site),
        site,
        width,
        engines=EngineCache(keeps_one_model=True) if site else PROCESS_CACHE,
        results=ResultFolder(results, KerasModel) if results else None,
    )
