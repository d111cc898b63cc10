"""All that the server needs of a model. It never runs one on samples."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from fedpace.common.config import Config
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.partition import Frozen, Layer
from fedpace.common.model.weights import Trainable, Vector, Weights
from fedpace.common.objective import Objective
from fedpace.common.protocol.messages import EngineId
from fedpace.common.tasks.metrics import CompiledMetric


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
    has_custom_loss: bool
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
class BuildOptions:
    """All that decides the model with which a run starts."""

    name: str
    schema: Schema
    config: Config
    engine: EngineId


ModelMaker = Callable[[BuildOptions], GlobalModel]


MODEL_FILE = "model.keras"
# For a model that Keras cannot describe, such as a subclass without get_config.
WEIGHTS_FILE = "model.weights.h5"


def saved_model(run: Path) -> Path:
    return run / (WEIGHTS_FILE if (run / WEIGHTS_FILE).exists() else MODEL_FILE)


def weights_file(given: str) -> Path:
    """The file that model.weights stands for."""
    path = Path(given)
    if path.is_dir():
        if not saved_model(path).exists():
            raise InputError(f"model.weights: {path} is not the folder of a finished run.")
        return saved_model(path)
    if not path.exists():
        raise InputError(f"model.weights: there is no {path}.")
    if not path.name.endswith((".keras", ".weights.h5")):
        raise InputError(
            f"model.weights takes a .keras file, a .weights.h5 file or a run folder, not {path}. "
            "Load any other kind of file in the function that builds the model."
        )
    return path
