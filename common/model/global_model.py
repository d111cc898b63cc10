"""All that the server needs of a model. It never runs one on samples."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from common.config import Config
from common.data.schema import Schema
from common.model.frozen import Frozen
from common.model.sharing import Layer
from common.model.weights import Trainable, Vector, Weights
from common.objective import Objective
from common.protocol.models import EngineId
from common.tasks.metrics import CompiledMetric


class ModelOptimizer(NamedTuple):
    """The optimiser that a model was compiled with."""

    name: str
    lr: float | None
    sgd_momentum: float | None
    """Only if it is SGD with nothing but a rate and a momentum."""
    obstacles: list[str]
    """What it has that a user's short training cannot follow."""


class GlobalModel(Protocol):
    """Its weights go in and out without the frozen ones."""

    trainable: Trainable
    frozen: Frozen
    outputs: str
    has_own_loss: bool
    metrics: list[CompiledMetric]
    warnings: list[str]
    file_name: str
    objective: Objective | None
    optimizer: ModelOptimizer | None
    needs_large_batches: bool
    """Whether BatchNorm takes its statistics over nothing but the batch."""

    @property
    def layers(self) -> list[Layer]:
        """Those that have such weights, in the order in which they are called."""

    def initial_weights(self) -> Weights: ...

    def metric_values(self, counters: Vector) -> dict[str, float]:
        """From the compiled metrics' counters, summed over any samples."""

    def save(self, weights: Weights, path: Path) -> None: ...


@dataclass(frozen=True)
class Blueprint:
    """All that decides the model with which a run starts."""

    name: str
    schema: Schema
    config: Config
    engine: EngineId


ModelMaker = Callable[[Blueprint], GlobalModel]
