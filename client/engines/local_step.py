"""The local step, in `keras.ops`. An engine adds gradients, loops, compilation and devices."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from fedpace.common.model.learning.learner import Learner, Minibatch, ObjectiveInputs, Values
from fedpace.common.model.learning.normalization import moving_statistics
from fedpace.common.model.weights import Vector
from fedpace.common.protocol.messages import StepSpec
from fedpace.common.protocol.training import TrainRequest

# Keras's defaults.
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7
LOSS_SCALE = 2.0**15

Differentiate = Callable[[Callable[[list[Any]], Any], list[Any]], Any]
"""Takes a function that returns (loss, aux) and its argument, and returns (gradients, aux)."""


class Hyperparameters(NamedTuple):
    """The scalars of a step. They are tensors, so that a new value needs no new compilation."""

    lr: Any
    mu: Any
    momentum: Any
    weight_decay: Any
    clip: Any

    @classmethod
    def vector(cls, request: TrainRequest) -> Vector:
        """Return a request's values in the order of the fields."""
        return np.array([getattr(request, name) or 0 for name in cls._fields], np.float32)

    def cast_like(self, tensor: Any) -> "Hyperparameters":
        """Return the same values in a tensor's dtype."""
        return Hyperparameters(*(ops.cast(value, tensor.dtype) for value in self))


class Slots(NamedTuple):
    """One trainable weight and its optimiser slots. Those that the step does not use are None."""

    weight: Any
    anchor: Any = None
    correction: Any = None
    velocity: Any = None
    """The momentum buffer, or Adam's first moment."""
    square: Any = None
    """Adam's second moment."""


class TrainState(NamedTuple):
    """What a step changes, for an engine that passes values and has no variables."""

    weights: list[Any]
    velocities: list[Any]
    squares: list[Any]
    state: list[Any]
    optimizer: list[Any]
    """The variables of the model's compiled optimiser."""

    @classmethod
    def initial(
        cls, spec: StepSpec, weights: list[Any], state: list[Any], optimizer: list[Any]
    ) -> "TrainState":
        """Return the state before a user's first step, with any moments at zero."""
        used = spec.momentum or spec.adam, spec.adam
        first, second = (list(map(ops.zeros_like, weights)) if each else [] for each in used)
        return cls(weights, first, second, state, optimizer)


class StepInputs(NamedTuple):
    """What a step only reads. Lists that it does not use are empty."""

    hyperparameters: Any
    anchor: list[Any]
    correction: list[Any]
    frozen: list[Any]
    objective: ObjectiveInputs | None = None


def train_step(
    learner: Learner,
    differentiate: Differentiate,
    spec: StepSpec,
    carry: TrainState,
    inputs: StepInputs,
    batch: Minibatch,
    step: Any,
) -> tuple[TrainState, Any]:
    """Take step number `step`, counting from 1. Return the new state and the loss before it."""
    values = Values(carry.weights, carry.state, inputs.frozen)
    gradients, state, loss = backward(learner, differentiate, values, batch, spec, inputs.objective)
    return apply_gradients(
        learner, spec, carry._replace(state=state), inputs, gradients, step
    ), loss


def apply_gradients(
    learner: Learner,
    spec: StepSpec,
    carry: TrainState,
    inputs: StepInputs,
    gradients: list[Any],
    step: Any,
) -> TrainState:
    """Return the state after the optimiser has taken step number `step` with those gradients."""
    hyper, state = Hyperparameters(*ops.unstack(inputs.hyperparameters)), carry.state
    gradients = clip_by_norm(gradients, hyper.clip) if spec.clip else gradients
    columns = carry.weights, inputs.anchor, inputs.correction, carry.velocities, carry.squares
    slots = [Slots(*row) for row in zip_longest(*columns)]
    if spec.compiled:
        weights, optimizer = compiled_update(
            learner, spec, hyper, slots, gradients, carry.optimizer
        )
        return TrainState(weights, [], [], state, optimizer)
    after = TrainState([], [], [], state, [])
    for index, (slot, gradient) in enumerate(zip(slots, gradients, strict=True)):
        typed = hyper.cast_like(gradient)
        direction, slot = update_direction(spec, typed, slot, gradient, step)
        after.weights.append(learner.constrain(index, slot.weight - typed.lr * direction))
        after.velocities.extend([slot.velocity] if carry.velocities else [])
        after.squares.extend([slot.square] if carry.squares else [])
    return after


