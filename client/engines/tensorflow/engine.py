"""The engines that run a Keras model on TensorFlow, and the choice between them."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.client.data import ALIGNMENT, EvalBatches, TrainingSamples
from fedpace.client.engines.base import Engine, LocalTrainer
from fedpace.client.engines.keras_engine import KerasEngine, TrainerArgs
from fedpace.client.engines.local_step import (
    Differentiate,
    Hyperparameters,
    Slots,
    StepInputs,
    TrainState,
)
from fedpace.client.engines.tensorflow import kernels
from fedpace.client.engines.tensorflow.graphs import Graphs, differentiate, shared, tensor
from fedpace.client.engines.tensorflow.text_graphs import TextGraphs
from fedpace.client.engines.tensorflow.xla import XlaTrainer, is_dense
from fedpace.common import environment
from fedpace.common.model.learning.checks import can_pad
from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.model.weights import Weights
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import EngineId, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest


def build_engine(name: str, learner: Learner, engine_id: EngineId) -> Engine:
    """Choose an engine by the model's layers. A choice by timing would not be repeatable."""
    if _has_gpu():
        return TensorFlowEngine(learner, engine_id)
    kernels.speed_up(learner.model)
    kernels.avoid_strided_pointwise(learner.model)
    kernels.avoid_single_convolutions(learner.model)
    is_built_in = not Plugin.named(name)
    if is_dense(learner.network, learner.model) and can_pad(learner, is_built_in):
        kernels.speed_up_narrow_dense(learner.model)
        # Inline, a `cond` in a custom loss or metric can deadlock.
        return XlaEngine(learner, engine_id, inline=is_built_in, autograph=False)
    has_custom_code = not is_built_in or bool(learner.objective)
    inline = (name == "softmax" or _has_any_length(learner)) and not has_custom_code
    return TensorFlowEngine(learner, engine_id, inline=inline, autograph=has_custom_code)


def _has_any_length(learner: Learner) -> bool:
    """Return whether a model is a text encoder, whose batches come in hundreds of shapes. oneDNN
    would keep megabytes of code for each, so it runs inline."""
    return bool(learner.pretrained and learner.text) and not _has_gpu()


def _shared(value: Any) -> Any:
    """Return an array as a tensor, in the same memory where its alignment allows."""
    if not isinstance(value, np.ndarray):
        return value
    return tensor(value) if _has_gpu() or value.ctypes.data % ALIGNMENT else shared(value)


@cache
def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


class TensorFlowEngine(KerasEngine):
    """An engine that runs ordinary TensorFlow graphs. Each thread trains in its own variables."""

    def __init__(
        self, learner: Learner, engine_id: EngineId, *, inline: bool = False, autograph: bool = True
    ) -> None:
        super().__init__(learner, engine_id)
        self.platform = f"{environment.cpu()}, TensorFlow {tf.__version__}"
        self.on_gpu = _has_gpu()
        self._thread_local = threading.local()
        # A pretrained model is large, and a node never needs its initial weights. So the first
        # thread to train takes over its variables.
        own = [variable.value for variable in learner.variables.trainable]
        self._spare = {"shared weights": own} if learner.pretrained else {}
        reads_tokens = _has_any_length(learner) and learner.schema.text_columns
        self.graphs = (TextGraphs if reads_tokens else Graphs)(learner, inline, autograph)

    def _tensor(self, array: NDArray[Any]) -> Any:
        return tensor(array)

    # These two are in the variables' own memory, since a pretrained base is large.
    def _arrays(self) -> Weights:
        return [np.asarray(tensor(variable.value)) for variable in self.learner.model.weights]

    def _own_frozen(self) -> list[Any]:
        return [tensor(variable.value) for variable in self.learner.variables.frozen]

    def _differentiate(self) -> Differentiate:
        return differentiate

    def _compiled_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            tensors = tf.nest.map_structure(_shared, arguments)
            shapes = tuple(each.shape for each in tf.nest.flatten(tensors) if each is not None)
            graph = self.graphs.traced((function, shapes), self._jit(function), lambda: tensors)
            result = graph(*tensors)
            # A GPU returns before it has finished.
            tf.test.experimental.sync_devices() if self.on_gpu else None
            return result

        return run

    def _jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def _batch_function(self, function: Callable[..., Any], inputs: Any) -> Callable[..., Any]:
        def in_loop(frozen: list[Any], batch: Any) -> Any:
            # Only the body of a loop goes without oneDNN's kernels when it runs inline.
            once = tf.range(tf.minimum(1, tf.size(tf.nest.flatten(batch)[0])))
            return tf.map_fn(
                lambda _: function(frozen, batch), once, fn_output_signature=tf.float32
            )[0]

        inline = _has_any_length(self.learner)
        graphs, traced = (
            Graphs(self.learner, inline, not self.learner.pretrained),
            in_loop if inline else function,
        )
        signature = (
            [tf.TensorSpec(v.shape, v.dtype) for v in self.learner.variables.frozen],
            keras.tree.map_structure(
                lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype), inputs
            ),
        )

        def run(frozen: list[Any], batch: Any) -> Any:
            typed = keras.tree.map_structure(lambda a, t: tf.cast(a, t.dtype), batch, inputs)
            return graphs.traced("prefix", traced, lambda: signature)(frozen, typed)

        return run

    def _shape_key(self, padding: Padding) -> object:
        return None

    def _trainer(self, args: TrainerArgs) -> LocalTrainer:
        spec, weights, samples, request, correction, anchor, previous = args
        values = self._training_values(weights, request)
        anchor_values = self._training_values(anchor, request).trainable if anchor else None
        slots = self._slots(
            spec, values.trainable, anchor_values, self._correction_terms(correction)
        )
        objective = self._objective_inputs(anchor or weights, samples, previous)
        hyper = tensor(Hyperparameters.vector(request))
        inputs = objective, values.frozen, self._tensors(samples), hyper
        state = values.state, self._initial_optimizer(spec)
        return _GraphTrainer(self.graphs, spec, slots, state, inputs)

    def _score(self, values: Values, batches: EvalBatches) -> NDArray[np.float64]:
        arrays = *batches.samples, batches.bounds
        return np.asarray(self.graphs.score(values, *self._tensors(arrays)))

    def _outputs(self, values: Values, x: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(self.graphs.outputs(values, tensor(x)))

    def _gradient(
        self, values: Values, batch: TrainingSamples, objective: ObjectiveInputs | None
    ) -> list[Any]:
        return list(self.graphs.gradient(values, self._tensors(batch), objective))

    def _slots(
        self, spec: StepSpec, start: list[Any], anchor: list[Any] | None, correction: list[Any]
    ) -> list[Slots]:
        unused, has_velocity = [None] * len(start), spec.momentum or spec.adam
        zeros = [tf.zeros_like(value) for value in start] if has_velocity else []
        model = "personal" if anchor else "shared"
        columns = (
            self._variables(f"{model} weights", start),
            (anchor or start) if spec.proximal else unused,
            correction if spec.correction else unused,
            self._variables(f"{model} velocities", zeros) if has_velocity else unused,
            self._variables(f"{model} squares", zeros) if spec.adam else unused,
        )
        return [Slots(*row) for row in zip(*columns, strict=True)]

    def _variables(self, name: str, values: list[Any]) -> list[Any]:
        """Return this thread's variables of that name, set to the values."""
        if not hasattr(self._thread_local, name):
            spare = self._spare.pop(name, None)
            setattr(self._thread_local, name, spare or [tf.Variable(value) for value in values])
        variables: list[Any] = getattr(self._thread_local, name)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value, read_value=False)
        return variables


