"""What Keras's `fit` would make of a model, found by trying it on a few random samples."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal
from unittest.mock import patch

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.learning.heads import Head, head_of
from fedpace.common.model.learning.trial_inputs import trial_inputs
from fedpace.common.seeding import stream

Labels = Literal["numbers", "column", "one-hot"]


@dataclass(frozen=True)
class ModelProperties:
    """The defaults are a built-in model's, and what the first arithmetic took any model for."""

    head: Head
    loss: Literal["default", "compiled", "compute_loss"] = "default"
    labels: Labels = "numbers"
    """The form in which its own loss and metrics take them."""
    frozen: tuple[int, ...] = ()
    """Positions in `model.weights`."""
    constraints: bool = False
    scales_loss: bool = False
    needs_large_batches: bool = False
    """Whether a BatchNorm layer takes its statistics over nothing but the batch."""

    def targets(self, y: Any, classes: int) -> Any:
        if self.labels == "one-hot":
            return ops.one_hot(y, classes)
        y = ops.cast(y, "float32") if self.head.is_one_unit else y
        return y[:, None] if self.labels == "column" else y

    def own_loss(
        self, model: Any, x: Any, targets: Any, outputs: Any, training: bool, weights: Any = None
    ) -> Any:
        """Only `compute_loss` has the penalties in it."""
        if self.loss == "compiled":
            return model._compile_loss(targets, outputs, weights)
        # This one knows whether the method takes `training`.
        return model._compute_loss(x, targets, outputs, weights, training)


def examine(name: str, model: Any, schema: Schema) -> ModelProperties:
    traits = ModelProperties(
        head_of(name, model, schema),
        constraints=any(variable.constraint for variable in model.trainable_variables),
        scales_loss=model.dtype_policy.name == "mixed_float16",
    )
    if not model.trainable_weights:
        raise InputError(f"The model {name} has no trainable weights.")
    if overrides(model, "compute_loss"):
        if model._compile_loss is None:
            # For a method that adds to what `super()` gives.
            model._compile_loss = _default_loss(traits.head)
        traits = replace(traits, loss="compute_loss")
    elif model._compile_loss is not None:
        traits = replace(traits, loss="compiled")
    forms: list[Labels] = ["numbers", "column" if traits.head.is_one_unit else "one-hot"]
    if traits.loss != "default":
        traits = _with_fitting_labels(model, schema, [replace(traits, labels=f) for f in forms])
    return replace(traits, frozen=_frozen(model, schema, traits))


def overrides(model: Any, method: str) -> bool:
    found = getattr(model, method)
    return getattr(found, "__func__", found) is not getattr(keras.Model, method)


def trial_samples(model: Any, schema: Schema) -> tuple[Any, Any]:
    # Never as many as there are classes, or labels of the wrong form could still fit.
    count = 4 + (schema.classes == 4)
    y: Any = np.arange(count) % schema.classes
    y = stream(0, "examination").random(count) if schema.task == "regression" else y
    x = trial_inputs(model, schema, count)
    return ops.convert_to_tensor(x), ops.convert_to_tensor(y.astype(schema.target_dtype))


def trial_scope(model: Any) -> Any:
    """It changes no variable. Regularisers find only those weights that a scope was given."""
    values = [(variable, variable.value) for variable in model.trainable_variables]
    return keras.StatelessScope(values, collect_losses=True)


def _frozen(model: Any, schema: Schema, traits: ModelProperties) -> tuple[int, ...]:
    """Those that are not trainable, and that a training step does not assign to either."""
    trainable = {id(variable) for variable in model.trainable_variables}
    x, y = trial_samples(model, schema)
    with trial_scope(model) as scope:
        outputs = model(x, training=True)
        if traits.loss == "compute_loss":
            traits.own_loss(model, x, traits.targets(y, schema.classes), outputs, True)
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

    donor = keras.Model()
    donor.compile(optimizer=None, loss=default_loss)
    return donor._compile_loss


def _with_fitting_labels(
    model: Any, schema: Schema, choices: list[ModelProperties]
) -> ModelProperties:
    """The first form that the loss accepts. One for which a batch's loss is the mean of its
    samples' goes before that, since the other form may fit only by broadcasting."""
    x, y = trial_samples(model, schema)

    def loss(traits: ModelProperties, rows: slice) -> float:
        with trial_scope(model):
            targets = traits.targets(y[rows], schema.classes)
            found = traits.own_loss(model, x[rows], targets, model(x[rows]), False)
        return float(ops.mean(found))

    accepted, errors = [], []
    for traits in choices:
        try:
            whole = loss(traits, slice(None))
            accepted.append(traits)
            each = [loss(traits, slice(row, row + 1)) for row in range(len(x))]
        except Exception as error:
            errors.append(error)
            continue
        if np.isclose(whole, np.mean(each), rtol=1e-3):
            return traits
    if not accepted:
        raise errors[0]
    return accepted[0]


def in_call_order(model: Any, schema: Schema) -> list[Any]:
    """By the end of each one's last call. Those that are never called come first."""
    layers, ended = list(model._flatten_layers(include_self=False)), list[int]()

    def noting(layer: Any, call: Callable[..., Any], *args: Any, **options: Any) -> Any:
        outputs = call(*args, **options)
        ended.append(id(layer))
        return outputs

    with ExitStack() as stack, trial_scope(model):
        for layer in layers:
            stack.enter_context(patch.dict(vars(layer), call=partial(noting, layer, layer.call)))
        model(trial_samples(model, schema)[0])
    turns = {layer: turn for turn, layer in enumerate(ended)}
    return sorted(layers, key=lambda layer: turns.get(id(layer), -1))
