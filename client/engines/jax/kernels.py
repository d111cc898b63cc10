"""Implementations of some Keras layers that are faster on a GPU and across lanes."""

from functools import partial, reduce
from itertools import product
from typing import Any

from jax import numpy as jnp
from keras import layers, ops


def speed_up(model: Any) -> None:
    """Patch this model's Conv2D and MaxPooling2D layers, keeping their weights and config."""
    for layer in model._flatten_layers():
        if not layer.built or getattr(layer, "data_format", None) != "channels_last":
            continue
        if type(layer) is layers.MaxPooling2D and layer.pool_size == layer.strides:
            layer.call = partial(_max_pool, layer.pool_size, layer.padding)
        elif type(layer) is layers.Conv2D and _is_plain(layer):
            layer.convolution_op = partial(_convolve, layer.padding)


def _is_plain(layer: Any) -> bool:
    return (*layer.strides, *layer.dilation_rate, layer.groups) == (1,) * 5


def _max_pool(window: tuple[int, int], padding: str, x: Any) -> Any:
    """Max-pool by comparing slices, since XLA's deterministic gradient is a slow scatter."""
    if padding == "same":
        missing = [-side % size for side, size in zip(x.shape[1:3], window, strict=True)]
        edges = [(0, 0), *((each // 2, each - each // 2) for each in missing), (0, 0)]
        x = jnp.pad(x, edges, constant_values=-jnp.inf)
    (height, width), (tall, wide) = x.shape[1:3], window
    x = x[:, : height - height % tall, : width - width % wide]
    x = x.reshape(len(x), height // tall, tall, width // wide, wide, -1)
    cells = [x[:, :, row, :, column] for row, column in product(range(tall), range(wide))]
    # In a tie the first cell gets the gradient, as in Keras's layer.
    return reduce(lambda best, cell: jnp.where((best >= cell) | jnp.isnan(best), best, cell), cells)


def _convolve(padding: str, x: Any, kernel: Any) -> Any:
    """Convolve as a product of patches, which across lanes is one batched matrix product."""
    tall, wide, _, filters = kernel.shape
    if padding == "same":
        x = jnp.pad(x, [(0, 0), *(((n - 1) // 2, n // 2) for n in (tall, wide)), (0, 0)])
    height, width = x.shape[1] - tall + 1, x.shape[2] - wide + 1
    shifts = product(range(tall), range(wide))
    patches = jnp.concatenate([x[:, i : i + height, j : j + width] for i, j in shifts], axis=-1)
    return patches @ ops.reshape(kernel, (-1, filters))
