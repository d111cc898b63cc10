"""All that the server needs of a model. It never computes with one."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from common.data.schema import Schema
from common.model.weights import Trainable, Weights


class GlobalModel(Protocol):
    trainable: Trainable

    def initial_weights(self) -> Weights: ...

    def save(self, weights: Weights, path: Path) -> None: ...


ModelMaker = Callable[[str, Schema, int], GlobalModel]
"""Takes a model's name, the data's schema and the run's seed."""
