"""The head of a model that predicts several labels, each a class or a number."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from keras import ops

from fedpace.common.data.schema import Column, Schema
from fedpace.common.errors import InputError
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.heads import Head, detect_head, kind_of_scores, perturbed_outputs
from fedpace.common.model.learning.probing import synthetic_inputs


class MultiHead:
    """A `Head` for each of a schema's targets, whose outputs lie side by side."""

    def __init__(self, schema: Schema, heads: Sequence[Head]) -> None:
        self.heads, self._spans = tuple(heads), schema.label_spans
        self.name = ",".join(head.name for head in heads)

    def logits(self, outputs: Any) -> Any:
        """Convert joined outputs to each number, and a logit for each class of each target."""
        return ops.concatenate([head.logits(part) for head, part in self._parts(outputs)], axis=1)

    def losses(self, y: Any, outputs: Any) -> Any:
        """Return each sample's mean loss over the labels that it has."""
        total, count = 0.0, 0.0
        for label, (head, part) in enumerate(self._parts(outputs)):
            known, values = self.label(y, label)
            known = ops.cast(known, "float32")
            total, count = total + known * head.losses(values, part), count + known
        return total / ops.maximum(count, 1.0)

    def label(self, y: Any, index: int) -> tuple[Any, Any]:
        """Return which samples have that label, and its values or classes, with 0 for others."""
        target, span = self._spans[index]
        known = ops.logical_not(ops.isnan(y[:, span.start]))
        values = ops.where(known[:, None], y[:, span], 0.0)
        return known, ops.argmax(values, axis=1) if target.categories else values[:, 0]

    def _parts(self, outputs: Any) -> Iterator[tuple[Head, Any]]:
        start = 0
        for head, (target, _) in zip(self.heads, self._spans, strict=True):
            width = 1 if head.is_one_unit else target.width
            yield head, outputs[:, start : (start := start + width)]


def named_head(name: str | None, schema: Schema) -> Head | MultiHead:
    """Return the head whose name a run has recorded, or without one that of a built-in model."""
    if not schema.targets:
        return Head[name.upper()] if name else Head.plain(schema)
    plain = [Head.LOGITS if target.categories else Head.VALUE for target in schema.targets]
    return MultiHead(schema, [Head[each] for each in name.upper().split(",")] if name else plain)


def head_of(name: str, model: Any, schema: Schema) -> Head | MultiHead:
    """Detect the head of a custom model, for any task."""
    if not schema.targets:
        return detect_head(name, model, schema)
    x = synthetic_inputs(model, schema, 16)
    units, heads, start = wiring.units_by_target(model, schema, x), [], 0
    outputs = list(perturbed_outputs(model, schema, x))
    if all(np.allclose(each.sum(axis=1), 1, atol=0.01) for each in outputs):
        raise InputError(
            f"The model {name} ends in one softmax over all its labels. Remove that activation, "
            "or give each label its own output."
        )
    for target, width in zip(schema.targets, units, strict=True):
        _check_width(name, target, width)
        span = slice(start, start := start + width)
        parts = [each[:, span] for each in outputs]
        is_number, is_constant = not target.categories, target.width == 1
        if is_number and schema.target_scaling and kind_of_scores(name, parts) is Head.SIGMOID:
            raise InputError(
                f"The model {name} gives only values from 0 to 1 for the number {target.name!r}. "
                "Remove that output's activation, and name each output after its label."
            )
        heads.append(
            Head.VALUE if is_number else Head.LOGITS if is_constant else kind_of_scores(name, parts)
        )
    return MultiHead(schema, heads)


def _check_width(name: str, target: Column, width: int) -> None:
    if width != target.width and (width, target.width) != (1, 2):
        needed = f"one for each of its {target.width} classes" if target.categories else "one"
        raise InputError(
            f"The model {name} has {width} unit(s) for the label {target.name!r}. Give it {needed}."
        )
