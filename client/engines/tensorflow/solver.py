"""The local step on TensorFlow's variables, which it updates in place."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from client.engines.local_step import Rates, Slots, clipped, compiled_update, direction
from common.model.learning.learner import Learner
from common.protocol.models import Recipe

# From this size on, one compiled pass over a variable beats a pass for each term.
FUSE_FROM = 2**18


def differentiate(function: Callable[[list[Any]], Any], weights: list[Any]) -> Any:
    with tf.GradientTape() as tape:
        tape.watch(weights)
        loss, rest = function(weights)
    gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
    # Dense, so that every row of an Embedding keeps its pull to the anchor.
    return tf.nest.map_structure(tf.convert_to_tensor, (gradients, rest))


def descend(
    learner: Learner,
    recipe: Recipe,
    rates: Rates,
    slots: list[Slots],
    gradients: list[Any],
    number: Any,
    optimizer: list[Any],
) -> list[Any]:
    """Takes and gives the variables of the model's own optimiser."""
    if recipe.clip:
        gradients = clipped(gradients, rates.clip, _norm)
    if recipe.compiled:
        read = [slot._replace(weight=slot.weight.read_value()) for slot in slots]
        weights, optimizer = compiled_update(learner, recipe, rates, read, gradients, optimizer)
        for slot, weight in zip(slots, weights, strict=True):
            slot.weight.assign(weight)
        return optimizer
    is_plain = not (recipe.proximal or recipe.momentum or recipe.weight_decay)
    is_plain &= not (recipe.clip or recipe.correction or recipe.adam)
    # Once nothing reads the old weights, they are updated in place and not copied.
    with tf.control_dependencies(gradients):
        for position, (slot, gradient) in enumerate(zip(slots, gradients, strict=True)):
            typed = rates.like(gradient)
            if not is_plain and gradient.shape.num_elements() >= FUSE_FROM:
                _fused_update(recipe, typed, slot, gradient, number)
            else:
                delta = _direction(recipe, typed, slot, gradient, number)
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=slot.weight.handle, alpha=typed.lr, delta=delta
                )
            kept = learner.constrained(position, slot.weight)
            if kept is not slot.weight:
                slot.weight.assign(kept)
    return optimizer


def _norm(gradients: list[Any]) -> Any:
    """Recorded runs depend on the order in which these ops sum."""
    return tf.sqrt(tf.add_n([tf.cast(2 * tf.nn.l2_loss(g), tf.float32) for g in gradients]))


def _fused_update(recipe: Recipe, rates: Rates, slot: Slots, gradient: Any, number: Any) -> None:
    def update(rates: Rates, slot: Slots, gradient: Any, number: Any) -> None:
        slot.weight.assign_sub(rates.lr * _direction(recipe, rates, slot, gradient, number))

    tf.function(update, jit_compile=True, autograph=False)(rates, slot, gradient, number)


def _direction(recipe: Recipe, rates: Rates, slot: Slots, gradient: Any, number: Any) -> Any:
    found, after = direction(recipe, rates, slot, gradient, number)
    for variable, value in zip(slot, after, strict=True):
        if value is not variable:
            variable.assign(value)
    return found
