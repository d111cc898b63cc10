"""Finding out how Keras's `fit` would train a model: its loss, its labels and what is frozen."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.learning.heads import Head, detect_head
from fedpace.common.model.learning.normalization import vector_batchnorms
from fedpace.common.model.learning.probing import probe_scope, synthetic_samples

LabelForm = Literal["numbers", "column", "one-hot"]


@dataclass(frozen=True)
class ModelProperties:
    """The facts about a model that decide how it trains. The defaults are a built-in model's."""

    head: Head
    loss: Literal["default", "compiled", "compute_loss"] = "default"
    labels: LabelForm = "numbers"
    """The form in which the model's custom loss and metrics take labels."""
    frozen: tuple[int, ...] = ()
    """The positions of the frozen weights in `model.weights`."""
    scales_loss: bool = False
    """Whether the model computes in float16, and so needs loss scaling."""
    needs_large_batches: bool = False
    """Whether a BatchNorm layer takes its statistics over the batch axis alone."""

    def targets(self, y: Any, classes: int) -> Any:
        """Convert labels to the form that the model's custom loss and metrics take."""
        if self.labels == "one-hot":
            return ops.one_hot(y, classes)
        y = ops.cast(y, "float32") if self.head.is_one_unit else y
        return y[:, None] if self.labels == "column" else y

    def custom_loss(
        self, model: Any, x: Any, targets: Any, outputs: Any, training: bool, weights: Any = None
    ) -> Any:
        """Call the model's compiled loss, or its `compute_loss`, which includes the penalties."""
        if self.loss == "compiled":
            return model._compile_loss(targets, outputs, weights)
        # This wrapper knows whether `compute_loss` takes `training`.
        return model._compute_loss(x, targets, outputs, weights, training)


def inspect_model(name: str, model: Any, schema: Schema) -> ModelProperties:
    """Find a custom model's properties by calling it on synthetic samples."""
    properties = ModelProperties(
        detect_head(name, model, schema),
        scales_loss=model.dtype_policy.name == "mixed_float16",
        needs_large_batches=bool(vector_batchnorms(model)),
    )
    if not model.trainable_weights:
        raise InputError(f"The model {name} has no trainable weights. Unfreeze at least one layer.")
    if overrides(model, "compute_loss"):
        if model._compile_loss is None:
            # For a method that adds to what `super()` returns.
            model._compile_loss = _default_loss(properties.head)
        properties = replace(properties, loss="compute_loss")
    elif model._compile_loss is not None:
        properties = replace(properties, loss="compiled")
    if properties.loss != "default":
        properties = _with_label_form(model, schema, properties)
    return replace(properties, frozen=_frozen_positions(model, schema, properties))


def overrides(model: Any, method: str) -> bool:
    """Return whether the model replaces a method of `keras.Model`."""
    bound = getattr(model, method)
    return getattr(bound, "__func__", bound) is not getattr(keras.Model, method)


def _frozen_positions(model: Any, schema: Schema, properties: ModelProperties) -> tuple[int, ...]:
    """Find the weights that are not trainable and that a training step does not assign to."""
    trainable = {id(variable) for variable in model.trainable_variables}
    x, y = synthetic_samples(model, schema)
    with probe_scope(model) as scope:
        outputs = model(x, training=True)
        if properties.loss == "compute_loss":
            properties.custom_loss(model, x, properties.targets(y, schema.classes), outputs, True)
    return tuple(
        position
        for position, variable in enumerate(model.weights)
        if id(variable) not in trainable and scope.get_current_value(variable) is None
    )


def _default_loss(head: Head) -> Any:
    def default_loss(y: Any, outputs: Any) -> Any:
        labels = ops.reshape(y, (-1,)) if head.is_one_unit or len(y.shape) == 1 else y
        labels = ops.argmax(labels, axis=1) if len(labels.shape) == 2 else labels
        return head.losses(labels, outputs)

    empty = keras.Model()
    empty.compile(optimizer=None, loss=default_loss)
    return empty._compile_loss


def _with_label_form(model: Any, schema: Schema, properties: ModelProperties) -> ModelProperties:
    """Choose the first label form that the loss accepts. A form for which a batch's loss is the
    mean of its samples' losses is preferred, since the other may fit only by broadcasting."""
    x, y = synthetic_samples(model, schema)

    def loss(candidate: ModelProperties, rows: slice) -> float:
        with probe_scope(model):
            targets = candidate.targets(y[rows], schema.classes)
            value = candidate.custom_loss(model, x[rows], targets, model(x[rows]), False)
        return float(ops.mean(value))

    forms: list[LabelForm] = ["numbers", "column" if properties.head.is_one_unit else "one-hot"]
    accepted, errors = [], []
    for candidate in (replace(properties, labels=form) for form in forms):
        try:
            batch_loss = loss(candidate, slice(None))
            accepted.append(candidate)
            sample_losses = [loss(candidate, slice(row, row + 1)) for row in range(len(x))]
        except Exception as error:
            errors.append(error)
            continue
        if np.isclose(batch_loss, np.mean(sample_losses), rtol=1e-3):
            return candidate
    if not accepted:
        raise errors[0]
    return accepted[0]
