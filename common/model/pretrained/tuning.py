"""What trains in a pretrained model: its head, LoRA adapters and the head, or everything.

An adapter adds the product of two thin matrices to a kernel. The first is random and frozen, as in
FFA-LoRA (Sun et al. 2024, arXiv:2403.12313), so the kernel is linear in what trains: the mean of
users' adapters is the mean of their models, and a secure sum or noise does to it what it should.
"""

import math
from functools import cache, cached_property
from typing import Any

import numpy as np
from keras import layers, ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.options import ModelOptions
from fedpace.common.model.pretrained.files import ModelFiles
from fedpace.common.model.pretrained.network import BASE, build_network
from fedpace.common.model.submodel import ArrayAxes, Axis, Structure
from fedpace.common.model.weights import Trainable, Weights
from fedpace.common.seeding import stream

DOWN, UP = "adapter_down", "adapter_up"
# With the columns of the frozen matrix at this length, adapters learn at the head's rate.
ADAPTER_SCALE = 2.0


class PretrainedModel:
    """A pretrained model as the options tune it. Its sub-models are those of a lower rank."""

    def __init__(
        self, files: ModelFiles, schema: Schema, options: ModelOptions, width: float = 1
    ) -> None:
        self._files, self._schema, self._options = files, schema, options
        self._axis = Axis("of adapters", options.rank)
        self.model = build_network(files, schema)
        base = self.model.get_layer(BASE)
        if options.tune == "head":
            base.trainable = False
        elif options.tune == "lora":
            _add_adapters(base, options.rank, self._axis.kept(width))

    @property
    def frozen(self) -> tuple[int, ...]:
        """The positions of the frozen weights."""
        if self._options.tune == "all":
            return ()
        return tuple(i for i, variable in enumerate(self.model.weights) if not variable.trainable)

    def structure(self) -> Structure:
        """Return how the adapters are cut. A step's time is all but the frozen base's."""
        variables = self.model.trainable_weights
        arrays = [
            ArrayAxes((self._axis.size, v.shape[1]), {0: (0,)}, 1)
            if v.name == UP
            else ArrayAxes(tuple(v.shape), {}, 1)
            for v in variables
        ]
        shapes = dict(enumerate(array.shape for array in arrays))
        work = sum(math.prod(v.shape) for v in self.model.weights if v.name == "kernel")
        return Structure([self._axis], arrays, Trainable(shapes, len(shapes)), work)

    @cached_property
    def plain(self) -> Any:
        """The same model without adapters, as it is saved."""
        if self._options.tune != "lora":
            return self.model
        plain = build_network(self._files, self._schema, with_weights=False)
        plain.get_layer(BASE).trainable = False
        return plain

    def for_saving(self, weights: Weights) -> Any:
        """Return the plain model that computes what these weights do, at whatever rank."""
        arrays = dict(zip(map(id, self.model.weights), weights, strict=True))
        for layer in (layer for layer in self.model._flatten_layers() if hasattr(layer, UP)):
            down, up = (arrays.pop(id(getattr(layer, name))) for name in (DOWN, UP))
            kernel = arrays[id(layer._kernel)]
            arrays[id(layer._kernel)] = kernel + (down[:, : len(up)] @ up).reshape(kernel.shape)
        self.plain.set_weights(list(arrays.values()))
        return self.plain

    def take_plain_weights(self) -> None:
        """Copy the weights that were loaded into the plain model. The adapters stay at zero."""
        own = (variable for variable in self.model.weights if variable.name not in (DOWN, UP))
        for variable, value in zip(own, self.plain.get_weights(), strict=True):
            variable.assign(value)


def _add_adapters(base: Any, rank: int, kept: int) -> None:
    """Freeze the base, and adapt the queries and values of its attention or else its
    convolutions."""
    every = list(base._flatten_layers())
    for layer in every:
        if isinstance(layer, layers.BatchNormalization):
            layer.trainable = False
    for variable in base.weights:
        variable.trainable = False
    attentions = [layer for layer in every if isinstance(layer, layers.MultiHeadAttention)]
    adapted = [dense for each in attentions for dense in (each.query_dense, each.value_dense)]
    if not (adapted := adapted or [layer for layer in every if type(layer) is layers.Conv2D]):
        raise InputError(
            "The model has no attention and no convolution to adapt. Set another model.tune."
        )
    for number, layer in enumerate(adapted):
        shape = tuple(layer.kernel.shape)
        inputs = shape[0] if attentions else math.prod(shape[:-1])
        # The same on every node and at every width, so it is never sent.
        down = stream(number, "adapter").normal(
            0, ADAPTER_SCALE / math.sqrt(inputs), (inputs, rank)
        )
        layer._tracker.unlock()
        setattr(layer, DOWN, layer.add_weight(down.shape, "zeros", trainable=False, name=DOWN))
        getattr(layer, DOWN).assign(down.astype(np.float32))
        setattr(layer, UP, layer.add_weight((kept, math.prod(shape) // inputs), "zeros", name=UP))
        layer._tracker.lock()
        layer.__class__ = _adapted(layer.__class__)


@cache
def _adapted(kind: Any) -> type:
    """Return a kind of layer whose kernel includes its adapter. Keras's own LoRA trains both
    factors, and in attention its second one is too small to train alone."""

    def kernel(layer: Any) -> Any:
        down, up = getattr(layer, DOWN), getattr(layer, UP)
        change = ops.matmul(ops.convert_to_tensor(down)[:, : up.shape[0]], up)
        return ops.add(layer._kernel, ops.reshape(change, layer._kernel.shape))

    return type(f"Adapted{kind.__name__}", (kind,), {"kernel": property(kernel)})
