"""Connecting a model's named inputs to a sample's columns, and its outputs to the labels. An engine
sees only one array of features and one of labels."""

import math
import re
from collections.abc import Collection
from itertools import accumulate, pairwise
from typing import Any

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, quoted_list

OTHER_FEATURES = "other_features"


def input_name(column: str) -> str:
    """Return the name by which a model's input or output refers to a column."""
    return re.sub(r"\W", "_", column).casefold()


def call(model: Any, schema: Schema, x: Any, **options: Any) -> Any:
    """Call a model on a batch of features."""
    return model(inputs_for(model, schema, x), **options)


def inputs_for(model: Any, schema: Schema, x: Any) -> Any:
    """Return a batch in the structure that the model takes. An input gets the column of its name,
    and one that has no column's name gets all the other features."""
    structure = getattr(model, "_inputs_struct", None)
    if not isinstance(structure, dict) and len(keras.tree.flatten(structure)) == 1:
        return x
    tensors, names = keras.tree.flatten(structure), _names(structure)
    flat = (
        x if len(schema.input_shape) == 1 else ops.reshape(x, (-1, math.prod(schema.input_shape)))
    )
    parts = []
    for name, tensor, features in zip(names, tensors, _features(names, schema), strict=True):
        shape = tuple(tensor.shape[1:])
        if None not in shape and math.prod(shape) != len(features):
            is_text = input_name(name) in (input_name(c.name) for c in schema.text_columns)
            remedy = f"Set model.max_tokens={math.prod(shape)}" if is_text else "Change its shape"
            raise InputError(
                f"The model's input {name!r} has the shape {shape}, and the data has "
                f"{len(features)} values for it. {remedy}."
            )
        is_run = features[-1] - features[0] < len(features)
        part = (
            flat[:, features[0] : features[-1] + 1]
            if is_run
            else ops.take(flat, np.array(features), axis=1)
        )
        if shape == (None,):
            part = _without_padding(part) if "int" in tensor.dtype else part
        else:
            own = next(
                (c.shape for c in schema.columns if input_name(c.name) == input_name(name)),
                schema.input_shape,
            )
            part = ops.reshape(part, (-1, *(own if None in shape else shape)))
        parts.append(ops.cast(part, tensor.dtype))
    return keras.tree.pack_sequence_as(structure, parts)


def joined(model: Any, schema: Schema, outputs: Any) -> Any:
    """Return a model's outputs as one tensor, whose last axis is that of the classes or labels."""
    parts = keras.tree.flatten(outputs)
    rank = 2 + len(schema.label_shape) * (schema.task == "segmentation")
    parts = [ops.expand_dims(part, -1) if len(part.shape) == rank - 1 else part for part in parts]
    if len(parts) == 1:
        return parts[0]
    order = np.argsort([span.start for span in label_spans(model, schema, outputs)])
    return ops.concatenate([ops.cast(parts[index], "float32") for index in order], axis=1)


def label_spans(model: Any, schema: Schema, outputs: Any) -> list[slice]:
    """Return the labels of each output: that of its name, or else the next ones in order."""
    widths = [math.prod(part.shape[1:]) for part in keras.tree.flatten(outputs)]
    if len(widths) == 1:
        return [slice(0, widths[0])]
    names = sorted(outputs) if isinstance(outputs, dict) else getattr(model, "output_names", [])
    labels = [span for _, span in schema.label_spans]
    by_name = {_words(target.name): span for target, span in schema.label_spans}
    keys = (_label_in(_words(name), by_name) for name in names)
    named = [by_name[key] for key in dict.fromkeys(keys) if key]
    is_listed = by_name.keys().isdisjoint(map(_words, names)) and not isinstance(outputs, dict)
    if len(named) == len(widths) == len(labels) and (schema.targets or set(widths) == {1}):
        return named
    if is_listed and schema.targets and len(widths) == len(labels):
        return labels
    if (
        is_listed
        and schema.has_several_labels
        and not schema.targets
        and sum(widths) == len(labels)
    ):
        return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]
    wanted = quoted_list([key.strip("_") for key in by_name])
    output = "output" if schema.targets else "output of one unit"
    remedy = (
        f"Give it one {output} for each of [{wanted}], by that name"
        if schema.has_several_labels
        else "Repeat --label-column for several labels, or give any other loss to `add_loss`"
    )
    raise InputError(
        f"The model has the outputs [{quoted_list(names)}], and the data is {schema}. {remedy}."
    )


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", "_", f"_{name}_").casefold()


def _label_in(name: str, labels: Collection[str]) -> str | None:
    """Return the label of an output's name, or the only one among its words, as in cost_out."""
    # Keras numbers unnamed layers, as in dense_1.
    within = [label for label in labels if label in name and not label.strip("_").isdigit()]
    found = [name] if name in labels else within
    return found[0] if len(found) == 1 else None


def units_by_target(model: Any, schema: Schema, x: Any) -> list[int]:
    """Return how many of the joined outputs each of a multitask's targets has."""
    outputs = call(model, schema, x)
    shapes = [tuple(part.shape[1:]) for part in keras.tree.flatten(outputs)]
    if any(shape[1:] for shape in shapes) or (not shapes[1:] and shapes[0] != schema.label_shape):
        raise InputError(
            f"The model gives outputs of the shapes {shapes}. Give it an output for each of "
            f"[{quoted_list(schema.label_columns)}], or one of {schema.classes} units for all."
        )
    if not shapes[1:]:
        return [target.width for target in schema.targets]
    starts = (span.start for span in label_spans(model, schema, outputs))
    return [math.prod(shape) for _, shape in sorted(zip(starts, shapes, strict=True))]


def _names(structure: Any) -> list[str]:
    pairs = keras.tree.flatten_with_path(structure)
    return [path[-1] if isinstance(path[-1], str) else tensor.name for path, tensor in pairs]


def _features(names: list[str], schema: Schema) -> list[list[int]]:
    """Return the features of each input, and refuse a model that would leave some out."""
    spans = {input_name(column.name): range(span.start, span.stop) for column, span in schema.spans}
    own = [spans.get(input_name(name)) for name in names]
    others = sorted(set(range(math.prod(schema.input_shape))).difference(*filter(None, own)))
    columns = quoted_list([column.name for column in schema.columns])
    if own.count(None) > bool(others):
        unknown = [name for name, span in zip(names, own, strict=True) if span is None]
        remedy = (
            f"Name them after the columns [{columns}]. One may have another name, and gets the rest"
            if schema.columns
            else "Prepare a table, or an array x_NAME for each input"
        )
        raise InputError(f"The model's inputs [{quoted_list(unknown)}] name no column. {remedy}.")
    if others and None not in own:
        unused = [column.name for column, span in schema.spans if span.start in others]
        raise InputError(
            f"The model has no input for the columns [{quoted_list(unused)}]. Add one, or prepare "
            "the data with those in --skip-columns."
        )
    return [others if span is None else list(span) for span in own]


def _without_padding(ids: Any) -> Any:
    """Drop the positions that are negative in every row, which is how a pretrained model's tokens
    are padded. JAX compiles each length, so there they go in powers of two, or not at all."""
    is_jax = keras.backend.backend() == "jax"
    if isinstance(ids, np.ndarray):
        length = max(1, int((ids >= 0).sum(axis=1).max()))
        return ids[:, : max(16, 1 << (length - 1).bit_length()) if is_jax else length]
    if is_jax:
        return ids
    return ids[:, : ops.maximum(1, ops.max(ops.sum(ops.cast(ids >= 0, "int32"), axis=1)))]
