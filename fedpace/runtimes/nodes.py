"""Making a node from what its operator said."""

import atexit
from functools import cache
from pathlib import Path

from fedpace.client.engines.registry import keras_engine
from fedpace.client.node import Node
from fedpace.common.data.dataset import Dataset
from fedpace.data_prep.builtin import builtin_dataset


@cache
def open_dataset(path: str | None) -> Dataset:
    dataset = Dataset.open(Path(path)) if path else builtin_dataset()
    # Left open, a dataset in memory is closed by HDF5 after Python has gone, which crashes.
    atexit.register(dataset.close)
    return dataset


def make_node(
    name: str,
    data: str | None,
    model: str | None,
    objective: str | None = None,
    *,
    step_rate: float | None = None,
    workers: int = 1,
    is_device: bool = False,
) -> Node:
    dataset = open_dataset(data)
    return Node(
        name, dataset, keras_engine, not data, model, step_rate, workers, is_device, objective
    )
