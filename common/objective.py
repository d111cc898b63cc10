"""A local loss of one's own: what it may do, and what it is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import ArrayLike, NDArray

from fedpace.common.plugins import PluginType


@dataclass
class Batch:
    """Tensors, for `keras.ops`."""

    x: Any
    """The samples, as the model takes them."""
    y: Any
    """Class numbers, or in regression one column of targets, as the model learns them."""
    logits: Any
    """A row for each sample: a logit for each class, or in regression its one value."""
    usual_loss: Any
    """The one number that the step would descend without an objective."""
    weights: list[Any]
    """The trainable ones."""
    global_weights: list[Any]
    """The same, as the user was given them."""
    prepared: dict[str, Any]
    """What `prepare` gave for this user, as float32."""
    sample_weight: Any
    """Each sample's weight, or None where there are no sample or class weights. They count
    once in `usual_loss`, and multiply the rest of `loss` if that is a number for each sample."""
    _global_logits: Callable[[], Any] = field(repr=False)

    @cached_property
    def global_logits(self) -> Any:
        """Of the model that the user was given. They cost a pass only if they are used."""
        return self._global_logits()


class Objective:
    """Override `loss`, and `prepare` if it needs facts about the user's data."""

    options: Mapping[str, Any]
    """Those under train.options: numbers and texts."""
    classes: int
    """Their number, which is 1 in regression."""

    def prepare(self, x: NDArray[Any], y: NDArray[Any]) -> Mapping[str, ArrayLike]:
        """In NumPy, from all of a user's training samples, before its first step. Each value must
        have the same shape for every user."""
        return {}

    def loss(self, batch: Batch) -> Any:
        """A number, or one for each sample. It is compiled into the step."""
        raise NotImplementedError


class ObjectiveFile(NamedTuple):
    """As the operator of this machine named it."""

    name: str
    options: Mapping[str, Any]


CUSTOM_OBJECTIVE = PluginType("objective", Objective, ("loss", "prepare"), "train.options")
