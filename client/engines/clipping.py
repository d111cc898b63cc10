"""The sum of a batch's gradients after each sample's has been clipped, in `keras.ops`."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

import keras
from keras import layers, ops

from fedpace.client.engines.local_step import Differentiate, backward
from fedpace.common.model.learning.learner import Learner, Minibatch, Values
from fedpace.common.protocol.messages import StepSpec

# None of these lets one sample of a batch affect another.
_ROW_WISE = {layers.InputLayer, layers.Dense, layers.Flatten, layers.Rescaling, layers.Dropout}
_ROW_WISE |= {layers.Normalization, layers.Activation, layers.ReLU, layers.LeakyReLU, layers.Add}
# While it is set, Dense layers add these zeros before their activations, and record their inputs.
_taps = ContextVar[tuple[dict[int, Any], dict[int, list[Any]]] | None]("taps", default=None)


class ClippedSum(Protocol):
    """A way to clip each sample's gradient. One that is not finite counts as zero."""

    def rows(self, batch_size: int) -> int:
        """Return how many samples a call takes, given the expected size of a batch."""

    def __call__(
        self, values: Values, batch: Minibatch, spec: StepSpec, clip: Any
    ) -> tuple[list[Any], list[Any]]:
        """Return the sum for each trainable weight, and the model's next state."""


def clipped_sum_for(learner: Learner, differentiate: Differentiate) -> ClippedSum:
    """Return the quickest way that is right for a model."""
    if _has_only_dense_weights(learner) and (quick := DenseNorms(learner, differentiate)).fits():
        return quick
    return OneByOne(learner, differentiate)


def _factors(squared_norms: Any, clip: Any) -> Any:
    return clip / ops.maximum(ops.sqrt(squared_norms), clip)


class OneByOne:
    """Differentiates each sample alone, so no model can let one sample affect another."""

    def __init__(self, learner: Learner, differentiate: Differentiate) -> None:
        self._learner, self._differentiate = learner, differentiate

    def rows(self, batch_size: int) -> int:
        """Return 1."""
        return 1

    def __call__(
        self, values: Values, batch: Minibatch, spec: StepSpec, clip: Any
    ) -> tuple[list[Any], list[Any]]:
        """Return the one sample's clipped gradient, and the model's next state."""
        sample = batch._replace(mask=None)
        found, state, _ = backward(self._learner, self._differentiate, values, sample, spec, None)
        gradients = [ops.cast(gradient, "float32") for gradient in found]
        squared = sum(ops.sum(ops.square(gradient)) for gradient in gradients)
        factor, counts = _factors(squared, clip), ops.isfinite(squared) & (batch.mask[0] > 0)
        return [ops.where(counts, gradient * factor, 0.0) for gradient in gradients], state


class DenseNorms:
    """Clips a dense model's gradients without forming them: Goodfellow 2015, arXiv:1510.01799. A
    sample's gradient for a kernel is an outer product, whose norm is that of its two factors."""

    def __init__(self, learner: Learner, differentiate: Differentiate) -> None:
        self._learner, self._differentiate = learner, differentiate
        self._layers = _trainable_dense(learner.network)
        for layer in self._layers:
            layer.call = partial(_dense_call, layer, layer.call)

    def fits(self) -> bool:
        """Return whether each Dense layer is called once, on a vector for each sample."""
        schema, taps = self._learner.schema, [0.0] * len(self._layers)
        x = ops.zeros((1, *schema.input_shape), schema.input_dtype)
        _, inputs = self._tapped(taps, lambda: self._learner.call(x, training=False))
        return all(len(each) == 1 and len(each[0].shape) == 2 for each in inputs)

    def rows(self, batch_size: int) -> int:
        """Return a size that holds most Poisson batches."""
        return batch_size + round(1.5 * math.sqrt(batch_size))

    def __call__(
        self, values: Values, batch: Minibatch, spec: StepSpec, clip: Any
    ) -> tuple[list[Any], list[Any]]:
        """Return the sum for each trainable weight, and the model's next state."""

        def total_loss(taps: list[Any]) -> Any:
            (mean, state), inputs = self._tapped(
                taps, partial(self._learner.loss, values, batch, True)
            )
            return mean * ops.sum(batch.mask), (state, [each[0] for each in inputs])

        zeros = [ops.zeros((batch.mask.shape[0], layer.units)) for layer in self._layers]
        errors, (state, inputs) = self._differentiate(total_loss, zeros)
        squared = sum(
            ops.sum(ops.square(error), axis=1)
            * (ops.sum(ops.square(x), axis=1) + float(layer.use_bias))
            for layer, x, error in zip(self._layers, inputs, errors, strict=True)
        )
        factors, is_finite = _factors(squared, clip)[:, None], ops.isfinite(squared)[:, None]
        sums = {}
        for layer, x, error in zip(self._layers, inputs, errors, strict=True):
            clipped = ops.where(is_finite, error * factors, 0.0)
            sums[id(layer._kernel)] = ops.matmul(
                ops.transpose(ops.where(is_finite, x, 0.0)), clipped
            )
            sums[id(layer.bias)] = ops.sum(clipped, axis=0)
        return [sums[id(variable)] for variable in self._learner.variables.trainable], state

    def _tapped(self, taps: list[Any], call: Callable[[], Any]) -> tuple[Any, list[list[Any]]]:
        inputs: dict[int, list[Any]] = {id(layer): [] for layer in self._layers}
        token = _taps.set((dict(zip(inputs, taps, strict=True)), inputs))
        try:
            return call(), list(inputs.values())
        finally:
            _taps.reset(token)


def _dense_call(layer: Any, original: Any, inputs: Any, training: bool | None = None) -> Any:
    if not (found := _taps.get()):
        return original(inputs, training=training)
    found[1][id(layer)].append(inputs)
    outputs = ops.matmul(inputs, layer.kernel) + found[0][id(layer)]
    return layer.activation(outputs + layer.bias if layer.use_bias else outputs)


def _trainable_dense(model: Any) -> list[Any]:
    return [
        each for each in model._flatten_layers() if type(each) is layers.Dense and each.trainable
    ]


def _has_only_dense_weights(learner: Learner) -> bool:
    model, dense = learner.network, _trainable_dense(learner.network)
    is_plain = type(model) is keras.Sequential or type(model).__name__ == "Functional"
    parts = getattr(model, "operations", None) or model.layers
    owned = {id(v) for layer in dense for v in (layer._kernel, layer.bias) if v is not None}
    return (
        is_plain
        and learner.properties.loss == "default"
        and all(_is_row_wise(part) for part in parts)
        and owned == {id(v) for v in learner.variables.trainable if v.regularizer is None}
        and len(owned) == len(learner.variables.trainable)
    )


def _is_row_wise(part: Any) -> bool:
    return (
        type(part) in _ROW_WISE
        and part.dtype_policy.name == "float32"
        and part.activity_regularizer is None
        and getattr(getattr(part, "activation", None), "__module__", "keras").startswith("keras")
    )
