"""The server's interface to a model, and the files in which a run saves one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from fedpace.common.config import Config
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.partition import Frozen, Layer
from fedpace.common.model.submodel import Structure
from fedpace.common.model.weights import Trainable, Vector, Weights
from fedpace.common.objective import Objective
from fedpace.common.protocol.messages import EngineId
from fedpace.common.tasks.metrics import CompiledMetric


class ModelOptimizer(NamedTuple):
    """A summary of the optimiser that a model was compiled with."""

    name: str
    lr: float | None
    sgd_momentum: float | None
    """The momentum, if the optimiser is SGD with no other option."""
    unsupported: list[str]
    """Its features that local training cannot support."""


class GlobalModel(Protocol):
    """What the server needs of a model, which it never runs on samples. Weights are passed without
    the frozen ones."""

    trainable: Trainable
    frozen: Frozen
    outputs: str
    has_custom_loss: bool
    metrics: list[CompiledMetric]
    warnings: list[str]
    file_name: str
    objective: Objective | None
    optimizer: ModelOptimizer | None
    has_convolutions_or_attention: bool
    needs_large_batches: bool
    """Whether BatchNorm takes its statistics over the batch axis alone."""

    @property
    def layers(self) -> list[Layer]:
        """The layers that have non-frozen weights, in the order in which they are called."""

    @property
    def structure(self) -> Structure:
        """How the model is cut into sub-models. Raises InputError if it cannot be."""

    def check_width(self, width: float) -> None:
        """Raise InputError unless the sub-model of that width can be built."""

    def initial_weights(self) -> Weights:
        """Return the weights with which the run starts."""

    def metric_values(self, counters: Vector) -> dict[str, float]:
        """Compute the compiled metrics from their counters, summed over any samples."""

    def save(self, weights: Weights, path: Path, width: float = 1) -> None:
        """Save the model, or the sub-model of that width, with these weights and its frozen
        ones."""


@dataclass(frozen=True)
class BuildOptions:
    """Everything that determines the model with which a run starts."""

    name: str
    schema: Schema
    config: Config
    engine: EngineId
    has_trained: bool = False
    """Whether a run has already trained it. What would refuse a new run is then a warning."""


ModelMaker = Callable[[BuildOptions], GlobalModel]


MODEL_FILE = "model.keras"
# For a model that Keras cannot serialise, such as a subclass without get_config.
WEIGHTS_FILE = "model.weights.h5"
# The folder with a file for each width, such as 0.25.keras.
WIDTHS_FOLDER = "widths"


def saved_model(run: Path) -> Path:
    """Return the path of a run's saved model, which may not exist yet."""
    return run / (WEIGHTS_FILE if (run / WEIGHTS_FILE).exists() else MODEL_FILE)


def weights_file(source: str) -> Path:
    """Resolve the value of model.weights, a file or a run folder, to a file."""
    path = Path(source)
    if path.is_dir():
        if not saved_model(path).exists():
            raise InputError(
                f"model.weights: {path} is not the folder of a finished run, since it has no "
                f"{MODEL_FILE}. Finish the run with `fedpace resume`, or give a model file."
            )
        return saved_model(path)
    if not path.exists():
        raise InputError(f"model.weights: there is no {path}. Check the path.")
    if not path.name.endswith((".keras", ".weights.h5")):
        raise InputError(
            f"model.weights takes a .keras file, a .weights.h5 file or a run folder, not {path}. "
            "Load any other kind of file in the function that builds the model."
        )
    return path