class _GraphTrainer(LocalTrainer):
    """A trainer that updates variables in place, by `Graphs.steps`."""

    def __init__(
        self, graphs: Graphs, spec: StepSpec, slots: list[Slots], state: Any, inputs: Any
    ) -> None:
        self._graphs, self._spec, self._slots = graphs, spec, slots
        self._state, self._inputs = state, inputs
        self._done, self._loss_sum = 0, tensor(np.float64(0))

    @override
    def step(self, indices: NDArray[np.int64], sizes: NDArray[np.int64]) -> float:
        plan = [tensor(part.astype(np.int32)) for part in (indices, np.r_[0, sizes.cumsum()])]
        progress = tensor(np.int32(self._done)), self._loss_sum
        self._state, self._loss_sum = self._graphs.steps(
            self._spec, self._slots, self._state, *self._inputs, *plan, *progress
        )
        self._done += len(sizes)
        # A GPU returns before it has finished, and this waits for it.
        return float(self._loss_sum)

    @override
    def weights(self) -> Weights:
        trained = [slot.weight.value() for slot in self._slots]
        return list(map(np.asarray, self._graphs.learner.to_weights(trained, self._state[0])))


class XlaEngine(TensorFlowEngine):
    """An engine that trains dense models in an XLA loop, since their steps are too short to run op
    by op. It compiles once for each `StepSpec` and padded batch size, whatever the users' sizes."""

    _last_converted: tuple[Weights, list[Any]] = [], []

    def _training_values(self, weights: Weights, request: TrainRequest) -> Values:
        if self.learner.variables.state:
            return super()._training_values(weights, request)
        # A round's users share one copy of the weights, which no step writes to.
        if (last := self._last_converted)[0] is not weights:
            trainable = super()._training_values(weights, request).trainable
            self._last_converted = last = weights, trainable
        return Values(last[1], [], self._frozen)

    def _jit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *values: tf.function(function, jit_compile=True, autograph=False)(*values)

    def _shape_key(self, padding: Padding) -> object:
        return padding.rows

    def _trainer(self, args: TrainerArgs) -> LocalTrainer:
        spec, weights, samples, request, correction, anchor, _ = args
        values = self._training_values(weights, request)
        anchor_values = (self._training_values(anchor, request) if anchor else values).trainable
        inputs = StepInputs(
            tensor(Hyperparameters.vector(request)),
            anchor_values if spec.proximal else [],
            self._correction_terms(correction),
            values.frozen,
        )
        optimizer = self._initial_optimizer(spec)
        carry = TrainState.initial(spec, values.trainable, values.state, optimizer)
        return XlaTrainer(self.graphs, spec, carry, inputs, samples, request.padding.rows)
