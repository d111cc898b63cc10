"""How each kind of Keras layer or operation is cut. Channels are a tensor's last dimension."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from fedpace.common.model.narrowing.axes import Axes
from fedpace.common.model.submodel import Dimension

Shape = tuple[int | None, ...]


class Call(NamedTuple):
    """One call of a layer or an operation in a model's graph."""

    op: Any
    inputs: list[Dimension]
    """The channels of its input tensors, without any masks."""
    input_shapes: list[Shape]
    output_shapes: list[Shape]
    constants: list[Any]
    """Its arguments that are no tensors of the graph."""


class Cut(NamedTuple):
    """What a rule makes of a call."""

    outputs: list[Dimension]
    weights: list[tuple[Any, dict[int, Dimension]]] = []  # noqa: RUF012
    """Each variable, with the channels along some of its dimensions. A variable may be None."""
    config: Callable[[float], Mapping[str, Any]] | None = None
    """Returns the layer's arguments that change with the width."""
    wrapped: list[tuple[Any, "Cut"]] = []  # noqa: RUF012
    """The layers inside a wrapper."""


def cut_of(call: Call, axes: Axes) -> Cut | None:
    """Return how a call is cut, or None if it must stay whole. Subclasses stay whole, since they
    may compute anything."""
    op, kind = call.op, type(call.op)
    rule = _RULES.get(kind.__name__) if kind.__module__.startswith("keras.src.") else None
    is_special = getattr(op, "lora_enabled", False) or getattr(op, "quantization_mode", None)
    is_first = getattr(op, "data_format", None) == "channels_first"
    return None if not rule or is_special or is_first else rule(call, axes)


def _sized(axes: Axes, **dimensions: Dimension) -> Callable[[float], dict[str, int]]:
    return lambda width: {key: axes.size(each, width) for key, each in dimensions.items()}


def _dense(call: Call, axes: Axes) -> Cut:
    op, out = call.op, axes.new(call.op.name, call.op.units)
    weights = [(op.kernel, {0: call.inputs[0], 1: out}), (op.bias, {0: out})]
    return Cut([out], weights, _sized(axes, units=out))


def _convolution(call: Call, axes: Axes) -> Cut | None:
    op, (into,) = call.op, call.inputs
    if getattr(op, "groups", 1) > 1:
        return None
    out = axes.new(op.name, op.filters)
    kernel = {-2: out, -1: into} if "Transpose" in type(op).__name__ else {-2: into, -1: out}
    return Cut([out], [(op.kernel, kernel), (op.bias, {0: out})], _sized(axes, filters=out))


def _depthwise(call: Call, axes: Axes) -> Cut | None:
    op, (into,) = call.op, call.inputs
    weights = [(op.kernel, {-2: into}), (op.bias, {0: into})]
    return Cut([into], weights) if op.depth_multiplier == 1 else None


def _separable(call: Call, axes: Axes) -> Cut | None:
    op, (into,) = call.op, call.inputs
    if op.depth_multiplier > 1:
        return None
    out = axes.new(op.name, op.filters)
    weights = [(op.depthwise_kernel, {-2: into}), (op.pointwise_kernel, {-2: into, -1: out})]
    return Cut([out], [*weights, (op.bias, {0: out})], _sized(axes, filters=out))


def _embedding(call: Call, axes: Axes) -> Cut:
    axes.pin(call.inputs[0])
    out = axes.new(call.op.name, call.op.output_dim)
    return Cut([out], [(call.op.embeddings, {1: out})], _sized(axes, output_dim=out))


