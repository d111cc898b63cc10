"""Finding out how Keras's `fit` would train a model: its loss, its labels and what is frozen."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice, product
from typing import Any, Literal

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.heads import Head
from fedpace.common.model.learning.multitask_head import MultiHead, head_of
from fedpace.common.model.learning.normalization import vector_batchnorms
from fedpace.common.model.learning.probing import probe_scope, synthetic_samples

LabelForm = Literal["numbers", "column", "one-hot"]
# A logit whose probability is 1 in float32.
SURE = 30.0
MOST_FORMS = 64


@dataclass(frozen=True)
class ModelProperties:
    """The facts about a model that decide how it trains. The defaults are a built-in model's."""

    head: Head | MultiHead
    loss: Literal["default", "compiled", "compute_loss"] = "default"
    labels: tuple[LabelForm, ...] = ("numbers",)
    """The form in which the model's custom loss and metrics take labels, for each output."""
    frozen: tuple[int, ...] = ()
    """The positions of the frozen weights in `model.weights`."""
    scales_loss: bool = False
    """Whether the model computes in float16, and so needs loss scaling."""
    needs_large_batches: bool = False
    """Whether a BatchNorm layer takes its statistics over the batch axis alone."""
    weight_rank: int = 1
    """The rank in which the custom loss takes the samples' weights."""

    def compared(self, model: Any, schema: Schema, y: Any, outputs: Any) -> tuple[Any, Any]:
        """Return the labels and the outputs as the model's custom loss and metrics take them. Where
        a label is missing, both say that it is 0, so that it adds nothing to a loss."""
        head, parts, form = self.head, keras.tree.flatten(outputs), self.labels[0]
        if isinstance(head, MultiHead) and parts[1:]:
            starts, pairs = [span.start for _, span in schema.label_spans], []
            spans = wiring.label_spans(model, schema, outputs)
            for output, span, form in zip(parts, spans, cycle(self.labels)):
                index = starts.index(span.start)
                own, classes = head.heads[index], span.stop - span.start
                known, values = head.label(y, index)
                form = ("numbers", "column")[len(output.shape) - 1] if own.is_one_unit else form
                pairs.append(
                    (_in_form(own, form, values, classes), _first_class(own, known, output))
                )
            return _packed(outputs, pairs)
        # One output for all of a multitask's labels can only have a loss of the user's own.
        head = Head.VALUES if isinstance(head, MultiHead) else head
        if not schema.label_shape:
            return _in_form(head, form, y, schema.classes), outputs
        known = head.is_known(y)
        ignored = getattr(getattr(model, "loss", None), "ignore_class", None)
        y = ops.where(known, y, ops.full_like(y, ignored or 0))
        if schema.task == "segmentation":
            sure = keras.tree.pack_sequence_as(outputs, [_first_class(head, known, parts[0])])
            return _in_form(head, form, y, schema.classes), sure
        pairs = []
        for output, span in zip(parts, wiring.label_spans(model, schema, outputs), strict=True):
            places = span if len(output.shape) == 2 else span.start
            sure = _where_known(head, known[:, places], output, np.zeros(1, bool))
            pairs.append((ops.cast(y[:, places], "float32"), sure))
        return _packed(outputs, pairs)

    def custom_loss(
        self,
        model: Any,
        schema: Schema,
        batch: Any,
        outputs: Any,
        training: bool,
        weights: Any = None,
    ) -> Any:
        """Call the model's compiled loss, or its `compute_loss`, which includes the penalties.
        `batch` starts with the features and the labels."""
        targets, outputs = self.compared(model, schema, batch[1], outputs)
        if weights is not None:
            weights = weights[(..., *[None] * (self.weight_rank - 1))]
        if self.loss == "compiled":
            return model._compile_loss(targets, outputs, weights)
        # This wrapper knows whether `compute_loss` takes `training`.
        inputs = wiring.inputs_for(model, schema, batch[0])
        return model._compute_loss(inputs, targets, outputs, weights, training)

    def update_metrics(self, model: Any, schema: Schema, x: Any, y: Any, outputs: Any) -> None:
        """Add a batch to the model's compiled metrics. Only a custom method looks at the inputs."""
        inputs = wiring.inputs_for(model, schema, x) if overrides(model, "compute_metrics") else x
        model.compute_metrics(inputs, *self.compared(model, schema, y, outputs))


def _packed(outputs: Any, pairs: list[tuple[Any, Any]]) -> tuple[Any, Any]:
    labels, changed = (
        keras.tree.pack_sequence_as(outputs, list(each)) for each in zip(*pairs, strict=True)
    )
    return labels, changed


def _in_form(head: Head, form: LabelForm, y: Any, classes: int) -> Any:
    if form == "one-hot":
        return ops.one_hot(y, classes)
    y = ops.cast(y, "float32") if head.is_one_unit else y
    return y[..., None] if form == "column" else y


def _first_class(head: Head, known: Any, output: Any) -> Any:
    """Return the output, and where a label is missing a sure prediction of class 0."""
    known = known if len(output.shape) == len(known.shape) else known[..., None]
    is_yes = np.zeros(1, bool) if head.is_one_unit else np.arange(output.shape[-1]) == 0
    return _where_known(head, known, output, is_yes)


