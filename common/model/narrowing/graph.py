"""Following channels through a Keras model's graph, and rebuilding it with fewer."""

import math
from collections import Counter
from functools import cache
from typing import Any

import keras
from keras import layers, tree

from fedpace.common.errors import InputError
from fedpace.common.model.keras_graphs import graph_of, nodes_of
from fedpace.common.model.narrowing.axes import Axes
from fedpace.common.model.narrowing.rules import Call, Cut, cut_of
from fedpace.common.model.submodel import ArrayAxes, Dimension, Structure
from fedpace.common.model.weights import Trainable

# A config holds these serialised, and a user's own function could not be restored from that.
_OBJECTS = ("activation", "initializer", "regularizer", "constraint")


class ChannelGraph:
    """The channels of a Sequential or Functional model, and of the models inside it."""

    def __init__(self, name: str, model: Any, frozen: tuple[int, ...]) -> None:
        """`frozen` has the positions of the frozen weights, whose layers stay whole."""
        if not _graph_of(model):
            raise InputError(
                f"The model {name} is a {type(model).__name__} with its own `call`, loss or "
                "metrics, so it cannot be made narrower. Build it as a plain keras.Sequential or "
                "with the functional API."
            )
        self._model, self._axes = model, Axes()
        self._frozen = {id(model.weights[position]) for position in frozen}
        self._cuts: dict[int, Cut] = {}
        self._inputs: dict[int, list[Dimension]] = {}
        self._calls, self._uses, self._whole = Counter[int](), Counter[int](), dict[str, None]()
        inputs = [self._fixed("input", tensor.shape) for tensor in _graph_of(model).inputs]
        self._inputs[id(model)] = inputs
        for output in self._walk(model, inputs):
            self._axes.pin(output)
        self._dimensions = {
            id(variable): {d % variable.ndim: each for d, each in dimensions.items()}
            for cut in self._cuts.values()
            for variable, dimensions in cut.weights
            if variable is not None
        }

    def structure(self, trainable: Trainable) -> Structure:
        """Return how the weights are cut."""
        axes, numbers, arrays, frozen_work = self._axes, dict[int, int](), [], 0
        momenta = {
            id(variable): layer.momentum ** self._calls[id(variable)]
            for layer in self._model._flatten_layers()
            if isinstance(layer, layers.BatchNormalization) and layer.built
            for variable in (layer.moving_mean, layer.moving_variance)
        }
        for variable in self._model.weights:
            key, shape = id(variable), tuple(variable.shape)
            if key in self._frozen:
                frozen_work += math.prod(shape) * self._uses[key]
                continue
            dimensions = {
                d: tuple(numbers.setdefault(axes.root(axis), len(numbers)) for axis in dimension)
                for d, dimension in self._dimensions.get(key, {}).items()
                if axes.is_cut(dimension)
            }
            arrays.append(ArrayAxes(shape, dimensions, self._uses[key], momenta.get(key)))
        found = [axes[number] for number in numbers]
        return Structure(found, arrays, trainable, frozen_work, tuple(self._whole))

    def narrowed(self, width: float) -> Any:
        """Return a model of that width, compiled as the full one is. Its layers that stay whole are
        the full model's own, and the others have new weights."""
        by_id = {id(layer): layer for layer in self._model._flatten_layers()}

        @cache
        def rebuilt(key: int) -> Any:
            layer, cut = by_id[key], self._cuts.get(key)
            if not _graph_of(layer):
                return self._layer(layer, cut, width) if cut else layer
            graph, sizes = _graph_of(layer), iter(self._inputs[key])
            inputs = tree.map_structure(
                lambda tensor: self._input(tensor, next(sizes), width), graph._inputs_struct
            )
            if isinstance(layer, keras.Sequential):
                inner = [replacement(each) for each in layer.layers]
                return keras.Sequential([*tree.flatten(inputs), *inner], name=layer.name)
            return keras.Model(
                inputs, graph._run_through_graph(inputs, replacement), name=layer.name
            )

        def replacement(op: Any) -> Any:
            return rebuilt(id(op)) if id(op) in self._inputs else op

        full, narrow = self._model, rebuilt(id(self._model))
        if full.compiled:
            given = full._compile_metrics
            narrow.compile(
                optimizer=full.optimizer,
                loss=full.loss,
                loss_weights=full._compile_loss and full._compile_loss._user_loss_weights,
                metrics=given and given._user_metrics,
                weighted_metrics=given and given._user_weighted_metrics,
            )
        return narrow

    def _input(self, tensor: Any, dimension: Dimension, width: float) -> Any:
        shape = tensor.shape
        if self._axes.is_cut(dimension):
            shape = *shape[:-1], self._axes.size(dimension, width)
        return keras.Input(batch_shape=shape, dtype=tensor.dtype, name=tensor.name)

    def _layer(self, layer: Any, cut: Cut, width: float) -> Any:
        dimensions = [each for _, found in cut.weights for each in found.values()] + cut.outputs
        if not any(map(self._axes.is_cut, dimensions)):
            return layer
        inner = [self._layer(each, its_cut, width) for each, its_cut in cut.wrapped]
        shared = {"name": layer.name, "dtype": layer.dtype_policy}
        if isinstance(layer, layers.Bidirectional):
            return layers.Bidirectional(inner[0], layer.merge_mode, None, inner[1], **shared)
        if inner:
            return layers.TimeDistributed(inner[0], **shared)
        config = layer.get_config()
        objects = [key for key in config if key.endswith(_OBJECTS) and hasattr(layer, key)]
        config |= {key: getattr(layer, key) for key in objects} | shared
        return type(layer)(**config | dict(cut.config(width) if cut.config else {}))

    def _walk(self, model: Any, inputs: list[Dimension]) -> list[Dimension]:
        """Return the channels of a model's outputs."""
        graph = _graph_of(model)
        known = dict(zip(map(id, graph.inputs), inputs, strict=True))
        for node in nodes_of(graph):
            before = self._axes.mismatches
            outputs = self._follow(_call_of(node, known))
            if self._axes.mismatches > before and not _graph_of(node.operation):
                self._whole[node.operation.name] = None
            known.update(zip(map(id, node.outputs), outputs, strict=True))
        return [known[id(tensor)] for tensor in graph.outputs]

    def _follow(self, call: Call) -> list[Dimension]:
        op, axes, key = call.op, self._axes, id(call.op)
        if not _graph_of(op):
            for variable in getattr(op, "weights", []):
                self._calls[id(variable)] += 1
                self._uses[id(variable)] += _positions(call)
        if key in self._cuts and len(self._inputs[key]) == len(call.inputs):
            # A layer that is called again has the same weights, and so the same channels.
            for pair in zip(self._inputs[key], call.inputs, strict=True):
                axes.tie(pair)
            if _graph_of(op):
                self._walk(op, call.inputs)
            return self._cuts[key].outputs
        if cut := None if key in self._cuts else self._cut(call):
            if getattr(op, "weights", None) or cut.config or _graph_of(op):
                self._inputs[key], self._cuts[key] = call.inputs, cut
            return cut.outputs
        pinned = [*call.inputs, *self._inputs.get(key, []), *self._cuts.get(key, Cut([])).outputs]
        if any(map(axes.is_cut, pinned)) or getattr(op, "trainable_weights", None):
            self._whole[op.name] = None
        for dimension in pinned:
            axes.pin(dimension)
        return [self._fixed(op.name, shape) for shape in call.output_shapes]

    def _cut(self, call: Call) -> Cut | None:
        """Return a call's cut, if it accounts for every weight and channel."""
        op, size = call.op, self._axes.size
        if graph := _graph_of(op):
            fits = len(graph.inputs) == len(call.inputs) and not op.activity_regularizer
            return Cut(self._walk(op, call.inputs)) if fits else None
        if not (call.inputs and all(shape[1:] for shape in call.input_shapes + call.output_shapes)):
            return None
        owned = set(map(id, getattr(op, "weights", [])))
        if owned & self._frozen or not (cut := cut_of(call, self._axes)):
            return None
        weights = [(variable, found) for variable, found in cut.weights if variable is not None]
        is_sound = (
            [size(each) for each in cut.outputs] == [shape[-1] for shape in call.output_shapes]
            and {id(v) for v, _ in weights} == owned
            and all(v.shape[d] == size(each) for v, found in weights for d, each in found.items())
        )
        return cut if is_sound else None

    def _fixed(self, name: str, shape: tuple[int | None, ...]) -> Dimension:
        return self._axes.new(name, shape[-1] if shape else 0, is_cut=False)


