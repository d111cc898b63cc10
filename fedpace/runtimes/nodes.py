"""Making a node from what its operator said."""

import atexit
from functools import cache
from pathlib import Path

from fedpace.client.engines.registry import keras_engine
from fedpace.client.node import Node
from fedpace.client.policy import SitePolicy
from fedpace.client.site import Site
from fedpace.common.data.dataset import Dataset
from fedpace.data_prep.builtin import builtin_dataset


@cache
def open_dataset(path: str | None) -> Dataset:
    """Return the dataset at that path, or the built-in one. Each is opened once in a process."""
    dataset = Dataset.open(Path(path)) if path else builtin_dataset()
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
) -> Node:
    """Return a node on Keras, which may load the named model, objective and client part. With a
    `site` it is a real node, and otherwise a simulated one."""
    policy = SitePolicy(model, objective, part)
    return Node(
        name,
        open_dataset(data),
        keras_engine,
        not data,
        policy,
        step_rate,
        workers,
        bool(site),
        site,
        width,
    )
