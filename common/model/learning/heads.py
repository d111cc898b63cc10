"""The kinds of model output, with their logits and default loss, and how to detect the kind."""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.probing import synthetic_inputs
from fedpace.common.seeding import stream


class Head(Enum):
    """A kind of model output. Its name is stored in run.json, and its value is used in messages."""

    LOGITS = "a logit for each class"
    SOFTMAX = "probabilities that sum to 1"
    SIGMOIDS = "a sigmoid for each class"
    LOGIT = "the logit of the second class"
    SIGMOID = "the probability of the second class"
    VALUE = "a value"
    LABEL_LOGITS = "a logit for each label"
    LABEL_SIGMOIDS = "a probability for each label"
    VALUES = "a value for each label"

    @classmethod
    def plain(cls, schema: Schema) -> "Head":
        """Return the head of a built-in model for this data."""
        if schema.task == "regression":
            return cls.VALUES if schema.label_shape else cls.VALUE
        return cls.LABEL_LOGITS if schema.task == "multilabel" else cls.LOGITS

    @property
    def gives_probabilities(self) -> bool:
        """Whether the outputs have passed through a softmax or a sigmoid."""
        return self in (Head.SOFTMAX, Head.SIGMOIDS, Head.SIGMOID, Head.LABEL_SIGMOIDS)

    @property
    def is_one_unit(self) -> bool:
        """Whether the model outputs one number for each sample."""
        return self in (Head.LOGIT, Head.SIGMOID, Head.VALUE)

    def logits(self, outputs: Any) -> Any:
        """Convert joined outputs to a logit for each class or label, or to the values."""
        matrix = _as_matrix(outputs)
        if self.gives_probabilities and getattr(matrix, "_keras_logits", None) is not None:
            matrix = matrix._keras_logits
        elif self is Head.SOFTMAX:
            matrix = _log(matrix)
        elif self.gives_probabilities:
            matrix = _log(matrix) - _log(1 - matrix)
        two_classes = self in (Head.LOGIT, Head.SIGMOID)
        return ops.concatenate([ops.zeros_like(matrix), matrix], axis=-1) if two_classes else matrix

    def losses(self, y: Any, outputs: Any) -> Any:
        """Return each sample's cross-entropy or squared error, as a differentiable tensor. With
        several labels it is the mean over those that are not missing.

        Training and evaluation use this. `Task.sample_losses` is its NumPy counterpart.
        """
        if len(y.shape) == 1:
            return self._label_losses(y, outputs)
        known = self.is_known(y)
        losses = self._label_losses(ops.where(known, y, ops.zeros_like(y)), outputs)
        axes, known = tuple(range(1, len(y.shape))), ops.cast(known, "float32")
        return ops.sum(losses * known, axes) / ops.maximum(ops.sum(known, axes), 1.0)

    def is_known(self, y: Any) -> Any:
        """Return which of several labels are not missing."""
        return ops.logical_not(ops.isnan(y)) if self is Head.VALUES else y >= 0

    def _label_losses(self, y: Any, outputs: Any) -> Any:
        matrix = _as_matrix(outputs)
        if self is Head.VALUES:
            return ops.square(matrix - y)
        if self in (Head.LABEL_LOGITS, Head.LABEL_SIGMOIDS):
            return ops.binary_crossentropy(
                ops.cast(y, "float32"), matrix, not self.gives_probabilities
            )
        if self is Head.VALUE:
            return ops.square(matrix[:, 0] - y)
        if self.is_one_unit:
            column, from_logits = ops.cast(y[..., None], "float32"), not self.gives_probabilities
            return ops.binary_crossentropy(column, matrix, from_logits)[..., 0]
        if self is Head.SOFTMAX:
            return ops.sparse_categorical_crossentropy(y, matrix)
        return ops.sparse_categorical_crossentropy(y, self.logits(outputs), from_logits=True)


def detect_head(name: str, model: Any, schema: Schema) -> Head:
    """Detect a model's head from its outputs, since any layer or function may hide a softmax."""
    x = synthetic_inputs(model, schema, 16)
    width = _checked_width(name, _outputs(model, schema, x), len(x), schema)
    if schema.task == "multilabel":
        return _multilabel_head(name, model, schema, x)
    if schema.task == "regression" or schema.classes == 1:
        return Head.plain(schema)
    return kind_of_scores(
        name, (each.reshape(-1, width) for each in perturbed_outputs(model, schema, x))
    )