def backward(
    learner: Learner,
    differentiate: Differentiate,
    values: Values,
    batch: Minibatch,
    spec: StepSpec | None,
    objective: ObjectiveInputs | None,
) -> Any:
    """Return a batch's gradients, the model's state after it, and its loss. Without a spec, the
    model runs in inference mode."""

    def attempt(scale: Any = None) -> Any:
        def scaled_loss(trainable: list[Any]) -> Any:
            current = values._replace(trainable=trainable)
            with moving_statistics(bool(spec and spec.small_batch)):
                loss, state = learner.loss(current, batch, bool(spec), objective)
            return loss if scale is None else loss * scale, (state, loss)

        gradients, (state, loss) = differentiate(scaled_loss, values.trainable)
        return gradients if scale is None else [g / scale for g in gradients], state, loss

    if not learner.properties.scales_loss:
        return attempt()

    # Half precision loses small gradients unless the loss is scaled up. Where that overflows,
    # Keras skips the step. A user may have only a few steps, so it is retried at a lower scale.
    def retry(scale: Any, *_: Any) -> Any:
        result = attempt(scale)
        finite = ops.all(ops.stack([ops.all(ops.isfinite(g)) for g in result[0]]))
        return ops.where(finite, 0.0, scale / 2), *result

    start = ops.array(LOSS_SCALE), values.trainable, values.state, ops.array(0.0)
    return tuple(ops.while_loop(lambda scale, *_: scale >= 1, retry, start)[1:])


def _norm(gradients: list[Any]) -> Any:
    return ops.sqrt(sum(ops.sum(ops.square(ops.cast(g, "float32"))) for g in gradients))


def clip_by_norm(gradients: list[Any], limit: Any, norm: Callable[[list[Any]], Any] = _norm) -> Any:
    """Scale the gradients so that their global norm is at most `limit`."""
    scale = limit / ops.maximum(norm(gradients), limit)
    return [gradient * ops.cast(scale, gradient.dtype) for gradient in gradients]


def update_direction(
    spec: StepSpec, hyper: Hyperparameters, slot: Slots, gradient: Any, step: Any
) -> tuple[Any, Slots]:
    """Return what the learning rate multiplies for one weight, and its updated slots."""
    if spec.weight_decay and not spec.adam:
        gradient += hyper.weight_decay * slot.weight
    if spec.proximal:
        gradient += hyper.mu * (slot.weight - slot.anchor)
    if spec.correction:
        gradient += slot.correction
    if spec.momentum:
        gradient += hyper.momentum * slot.velocity
        return gradient, slot._replace(velocity=gradient)
    if not spec.adam:
        return gradient, slot
    first = slot.velocity + (gradient - slot.velocity) * (1 - BETA_1)
    second = slot.square + (ops.square(gradient) - slot.square) * (1 - BETA_2)
    step = ops.cast(step, "float32")
    bias_correction = ops.sqrt(1 - ops.power(BETA_2, step)) / (1 - ops.power(BETA_1, step))
    direction = first * ops.cast(bias_correction, first.dtype) / (ops.sqrt(second) + EPSILON)
    if spec.weight_decay:
        direction += hyper.weight_decay * slot.weight
    return direction, slot._replace(velocity=first, square=second)


def compiled_update(
    learner: Learner,
    spec: StepSpec,
    hyper: Hyperparameters,
    slots: list[Slots],
    gradients: list[Any],
    variables: list[Any],
) -> tuple[list[Any], list[Any]]:
    """Apply the model's compiled optimiser. Return the new weights and optimiser variables."""
    assert learner.optimizer
    pairs = zip(slots, gradients, strict=True)
    directions = [update_direction(spec, hyper.cast_like(g), s, g, None)[0] for s, g in pairs]
    return learner.optimizer.apply([slot.weight for slot in slots], directions, variables, hyper.lr)
