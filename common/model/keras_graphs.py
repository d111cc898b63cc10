"""Walking through the graph of a Functional or Sequential model, and building others from it."""

from collections.abc import Callable, Iterator
from typing import Any

import keras

Choice = Callable[[Any], bool]


def graph_of(model: Any) -> Any:
    """Return a model's Functional graph, or None if it has a `call` of its own."""
    is_plain = type(model).call in (keras.Sequential.call, keras.src.models.Functional.call)
    return getattr(model, "_functional", model) if is_plain else None


def nodes_of(graph: Any) -> list[Any]:
    """Return the calls of a graph's layers and operations, in the order in which they run."""
    by_depth = sorted(graph._nodes_by_depth.items(), reverse=True)
    return [node for _, nodes in by_depth for node in nodes if not node.is_input]


def inlined(graph: Any, is_wanted: Choice) -> Any:
    """Return a graph in which the wanted nested models are replaced by their layers."""
    names = [each.name for each in {id(o): o for o in _operations(graph, is_wanted)}.values()]
    has_nested = any(_nested(node, is_wanted) for node in nodes_of(graph))
    # Keras refuses a graph with two layers of one name.
    if not has_nested or len(set(names)) < len(names):
        return graph
    tensors = {id(tensor): tensor for tensor in graph.inputs}
    return keras.Model(graph._inputs_struct, replay(graph, nodes_of(graph), tensors, is_wanted))


def replay(
    graph: Any,
    nodes: list[Any],
    tensors: dict[int, Any],
    is_inlined: Choice = lambda _: False,
    training: bool | None = None,
) -> Any:
    """Call the nodes on new symbolic tensors, given by the ids of those that they replace, and
    return the graph's outputs. `training` is what a nested model was called with."""
    for node in nodes:
        args, options = node.arguments.fill_in(tensors)
        if training is not None and isinstance(node.operation, keras.Layer):
            options = {"training": training} | options
        if inner := _nested(node, is_inlined):
            given = dict(zip(map(id, inner.inputs), keras.tree.flatten(args), strict=True))
            outputs = replay(inner, nodes_of(inner), given, is_inlined, options.get("training"))
        else:
            outputs = node.operation(*args, **options)
        tensors |= zip(map(id, node.outputs), keras.tree.flatten(outputs), strict=True)
    return keras.tree.map_structure(lambda tensor: tensors[id(tensor)], graph._outputs_struct)


def _operations(graph: Any, is_inlined: Choice) -> Iterator[Any]:
    for node in nodes_of(graph):
        inner = _nested(node, is_inlined)
        yield from _operations(inner, is_inlined) if inner else [node.operation]


def _nested(node: Any, is_wanted: Choice) -> Any:
    """Return the graph that a node calls, if it is wanted and the call does nothing beyond it."""
    model, (args, options) = node.operation, (node.arguments.args, node.arguments.kwargs)
    if not isinstance(model, keras.Model) or (graph := graph_of(model)) is None:
        return None

    def forms(tensors: Any) -> list[Any]:
        pairs = keras.tree.flatten_with_path(tensors)
        keys = ([key for key in path if isinstance(key, str)] for path, _ in pairs)
        return [(k, len(t.shape), t.dtype) for k, (_, t) in zip(keys, pairs, strict=True)]

    given = {k for k, value in options.items() for v in keras.tree.flatten(value) if v is not None}
    is_plain = given <= {"training"} and not model.activity_regularizer and len(args) == 1
    converts = not is_plain or forms(args[0]) != forms(graph._inputs_struct)
    return graph if not converts and is_wanted(model) else None
