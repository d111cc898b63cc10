"""Splitting a model after its frozen prefix, whose output for a sample never changes."""

import hashlib
import math
from collections import defaultdict
from typing import Any, NamedTuple
from unittest.mock import patch

import keras
import numpy as np
from keras import ops
from keras.src.backend.common.global_state import GLOBAL_STATE_TRACKER

from fedpace.common.data.schema import Schema
from fedpace.common.model import keras_graphs as graphs
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.learner import Learner
from fedpace.common.model.learning.probing import embeddings, probe_scope, synthetic_inputs
from fedpace.common.model.learning.properties import overrides
from fedpace.common.seeding import stream

# Features beyond this many, and beyond four times a sample, cost more to keep than to compute.
MOST_FEATURES = 2**14
_ADDED_OPERATIONS = "cast", "concatenate", "get_item", "input_layer", "reshape"


class Split(NamedTuple):
    """A model as two, which share its layers."""

    prefix: Any
    """It takes the model's inputs, and gives a vector of features for each sample."""
    rest: Any
    schema: Schema
    """The schema of those features."""
    fingerprint: str
    """A digest of the features of synthetic samples, which shows any other change to the code."""


def split_frozen(learner: Learner, is_trusted: bool) -> Split | None:
    """Return a model's split, unless it has no frozen layer with a kernel before all that trains or
    is random. Unless it `is_trusted`, its prefix is tried on synthetic samples first."""
    # Keras numbers its operations in each thread apart, and refuses two of one name in a model.
    numbers = defaultdict(int, dict.fromkeys(_ADDED_OPERATIONS, 10**6))
    with patch.object(GLOBAL_STATE_TRACKER, "object_name_uids", numbers, create=True):
        return _split(learner, is_trusted)


def _split(learner: Learner, is_trusted: bool) -> Split | None:
    model, frozen = learner.model, {id(variable) for variable in learner.variables.frozen}
    reads_inputs = overrides(model, "compute_loss") or overrides(model, "compute_metrics")
    if not frozen or reads_inputs or (graph := graphs.graph_of(model)) is None:
        return None

    def is_partly_frozen(nested: Any) -> bool:
        return {id(variable) in frozen for variable in nested.variables} == {True, False}

    graph = graphs.inlined(graph, is_partly_frozen)
    fixed, later, edge = {id(tensor) for tensor in graph.inputs}, [], dict[int, Any]()
    for node in graphs.nodes_of(graph):
        is_constant = all(id(v) in frozen for v in getattr(node.operation, "variables", []))
        if is_constant and all(id(tensor) in fixed for tensor in node.input_tensors):
            fixed.update(map(id, node.outputs))
        else:
            later.append(node)
            edge |= {id(tensor): tensor for tensor in node.input_tensors if id(tensor) in fixed}
    tensors = list(edge.values())
    if any(id(tensor) in fixed for tensor in graph.outputs) or not all(map(_can_keep, tensors)):
        return None
    sizes = [math.prod(tensor.shape[1:]) for tensor in tensors]
    if not 0 < sum(sizes) <= max(MOST_FEATURES, 4 * math.prod(learner.schema.input_shape)):
        return None
    flat = [
        ops.reshape(ops.cast(t, "float32"), (-1, n)) for t, n in zip(tensors, sizes, strict=True)
    ]
    prefix = keras.Model(graph._inputs_struct, ops.concatenate(flat, axis=1))
    tables = {id(variable) for layer in embeddings(prefix) for variable in layer.weights}
    if not any(v.ndim > 1 and id(v) not in tables for v in prefix.weights):
        return None
    if (fingerprint := _fingerprint(prefix, learner.schema, is_trusted)) is None:
        return None
    plain = {"columns": (), "id_ranges": (), "fill": (), "scaling": None, "vocabulary": ()}
    plain_vector = plain | {"kind": "vector", "shape": (sum(sizes),), "light_background": False}
    schema = learner.schema.model_copy(update=plain_vector)
    return Split(prefix, _rest(graph, later, tensors, sizes), schema, fingerprint)


def _can_keep(tensor: Any) -> bool:
    has_mask = getattr(tensor, "_keras_mask", None) is not None
    return not has_mask and None not in tensor.shape[1:] and tensor.dtype in ("float32", "int32")


def _rest(graph: Any, nodes: list[Any], tensors: list[Any], sizes: list[int]) -> Any:
    """Return the later nodes as a model of the tensors' features, side by side."""
    features, start, new = keras.Input((sum(sizes),)), 0, {}
    for tensor, size in zip(tensors, sizes, strict=True):
        part = features[:, start : (start := start + size)] if tensors[1:] else features
        part = part if len(tensor.shape) == 2 else keras.layers.Reshape(tensor.shape[1:])(part)
        new[id(tensor)] = part if tensor.dtype == "float32" else ops.cast(part, tensor.dtype)
    return keras.Model(features, graphs.replay(graph, nodes, new))


def _fingerprint(prefix: Any, schema: Schema, is_trusted: bool) -> str | None:
    """Return None unless the features are the same in training and in any batch, with no
    penalty."""
    if is_trusted:
        x = stream(0, "examination").random((2, *schema.input_shape), np.float32)
        return hashlib.sha256(ops.convert_to_numpy(wiring.call(prefix, schema, x))).hexdigest()
    x = synthetic_inputs(prefix, schema, 4)
    with probe_scope(prefix):
        first, again, alone = (
            ops.convert_to_numpy(wiring.call(prefix, schema, rows, training=training))
            for rows, training in ((x, True), (x, False), (x[:2], False))
        )
        has_penalty = bool(prefix.losses)
    is_row_wise = np.allclose(again[:2], alone, rtol=1e-3, atol=1e-4 * np.abs(again).max())
    is_fixed = np.array_equal(first, again) and is_row_wise and not has_penalty
    return hashlib.sha256(again.tobytes()).hexdigest() if is_fixed else None
