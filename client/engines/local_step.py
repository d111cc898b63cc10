"""A user's step, in `keras.ops`. An engine adds gradients, loops, compilation and devices."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.model.learning.normalization import moving_statistics
from fedpace.common.model.weights import Vector
from fedpace.common.protocol.messages import StepSpec
from fedpace.common.protocol.training import TrainRequest

# Keras's defaults.
BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7
LOSS_SCALE = 2.0**15

Differentiate = Callable[[Callable[[list[Any]], Any], list[Any]], Any]
"""Takes a function that gives (number, rest) and its argument. Gives (gradients, rest)."""


class Hyperparameters(NamedTuple):
    lr: Any
    mu: Any
    momentum: Any
    weight_decay: Any
    clip: Any

    @classmethod
    def of(cls, task: TrainRequest) -> Vector:
        return np.array([getattr(task, name) or 0 for name in cls._fields], np.float32)

    def like(self, tensor: Any) -> "Hyperparameters":
        return Hyperparameters(*(ops.cast(rate, tensor.dtype) for rate in self))


class Slots(NamedTuple):
    """For each trainable variable. Those that the recipe does not use are None."""

    weight: Any
    anchor: Any = None
    correction: Any = None
    velocity: Any = None
    square: Any = None
    """Adam's second moment. Its first is the velocity."""


class Minibatch(NamedTuple):
    """The tensors of one step."""

    x: Any
    y: Any
    weights: Any = None
    mask: Any = None
    """0 for each row that only fills the batch up."""


def backward(
    learner: Learner,
    differentiate: Differentiate,
    values: Values,
    batch: Minibatch,
    recipe: StepSpec | None,
    lesson: ObjectiveInputs | None = None,
) -> Any:
    """The gradients, the state after the batch, and its loss. Without a recipe, the model behaves
    as it does in evaluation."""
    x, y, weights, mask = batch

    def attempt(scale: Any = None) -> Any:
        def objective(trainable: list[Any]) -> Any:
            tried = values._replace(trainable=trainable)
            with moving_statistics(bool(recipe and recipe.small_batch)):
                loss, state = learner.loss(tried, x, y, bool(recipe), mask, lesson, weights)
            return loss if scale is None else loss * scale, (state, loss)

        gradients, (state, loss) = differentiate(objective, values.trainable)
        return gradients if scale is None else [g / scale for g in gradients], state, loss

    if not learner.traits.scales_loss:
        return attempt()

    # Half precision loses small gradients unless the loss is scaled up. Where that overflows,
    # Keras skips the step. A user may have only a few, so here it is taken at a lower scale.
    def again(scale: Any, *_: Any) -> Any:
        found = attempt(scale)
        finite = ops.all(ops.stack([ops.all(ops.isfinite(g)) for g in found[0]]))
        return ops.where(finite, 0.0, scale / 2), *found

    start = ops.array(LOSS_SCALE), values.trainable, values.state, ops.array(0.0)
    return tuple(ops.while_loop(lambda scale, *_: scale >= 1, again, start)[1:])


def _norm(gradients: list[Any]) -> Any:
    return ops.sqrt(sum(ops.sum(ops.square(ops.cast(g, "float32"))) for g in gradients))


def clipped(gradients: list[Any], limit: Any, norm: Callable[[list[Any]], Any] = _norm) -> Any:
    scale = limit / ops.maximum(norm(gradients), limit)
    return [gradient * ops.cast(scale, gradient.dtype) for gradient in gradients]


def direction(
    recipe: StepSpec, rates: Hyperparameters, slot: Slots, gradient: Any, number: Any
) -> tuple[Any, Slots]:
    """What the rate multiplies in step `number`, counting from 1, and the slot's new moments."""
    if recipe.weight_decay and not recipe.adam:
        gradient += rates.weight_decay * slot.weight
    if recipe.proximal:
        gradient += rates.mu * (slot.weight - slot.anchor)
    if recipe.correction:
        gradient += slot.correction
    if recipe.momentum:
        gradient += rates.momentum * slot.velocity
        return gradient, slot._replace(velocity=gradient)
    if not recipe.adam:
        return gradient, slot
    first = slot.velocity + (gradient - slot.velocity) * (1 - BETA_1)
    second = slot.square + (ops.square(gradient) - slot.square) * (1 - BETA_2)
    number = ops.cast(number, "float32")
    unbiasing = ops.sqrt(1 - ops.power(BETA_2, number)) / (1 - ops.power(BETA_1, number))
    found = first * ops.cast(unbiasing, first.dtype) / (ops.sqrt(second) + EPSILON)
    if recipe.weight_decay:
        found += rates.weight_decay * slot.weight
    return found, slot._replace(velocity=first, square=second)


def compiled_update(
    learner: Learner,
    recipe: StepSpec,
    rates: Hyperparameters,
    slots: list[Slots],
    gradients: list[Any],
    variables: list[Any],
) -> tuple[list[Any], list[Any]]:
    """The weights and the optimiser's variables after a step of the model's own optimiser."""
    assert learner.optimizer
    pairs = zip(slots, gradients, strict=True)
    whole = [direction(recipe, rates.like(g), slot, g, None)[0] for slot, g in pairs]
    return learner.optimizer.apply([slot.weight for slot in slots], whole, variables, rates.lr)


class TrainState(NamedTuple):
    """What a step changes, for an engine that has values and no variables."""

    weights: list[Any]
    velocities: list[Any]
    squares: list[Any]
    state: list[Any]
    optimizer: list[Any]
    """The variables of the model's own."""

    @classmethod
    def at_rest(
        cls, recipe: StepSpec, weights: list[Any], state: list[Any], optimizer: list[Any]
    ) -> "TrainState":
        wanted = recipe.momentum or recipe.adam, recipe.adam
        first, second = (list(map(ops.zeros_like, weights)) if each else [] for each in wanted)
        return cls(weights, first, second, state, optimizer)


class StepInputs(NamedTuple):
    """What it only reads. Lists that the recipe does not use are empty."""

    rates: Any
    anchor: list[Any]
    correction: list[Any]
    frozen: list[Any]
    lesson: ObjectiveInputs | None = None


def advance(
    learner: Learner,
    differentiate: Differentiate,
    recipe: StepSpec,
    carry: TrainState,
    given: StepInputs,
    batch: Minibatch,
    number: Any,
) -> tuple[TrainState, Any]:
    """A whole step, and the batch's loss before it."""
    values, rates = (
        Values(carry.weights, carry.state, given.frozen),
        Hyperparameters(*ops.unstack(given.rates)),
    )
    gradients, state, loss = backward(learner, differentiate, values, batch, recipe, given.lesson)
    gradients = clipped(gradients, rates.clip) if recipe.clip else gradients
    columns = carry.weights, given.anchor, given.correction, carry.velocities, carry.squares
    if recipe.compiled:
        slots = [Slots(*row) for row in zip_longest(*columns)]
        weights, optimizer = compiled_update(
            learner, recipe, rates, slots, gradients, carry.optimizer
        )
        return TrainState(weights, [], [], state, optimizer), loss
    after = TrainState([], [], [], state, [])
    for position, (gradient, *row) in enumerate(zip_longest(gradients, *columns)):
        typed = rates.like(gradient)
        found, slot = direction(recipe, typed, Slots(*row), gradient, number)
        after.weights.append(learner.constrained(position, slot.weight - typed.lr * found))
        after.velocities.extend([slot.velocity] if carry.velocities else [])
        after.squares.extend([slot.square] if carry.squares else [])
    return after, loss