def _recurrent(call: Call, axes: Axes) -> Cut | None:
    op, (into, *states) = call.op, call.inputs
    if op.stateful:
        return None
    cell, out = op.cell, axes.tie([axes.new(op.name, op.units), *states])
    gates = out * (cell.kernel.shape[1] // op.units)
    weights = [(cell.kernel, {0: into, 1: gates}), (cell.recurrent_kernel, {0: out, 1: gates})]
    weights.append((cell.bias, {-1: gates}))
    return Cut([out] * len(call.output_shapes), weights, _sized(axes, units=out))


def _bidirectional(call: Call, axes: Axes) -> Cut | None:
    op, inner = call.op, (call.op.forward_layer, call.op.backward_layer)
    forward, backward = (cut_of(call._replace(op=layer), axes) for layer in inner)
    if not (forward and backward) or len(call.inputs) > 1:
        return None
    ahead, behind = forward.outputs[0], backward.outputs[0]
    if op.merge_mode in ("concat", None):
        outputs = [ahead + behind] if op.merge_mode else [ahead, behind]
    else:
        outputs = [axes.tie([ahead, behind])]
    states = (len(call.output_shapes) - len(outputs)) // 2
    outputs += [ahead] * states + [behind] * states
    wrapped = list(zip(inner, (forward, backward), strict=True))
    return Cut(outputs, forward.weights + backward.weights, wrapped=wrapped)


def _time_distributed(call: Call, axes: Axes) -> Cut | None:
    layer = call.op.layer
    is_simple = isinstance(layer, layers.Dense | layers.Conv1D | layers.Conv2D)
    inner = cut_of(call._replace(op=layer), axes) if is_simple else None
    return Cut(inner.outputs, inner.weights, wrapped=[(layer, inner)]) if inner else None


def _attention(call: Call, axes: Axes) -> Cut | None:
    """Cut within each head."""
    op = call.op
    if op._output_shape or len(call.output_shapes) > 1:
        return None
    into = axes.tie(call.inputs)
    key, value = axes.new(op.name, op.key_dim), axes.new(op.name, op.value_dim)
    weights = [(op.output_dense.kernel, {1: value, 2: into}), (op.output_dense.bias, {0: into})]
    for dense, out in ((op.query_dense, key), (op.key_dense, key), (op.value_dense, value)):
        weights += [(dense.kernel, {0: into, 2: out}), (dense.bias, {1: out})]
    return Cut([into], weights, _sized(axes, key_dim=key, value_dim=value))


def _normalization(call: Call, axes: Axes) -> Cut | None:
    (into,) = call.inputs
    if _axes_in(call) != {len(call.input_shapes[0]) - 1}:
        return None
    return Cut([into], [(variable, {-1: into}) for variable in call.op.weights])


def _group_normalization(call: Call, axes: Axes) -> Cut | None:
    """Keep whole groups if they are many, and otherwise cut within each."""
    cut, (into,), groups = _normalization(call, axes), call.inputs, call.op.groups
    if not cut or len(into) > 1:
        return None
    if groups < (each := axes.size(into) // groups):
        axes.group(into[0], blocks=groups)
        return cut
    axes.group(into[0], unit=each)
    return cut._replace(config=lambda width: {"groups": axes.size(into, width) // each})


def _prelu(call: Call, axes: Axes) -> Cut:
    alpha = call.op.alpha
    return Cut(call.inputs, [(alpha, {-1: call.inputs[0]} if alpha.shape[-1] > 1 else {})])


def _elementwise(call: Call, axes: Axes) -> Cut | None:
    """Tie all the tensors that are not broadcast along their channels."""
    op = call.op
    constants = [*call.constants, getattr(op, "scale", 0), getattr(op, "offset", 0)]
    noise_shape = getattr(op, "noise_shape", None) or [1]
    if any(np.size(each) > 1 for each in constants) or noise_shape[-1] not in (None, 1):
        return None
    pairs = zip(call.inputs, call.input_shapes, strict=True)
    return Cut([axes.tie([each for each, shape in pairs if shape[-1] != 1] or call.inputs)])


def _reduction(call: Call, axes: Axes) -> Cut | None:
    reduced = _axes_in(call)
    return Cut(call.inputs) if reduced and len(call.input_shapes[0]) - 1 not in reduced else None


def _indexing(call: Call, axes: Axes) -> Cut | None:
    """Allow an index that leaves the channels alone, such as `x[:, -1]`."""
    keys = call.constants
    if len(call.inputs) > 1 or not all(isinstance(key, int | slice) for key in keys):
        return None
    is_short = len(keys) < len(call.input_shapes[0])
    return Cut(call.inputs) if is_short or keys[-1] == slice(None) else None


def _concatenation(call: Call, axes: Axes) -> Cut:
    if _axes_in(call) == {len(call.input_shapes[0]) - 1}:
        return Cut([tuple(axis for each in call.inputs for axis in each)])
    return Cut([axes.tie(call.inputs)])


def _flatten(call: Call, axes: Axes) -> Cut | None:
    sizes = call.input_shapes[0][1:]
    positions = math.prod(size or 0 for size in sizes[:-1])
    return Cut([call.inputs[0] * positions]) if all(sizes) else None


def _reshape(call: Call, axes: Axes) -> Cut | None:
    """Allow a shape whose last dimension holds all the channels of one or more positions."""
    (into,), channels, size = call.inputs, call.input_shapes[0][-1], call.output_shapes[0][-1]
    if not (size and channels) or size % channels:
        return None
    out, leading = into * (size // channels), call.op.target_shape[:-1]
    return Cut([out], config=lambda width: {"target_shape": (*leading, axes.size(out, width))})


def _axes_in(call: Call) -> set[int]:
    """Return the dimensions that a layer's `axis` names."""
    named = [] if call.op.axis is None else keras.tree.flatten(call.op.axis)
    return {axis % len(call.input_shapes[0]) for axis in named}


def _ranks(*names: str) -> list[str]:
    return [name.format(rank) for name in names for rank in (1, 2, 3)]


_ELEMENTWISE = [
    *("Activation", "ReLU", "LeakyReLU", "ELU", "Softmax", "Identity", "Rescaling"),
    *("Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise", "ActivityRegularization"),
    *("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "RepeatVector"),
    *_ranks("MaxPooling{}D", "AveragePooling{}D", "GlobalMaxPooling{}D", "SpatialDropout{}D"),
    *_ranks("GlobalAveragePooling{}D", "ZeroPadding{}D", "Cropping{}D", "UpSampling{}D"),
    # The operations of `keras.ops`, which arithmetic on tensors also gives.
    *("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Gelu", "Silu", "Sigmoid", "Softplus", "Tanh"),
    *("HardSigmoid", "HardSilu", "Divide", "TrueDivide", "Negative", "Absolute", "Abs", "Square"),
    *("Exp", "Sqrt", "Cast", "Clip"),
]
_KINDS: dict[Callable[[Call, Axes], Cut | None], list[str]] = {
    _dense: ["Dense"],
    _convolution: _ranks("Conv{}D", "Conv{}DTranspose"),
    _depthwise: _ranks("DepthwiseConv{}D"),
    _separable: _ranks("SeparableConv{}D"),
    _embedding: ["Embedding"],
    _recurrent: ["SimpleRNN", "GRU", "LSTM"],
    _bidirectional: ["Bidirectional"],
    _time_distributed: ["TimeDistributed"],
    _attention: ["MultiHeadAttention"],
    _normalization: ["BatchNormalization", "LayerNormalization", "RMSNormalization"],
    _group_normalization: ["GroupNormalization"],
    _prelu: ["PReLU"],
    _elementwise: _ELEMENTWISE,
    _reduction: ["Mean", "Sum", "Max", "Min"],
    _indexing: ["GetItem"],
    _concatenation: ["Concatenate"],
    _flatten: ["Flatten"],
}
_RULES = {name: rule for rule, names in _KINDS.items() for name in names}
# `keras.ops.reshape` has a class of the same name, with the batch in its shape.
_RULES["Reshape"] = lambda call, axes: (
    _reshape(call, axes) if isinstance(call.op, layers.Reshape) else None
)