def _graph_of(op: Any) -> Any:
    """Return the graph of a Sequential or Functional model, unless its class computes anything of
    its own."""
    methods = "compute_loss", "compute_metrics"
    if not isinstance(op, keras.Model) or any(
        getattr(type(op), m) is not getattr(keras.Model, m) for m in methods
    ):
        return None
    return graph_of(op)


def _call_of(node: Any, known: dict[int, Dimension]) -> Call:
    named = [value for key, value in node.arguments.kwargs.items() if not key.endswith("mask")]
    arguments = tree.flatten([node.arguments.args, named])
    tensors = [each for each in arguments if isinstance(each, keras.KerasTensor)]
    return Call(
        node.operation,
        [known[id(tensor)] for tensor in tensors],
        [tensor.shape for tensor in tensors],
        [tensor.shape for tensor in node.outputs],
        [each for each in arguments if not isinstance(each, keras.KerasTensor)],
    )


def _positions(call: Call) -> int:
    """Return how often a call uses each of its weights for one sample."""
    if isinstance(call.op, layers.Embedding):
        return 1
    by_input = isinstance(call.op, layers.RNN | layers.Bidirectional)
    by_input = by_input or "Transpose" in type(call.op).__name__
    shape = (call.input_shapes if by_input else call.output_shapes)[0]
    return math.prod(size or 1 for size in shape[1:-1])
