"""Making a node from what its operator said."""

from functools import cache
from pathlib import Path

from client.node import Node
from common.dataset import Dataset
from data_prep.builtin import builtin_dataset


@cache
def open_dataset(path: str | None) -> Dataset:
    return Dataset.open(Path(path)) if path else builtin_dataset()


def make_node(
    name: str,
    data: str | None,
    model: str | None,
    *,
    step_rate: float | None = None,
    workers: int = 1,
    is_device: bool = False,
) -> Node:
    return Node(name, open_dataset(data), not data, model, step_rate, workers, is_device)
