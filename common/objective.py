"""The public interface for a custom local loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from fedpace.common.plugins import PluginType

# The name of a user's previous model in its client state.
PREVIOUS_MODEL = "previous"


@dataclass
class Batch:
    """The tensors that `Objective.loss` receives, for use with `keras.ops`."""

    x: Any
    """The inputs, as the model takes them."""
    y: Any
    """The class indices, or in regression one column of targets, scaled as for training."""
    logits: Any
    """The outputs, a row for each sample: a logit for each class, or in regression one value."""
    usual_loss: Any
    """The scalar loss that the step would minimise without an objective."""
    weights: list[Any]
    """The model's current trainable weights."""
    global_weights: list[Any]
    """The trainable weights of the global model that the user received."""
    prepared: dict[str, Any]
    """The values that `prepare` returned for this user, as float32."""
    sample_weight: Any
    """Each sample's weight, or None where there are no sample or class weights. They apply
    once in `usual_loss`, and multiply the rest of `loss` if that is per sample."""
    previous_weights: list[Any] | None
    """The trainable weights with which the user's last accepted trip ended, or on its first trip
    `global_weights`. It is None unless the objective `wants_previous`."""
    _features: Callable[[str | float, str], Any] = field(repr=False)
    _global_logits: Callable[[], Any] = field(repr=False)

    def features(self, layer: str | float, model: str = "local") -> Any:
        """Return a layer's outputs for this batch, at the cost of a forward pass.

        `layer` is a name, or an index from the end among the layers that have weights, where -1 is
        the last. `model` is "local" for the one in training, "global" or "previous".
        """
        return self._features(layer, model)

    @cached_property
    def global_logits(self) -> Any:
        """The logits of the global model that the user received. They cost a forward pass only if
        they are used."""
        return self._global_logits()


class Objective:
    """A custom local loss. Override `loss`, and `prepare` if it needs a user's statistics."""

    wants_previous = False
    """Whether each user keeps the model of its last accepted trip, for the next one's batches."""

    options: Mapping[str, Any]
    """The values under train.options, which are numbers or strings."""
    classes: int
    """The number of classes, which is 1 in regression."""

    def prepare(self, x: NDArray[Any], y: NDArray[Any]) -> Mapping[str, ArrayLike]:
        """Compute values for `batch.prepared` in NumPy from all of a user's training samples,
        before its first step. Each value must have the same shape for every user."""
        return {}

    def loss(self, batch: Batch) -> Any:
        """Return a scalar loss, or one for each sample. It is compiled into the step."""
        raise NotImplementedError


class ObjectiveFile(NamedTuple):
    """An objective's file.py:Class on this machine, and its options."""

    name: str
    options: Mapping[str, Any]


CUSTOM_OBJECTIVE = PluginType("objective", Objective, ("loss", "prepare"), "train.options")
