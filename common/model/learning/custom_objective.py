"""A user's `Objective`, as the local step calls it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from keras import ops

from fedpace.common.data.samples import Samples
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.learning.layer_outputs import LayerOutputs
from fedpace.common.model.weights import Vector
from fedpace.common.objective import CUSTOM_OBJECTIVE, Batch, Objective, ObjectiveFile
from fedpace.common.plugins import wrap_user_errors


class CustomObjective:
    """A loaded `Objective`, with checks on what it returns."""

    def __init__(self, file: ObjectiveFile, classes: int, layers: LayerOutputs) -> None:
        self.layers = layers
        self._name, self._subject = file.name, f"The objective {file.name}"
        self.instance = CUSTOM_OBJECTIVE.load(file.name)
        if type(self.instance).loss is Objective.loss:
            problem = f"{self._subject} defines no `loss`. Add a method `loss(self, batch)`."
            hints = CUSTOM_OBJECTIVE.uncalled(self.instance, file.name)
            raise InputError(" ".join([problem, *hints]))
        with wrap_user_errors(f"{self._subject} cannot be given its attributes", file.name):
            self.instance.options = MappingProxyType(dict(file.options))
            self.instance.classes = classes
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._is_per_sample = False

    def prepare(self, samples: Samples) -> dict[str, Vector]:
        """Call the objective's `prepare` on a user's samples, and return its values as float32."""
        with wrap_user_errors(f"{self._subject} fails in `prepare`", self._name, RunError):
            # Copies, since it may change them.
            result = self.instance.prepare(samples.x.copy(), samples.y.copy())
            if not isinstance(result, Mapping):
                raise TypeError(f"it must return a dictionary, not {type(result).__name__}")
            prepared = {str(key): np.array(value, np.float32) for key, value in result.items()}
        shapes = {name: value.shape for name, value in prepared.items()}
        if self._shapes is not None and shapes != self._shapes:
            raise RunError(
                f"{self._subject}: `prepare` must return the same shapes for any data, and "
                f"returned {self._shapes} and then {shapes}."
            )
        self._shapes = shapes
        return prepared

    def loss(self, batch: Batch) -> Any:
        """Return the objective's loss as a scalar, applying sample weights to a per-sample loss."""
        if batch.sample_weight is None or not self._is_per_sample:
            return ops.mean(ops.cast(self.instance.loss(batch), "float32"))
        # The usual loss is weighted already, so undo that before weighting each sample's loss.
        usual = ops.divide_no_nan(batch.usual_loss, ops.mean(batch.sample_weight))
        losses = ops.cast(self.instance.loss(replace(batch, usual_loss=usual)), "float32")
        return ops.mean(losses * batch.sample_weight)

    def validate(
        self, samples: Samples, batches: Callable[[dict[str, Vector]], list[Batch]]
    ) -> None:
        """Run the objective eagerly, where an error still names its line, and find out whether its
        loss is per sample. `batches` turns the prepared values into two batches of these samples,
        under different weights."""
        attributes = repr(vars(self.instance))
        try:
            self.prepare(Samples(samples.x[:1], samples.y[:1]))
            prepared = self.prepare(samples)
        except RunError as error:
            raise InputError(str(error)) from error
        if repr(vars(self.instance)) != attributes:
            raise InputError(
                f"{self._subject} changes `self` in `prepare`, but all users share one compiled "
                "step. Return the values instead, and read them from batch.prepared."
            )
        with wrap_user_errors(f"{self._subject} fails", self._name):
            first, second = map(self.instance.loss, batches(prepared))
        if not ops.is_tensor(first) or tuple(first.shape) not in ((), (len(samples.y),)):
            raise InputError(
                f"{self._subject} must return a tensor with one number, or one for each sample, "
                f"and gave {type(first).__name__} of shape {getattr(first, 'shape', None)} "
                f"for {len(samples.y)} samples."
            )
        self._is_per_sample = len(first.shape) == 1
        if np.array_equal(ops.convert_to_numpy(first), ops.convert_to_numpy(second)):
            raise InputError(
                f"{self._subject} is the same for any weights, so the model cannot learn. Compute "
                "it from batch.logits, batch.usual_loss or batch.weights."
            )

    def warnings(self, has_custom_loss: bool) -> Iterator[str]:
        """Yield a warning if the objective ignores the model's custom loss."""
        if has_custom_loss and "usual_loss" not in CUSTOM_OBJECTIVE.names_in(self.instance):
            yield (
                "The model's custom loss is used only for evaluation, since train.objective does "
                "not use batch.usual_loss. Add that term to train on it too."
            )
