"""What one local step does with a gradient, as ops in the training graph."""

from typing import Any, NamedTuple

import tensorflow as tf

from common.protocol.messages import Recipe

# From this size on, one compiled pass over a variable beats a pass for each term.
FUSE_FROM = 2**18


class Rates(NamedTuple):
    lr: Any
    mu: Any
    momentum: Any
    weight_decay: Any
    clip: Any


class Slots(NamedTuple):
    """For each trainable variable. Those that the recipe does not use are None."""

    weight: Any
    anchor: Any
    correction: Any
    velocity: Any


def descend(recipe: Recipe, rates: Rates, slots: list[Slots], gradients: list[Any]) -> None:
    """v <- momentum v + clip(g) + weight_decay w + mu (w - w0) + correction; w <- w - lr v."""
    if recipe.clip:
        norm = tf.sqrt(tf.add_n([tf.cast(2 * tf.nn.l2_loss(g), tf.float32) for g in gradients]))
        scale = rates.clip / tf.maximum(norm, rates.clip)
        gradients = [g * tf.cast(scale, g.dtype) for g in gradients]
    # Once nothing reads the old weights, they are updated in place and not copied.
    with tf.control_dependencies(gradients):
        for slot, gradient in zip(slots, gradients, strict=True):
            typed = Rates(*(tf.cast(rate, gradient.dtype) for rate in rates))
            if recipe != Recipe() and gradient.shape.num_elements() >= FUSE_FROM:
                _fused_update(recipe, typed, slot, gradient)
            else:
                delta = _direction(recipe, typed, slot, gradient)
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=slot.weight.handle, alpha=typed.lr, delta=delta
                )


def _fused_update(recipe: Recipe, rates: Rates, slot: Slots, gradient: Any) -> None:
    def update(rates: Rates, slot: Slots, gradient: Any) -> None:
        slot.weight.assign_sub(rates.lr * _direction(recipe, rates, slot, gradient))

    tf.function(update, jit_compile=True, autograph=False)(rates, slot, gradient)


def _direction(recipe: Recipe, rates: Rates, slot: Slots, direction: Any) -> Any:
    if recipe.weight_decay:
        direction += rates.weight_decay * slot.weight
    if recipe.proximal:
        direction += rates.mu * (slot.weight - slot.anchor)
    if recipe.correction:
        direction += slot.correction
    if recipe.momentum:
        direction += rates.momentum * slot.velocity
        slot.velocity.assign(direction)
    return direction