def perturbed_outputs(model: Any, schema: Schema, x: Any) -> Iterator[NDArray[Any]]:
    """Yield the joined outputs for the same samples under several changes to the weights."""
    for changes in _perturbations(model):
        with keras.StatelessScope(changes):
            outputs = ops.convert_to_numpy(_outputs(model, schema, x))
        yield outputs


def kind_of_scores(name: str, perturbed: Iterable[NDArray[Any]]) -> Head:
    """Return the head that gives such scores for the classes of one label."""
    sums_to_one, seen, width = True, 0, 0
    for outputs in perturbed:
        width = outputs.shape[1]
        outputs = outputs[np.isfinite(outputs).all(axis=1)]
        if ((outputs < 0) | (outputs > 1.001)).any():
            return Head.LOGIT if width == 1 else Head.LOGITS
        sums_to_one &= np.allclose(outputs.sum(axis=1), 1, atol=0.01)
        seen += len(outputs)
    if not seen:
        raise InputError(
            f"The model {name} gives only NaN or infinite outputs on synthetic samples, so it is "
            "unknown whether they are logits or probabilities. Guard its divisions and logarithms."
        )
    return Head.SIGMOID if width == 1 else Head.SOFTMAX if sums_to_one else Head.SIGMOIDS


def _multilabel_head(name: str, model: Any, schema: Schema, x: Any) -> Head:
    is_unbounded = np.zeros(schema.classes, bool)
    for outputs in perturbed_outputs(model, schema, x):
        is_unbounded |= ((outputs < 0) | (outputs > 1.001)).any(axis=0)
    spans = wiring.label_spans(model, schema, wiring.call(model, schema, x))
    if len({is_unbounded[span].any() for span in spans}) > 1:
        raise InputError(
            f"Some outputs of the model {name} are logits, and others probabilities. Give all of "
            "them a sigmoid, or none."
        )
    if (
        not is_unbounded.any()
        and schema.classes > 1
        and np.allclose(outputs.sum(axis=1), 1, atol=1e-4)
    ):
        raise InputError(
            f"The model {name} ends in a softmax, and a sample may have any number of labels. End "
            "it in a sigmoid, or in logits."
        )
    return Head.LABEL_LOGITS if is_unbounded.any() else Head.LABEL_SIGMOIDS


def _outputs(model: Any, schema: Schema, x: Any) -> Any:
    return _as_matrix(wiring.joined(model, schema, wiring.call(model, schema, x)))


def _perturbations(model: Any) -> Iterator[list[tuple[Any, Any]]]:
    """Yield replacements for some weights. Untrained logits may lie between 0 and 1 by chance, but
    not under all of these."""
    yield []
    rng = stream(0, "shaking")
    floats = [(v, ops.convert_to_numpy(v)) for v in model.weights if "float" in v.dtype]
    # A vector that is all positive may be a variance, which must stay positive.
    biases = [(v, value) for v, value in floats if value.ndim < 2 and not (value > 0).all()]
    noises = [4 * rng.standard_normal(value.shape) for _, value in biases]
    for sign in (1, -1):
        yield [(v, value + sign * noise) for (v, value), noise in zip(biases, noises, strict=True)]
    for variable, value in [pair for pair in floats if pair[1].ndim > 1][-3:]:
        shift = rng.standard_normal(value.shape[-1], np.float32)
        yield from ([(variable, sign * (4 * value + shift))] for sign in (1, -1))


def _checked_width(name: str, outputs: Any, count: int, schema: Schema) -> int:
    shape, positions = tuple(outputs.shape), schema.label_shape * (schema.task == "segmentation")
    if shape == (count, *positions, schema.classes):
        return schema.classes
    if schema.classes <= 2 and shape == (count, *positions, 1) and not schema.has_several_labels:
        return 1
    needed = f"one logit for each of its {schema.classes} classes, or a probability for each"
    if schema.has_several_labels:
        needed = f"one output for each of its {schema.classes} labels"
    elif positions:
        needed += f", at each of {positions} positions"
    elif schema.task == "regression":
        needed = "one value, as from Dense(1)"
    raise InputError(
        f"The model {name} does not fit the data: it gives outputs of shape {shape[1:]}, and "
        f"the data needs {needed}."
    )


def _as_matrix(matrix: Any) -> Any:
    # Any new tensor would lose the logits that Keras keeps beside a softmax.
    is_float32 = keras.backend.standardize_dtype(matrix.dtype) == "float32"
    return matrix if is_float32 else ops.cast(matrix, "float32")


def _log(probabilities: Any) -> Any:
    return ops.log(ops.maximum(probabilities, 1e-30))