def _where_known(head: Head, known: Any, output: Any, is_yes: Any) -> Any:
    """Return the output, and where a label is missing a sure yes or no, or the value 0."""
    logits = np.where(is_yes, SURE, -SURE) * (head not in (Head.VALUE, Head.VALUES))
    sure = is_yes if head.gives_probabilities else logits
    result = ops.where(known, output, ops.cast(sure.astype("float32"), output.dtype))
    # Not `:=`, on which AutoGraph fails with a warning.
    kept = getattr(output, "_keras_logits", None)
    if kept is not None:
        result._keras_logits = ops.where(known, kept, ops.cast(logits, kept.dtype))
    return result


def inspect_model(name: str, model: Any, schema: Schema) -> ModelProperties:
    """Find a custom model's properties by calling it on synthetic samples."""
    properties = ModelProperties(
        head_of(name, model, schema),
        scales_loss=model.dtype_policy.name == "mixed_float16",
        needs_large_batches=bool(vector_batchnorms(model)),
    )
    if not model.trainable_weights:
        raise InputError(f"The model {name} has no trainable weights. Unfreeze at least one layer.")
    if overrides(model, "compute_loss"):
        if model._compile_loss is None and isinstance(properties.head, Head):
            # For a method that adds to what `super()` returns.
            model._compile_loss = _default_loss(properties.head, model, schema)
        properties = replace(properties, loss="compute_loss")
    elif model._compile_loss is not None:
        properties = replace(properties, loss="compiled")
    if properties.loss != "default":
        properties = _with_label_form(model, schema, properties)
    return replace(properties, frozen=_frozen_positions(model, schema, properties))


def overrides(model: Any, method: str) -> bool:
    """Return whether the model replaces a method of `keras.Model`."""
    bound = getattr(model, method)
    return getattr(bound, "__func__", bound) is not getattr(keras.Model, method)


def _frozen_positions(model: Any, schema: Schema, properties: ModelProperties) -> tuple[int, ...]:
    """Find the weights that are not trainable and that a training step does not assign to."""
    trainable = {id(variable) for variable in model.trainable_variables}
    x, y = synthetic_samples(model, schema)
    with probe_scope(model) as scope:
        outputs = wiring.call(model, schema, x, training=True)
        if properties.loss == "compute_loss":
            properties.custom_loss(model, schema, (x, y), outputs, True)
    return tuple(
        position
        for position, variable in enumerate(model.weights)
        if id(variable) not in trainable and scope.get_current_value(variable) is None
    )


def _default_loss(head: Head, model: Any, schema: Schema) -> Any:
    def default_loss(y: Any, outputs: Any) -> Any:
        outputs = wiring.joined(model, schema, outputs)
        if schema.label_shape:
            labels = ops.reshape(y, (-1, *outputs.shape[1 : 1 + len(schema.label_shape)]))
            return head.losses(ops.cast(labels, schema.target_dtype), outputs)
        labels = ops.reshape(y, (-1,)) if head.is_one_unit or len(y.shape) == 1 else y
        labels = ops.argmax(labels, axis=1) if len(labels.shape) == 2 else labels
        return head.losses(labels, outputs)

    empty = keras.Model()
    empty.compile(optimizer=None, loss=default_loss)
    return empty._compile_loss


def _with_label_form(model: Any, schema: Schema, properties: ModelProperties) -> ModelProperties:
    """Choose the first label form that the loss accepts. A form for which a batch's loss is the
    mean of its samples' losses is preferred, since the other may fit only by broadcasting."""
    x, y = synthetic_samples(model, schema)

    def loss(candidate: ModelProperties, rows: slice, weights: Any = None) -> float:
        with probe_scope(model):
            outputs = wiring.call(model, schema, x[rows])
            value = candidate.custom_loss(
                model, schema, (x[rows], y[rows]), outputs, False, weights
            )
        return float(ops.mean(value))

    def with_weight_rank(candidate: ModelProperties, first: float) -> ModelProperties:
        """A loss for each pixel needs the weights in its own rank, and one for each sample not."""
        if schema.task != "segmentation":
            return candidate
        wide, only_first = replace(candidate, weight_rank=len(y.shape)), len(x) * ops.eye(len(x))[0]
        return (
            wide if np.isclose(loss(wide, slice(None), only_first), first, rtol=1e-4) else candidate
        )

    forms = _label_forms(properties.head, keras.tree.flatten(wiring.call(model, schema, x)))
    accepted, errors = [], []
    for candidate in (replace(properties, labels=form) for form in forms):
        try:
            batch_loss = loss(candidate, slice(None))
            accepted.append(candidate)
            sample_losses = [loss(candidate, slice(row, row + 1)) for row in range(len(x))]
        except Exception as error:
            errors.append(error)
            continue
        if np.isclose(batch_loss, np.mean(sample_losses), rtol=1e-3):
            return with_weight_rank(candidate, sample_losses[0])
    if not accepted:
        raise errors[0]
    return accepted[0]


def _label_forms(head: Head | MultiHead, outputs: list[Any]) -> Iterator[tuple[LabelForm, ...]]:
    """Yield the forms to try. Those that are the same for all outputs come first."""
    if isinstance(head, Head):
        return iter([("numbers",), ("column" if head.is_one_unit else "one-hot",)])
    both: tuple[LabelForm, ...] = "numbers", "one-hot"
    choices = (both[: 1 + (math.prod(output.shape[1:]) > 1)] for output in outputs)
    return islice(chain(product(both), product(*choices)), MOST_FORMS)
