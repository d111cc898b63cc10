"""The public interface for a custom local loss."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from fedpace.common.plugins import PluginType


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
    _global_logits: Callable[[], Any] = field(repr=False)

    @cached_property
    def global_logits(self) -> Any:
        """The logits of the global model that the user received. They cost a forward pass only if
        they are used."""
        return self._global_logits()


class Objective:
    """A custom local loss. Override `loss`, and `prepare` if it needs a user's statistics."""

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
