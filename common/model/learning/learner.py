"""A Keras model as pure functions of its weights, for any backend to differentiate and compile."""

from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.model.learning import wiring
from fedpace.common.model.learning.compiled_metrics import CompiledMetrics
from fedpace.common.model.learning.compiled_optimizer import CompiledOptimizer
from fedpace.common.model.learning.custom_objective import CustomObjective
from fedpace.common.model.learning.heads import Head
from fedpace.common.model.learning.probing import layers_in_call_order
from fedpace.common.model.learning.properties import ModelProperties
from fedpace.common.model.partition import Frozen, Layer
from fedpace.common.model.submodel import Structure
from fedpace.common.model.text import TextEncoder
from fedpace.common.model.weights import Trainable, Weights
from fedpace.common.objective import Batch


class Values(NamedTuple):
    """A value for each of a model's variables, in three groups."""

    trainable: list[Any]
    state: list[Any]
    """What a call may change: statistics, and the seeds of Dropout and the like."""
    frozen: list[Any]


class Minibatch(NamedTuple):
    """The tensors of one step."""

    x: Any
    y: Any
    weights: Any = None
    """These multiply the samples' losses, whose sum is still divided by their number."""
    mask: Any = None
    """0 for each row of padding. Only a model that passes `can_pad` may be given one."""


class ObjectiveInputs(NamedTuple):
    """What an objective needs beside a batch: the global model, and the user's prepared values."""

    trainable: list[Any]
    state: list[Any]
    prepared: dict[str, Any]
    previous: tuple[list[Any], list[Any]] | None = None
    """The trainable values and the state of the user's previous model, if the objective wants
    it."""


class Learner:
    """A Keras model with stateless functions for its loss, logits and metrics.

    Its `Weights` are the non-frozen ones, in the order of `model.weights`.
    """

    def __init__(
        self, model: Any, schema: Schema, properties: ModelProperties, metrics: CompiledMetrics
    ) -> None:
        self.model, self.schema, self.properties, self.metrics = model, schema, properties, metrics
        self.network = model
        """The part of the model that is called on samples of the schema. It lacks any frozen prefix
        that a node has applied beforehand."""
        self.text: TextEncoder | None = None
        """What turns a dataset's free text into the model's inputs, if it has any."""
        self.pretrained: Any = None
        """The `PretrainedModel` that made the model, if one did."""
        self.objective: CustomObjective | None = None
        self.structure: Structure | None = None
        """How the full model was cut, if this is a sub-model."""
        self.optimizer = CompiledOptimizer.of(model)
        frozen = [model.weights[position] for position in properties.frozen]
        frozen_ids = {id(variable) for variable in frozen}
        non_frozen = [variable for variable in model.weights if id(variable) not in frozen_ids]
        self._positions = {id(variable): index for index, variable in enumerate(non_frozen)}
        state = [v for v in model.non_trainable_variables if id(v) not in frozen_ids]
        self.variables = Values(list(model.trainable_variables), state, frozen)
        shapes = {self._positions[id(v)]: tuple(v.shape) for v in model.trainable_variables}
        self.trainable = Trainable(shapes, len(non_frozen))
        # None marks a seed, which is state but not a weight.
        self._state_positions = [self._positions.get(id(variable)) for variable in state]

    @property
    def has_seeds(self) -> bool:
        """Whether the model has random layers, such as Dropout."""
        return None in self._state_positions

    @property
    def has_statistics(self) -> bool:
        """Whether a call updates non-trainable weights, as BatchNorm does."""
        return any(position is not None for position in self._state_positions)

    def split_weights(self, weights: Weights | None = None) -> tuple[Weights, Frozen]:
        """Return the non-frozen and the frozen weights, by default of the model as it is now."""
        weights = self.model.get_weights() if weights is None else weights
        frozen = Frozen.among(weights, self.properties.frozen)
        return frozen.non_frozen(weights), frozen

    def from_weights(self, weights: Weights, rng: np.random.Generator) -> tuple[Weights, Weights]:
        """Split weights into the trainable values and the state, drawing the seeds from `rng`."""
        state = [
            rng.integers(2**30, size=v.shape).astype(v.dtype) if index is None else weights[index]
            for index, v in zip(self._state_positions, self.variables.state, strict=True)
        ]
        return [weights[index] for index in self.trainable.positions], state

    def to_weights(self, trainable: list[Any], state: list[Any]) -> list[Any]:
        """Undo `from_weights`, dropping the seeds. Tensors stay on their device."""
        positions = [*self.trainable.positions, *self._state_positions]
        by_position = dict(zip(positions, trainable + state, strict=True))
        return [by_position[index] for index in range(self.trainable.count)]

    def layers(self) -> list[Layer]:
        """Return the layers that have non-frozen weights, in the order in which they finish."""
        layers = [
            Layer(
                layer.name,
                sorted(self._positions[id(v)] for v in layer.weights if id(v) in self._positions),
                is_leaf=bool(layer._trainable_variables or layer._non_trainable_variables),
                is_batchnorm=isinstance(layer, keras.layers.BatchNormalization),
            )
            for layer in layers_in_call_order(self.model, self.schema)
        ]
        return [layer for layer in layers if layer.positions]

    def loss(
        self,
        values: Values,
        batch: Minibatch,
        training: bool,
        objective_inputs: ObjectiveInputs | None = None,
    ) -> Any:
        """Return a batch's loss, penalties included, and the model's state after the batch. With
        `objective_inputs`, the loss is the custom objective's."""
        if objective_inputs:
            assert self.objective and batch.mask is None
            view, penalties, state = self.objective_batch(values, batch, training, objective_inputs)
            return sum(penalties, self.objective.loss(view)), state
        _, loss, penalties, state = self._forward(values, batch, training)
        return sum(penalties, loss), state

    def objective_batch(
        self, values: Values, batch: Minibatch, training: bool, inputs: ObjectiveInputs
    ) -> Any:
        """Return the `Batch` that an objective gets, the model's penalties and its next state."""
        outputs, loss, penalties, state = self._forward(values, batch, training)
        global_model = Values(inputs.trainable, inputs.state, values.frozen)
        models = {"local": values, "global": global_model}
        if inputs.previous:
            models["previous"] = Values(*inputs.previous, values.frozen)

        def features(layer: str | float, model: str) -> Any:
            assert self.objective
            if model not in models:
                raise ValueError(
                    f"batch.features has no model {model!r}. It has 'local', 'global', and "
                    "'previous' if the class sets `wants_previous = True`"
                )
            call = partial(self.call, batch.x, training=training and model == "local")
            with self._scope(models[model]):
                return self.objective.layers.during(layer, call)

        view = Batch(
            x=batch.x,
            # A column, or subtracting the targets from the outputs would silently broadcast.
            y=batch.y[:, None] if self.properties.head is Head.VALUE else batch.y,
            logits=self.properties.head.logits(self._joined(outputs)),
            usual_loss=loss,
            weights=values.trainable,
            global_weights=inputs.trainable,
            prepared=inputs.prepared,
            sample_weight=batch.weights,
            previous_weights=inputs.previous[0] if inputs.previous else None,
            _features=features,
            _global_logits=partial(self.logits, global_model, batch.x),
        )
        return view, penalties, state

    def logits(self, values: Values, x: Any) -> Any:
        """Return the logits in inference mode, or in regression the predicted values."""
        with self._scope(values):
            return self.properties.head.logits(self._joined(self.call(x, training=False)))

    def evaluate(self, values: Values, x: Any, y: Any) -> Any:
        """Return which samples are predicted correctly, each sample's loss, and the compiled
        metrics' counters for the whole batch."""
        head, counters = self.properties.head, self.metrics.variables
        with self._scope(values, [(v, ops.zeros(v.shape, v.dtype)) for v in counters]) as scope:
            outputs = self.call(x, training=False)
            if several := self.schema.label_shape:
                correct = ops.zeros_like(y[(slice(None), *[0] * len(several))], "bool")
            else:
                logits = head.logits(self._joined(outputs))
                correct = ops.argmax(logits, axis=1) == ops.cast(y, "int32")
            if self.properties.loss == "default":
                losses = head.losses(y, self._joined(outputs))
            else:
                batch_loss = self._custom_loss(Minibatch(x, y), outputs, False)
                losses = ops.ones_like(correct, "float32") * batch_loss
            if counters:
                self.properties.update_metrics(self.model, self.schema, x, y, outputs)
        parts = [ops.ravel(ops.cast(scope.get_current_value(v), "float32")) for v in counters]
        return correct, losses, ops.concatenate(parts) if parts else ops.zeros((0,))

    def constrain(self, index: int, value: Any) -> Any:
        """Apply the constraint of the trainable variable at `index`, if it has one."""
        constraint = self.variables.trainable[index].constraint
        return constraint(value) if constraint else value

    def call(self, x: Any, training: bool) -> Any:
        """Return the model's own outputs for a batch of the schema's features."""
        return wiring.call(self.network, self.schema, x, training=training)

    def _joined(self, outputs: Any) -> Any:
        return wiring.joined(self.model, self.schema, outputs)

    def _forward(self, values: Values, batch: Minibatch, training: bool) -> Any:
        x, y, weights, mask = batch
        with self._scope(values) as scope:
            outputs = self.call(x, training=training)
            if self.properties.loss != "default":
                loss = self._custom_loss(batch, outputs, training)
            else:
                losses = self.properties.head.losses(y, self._joined(outputs))
                losses = losses if weights is None else losses * weights
                shares = None if mask is None else mask / ops.maximum(ops.sum(mask), 1)
                loss = ops.mean(losses) if shares is None else ops.sum(losses * shares)
            added = [] if self.properties.loss == "compute_loss" else self.model.losses
            penalties = [ops.cast(ops.sum(penalty), "float32") for penalty in added]
        return outputs, loss, penalties, [scope.get_current_value(v) for v in self.variables.state]

    def _custom_loss(self, batch: Minibatch, outputs: Any, training: bool) -> Any:
        _, _, weights, mask = batch
        if mask is not None:
            # Keras divides a weighted loss by the number of rows, not by the sum of their weights.
            mask = mask * (ops.cast(ops.size(mask), "float32") / ops.maximum(ops.sum(mask), 1))
            weights = mask if weights is None else mask * weights
        loss = self.properties.custom_loss(
            self.model, self.schema, batch, outputs, training, weights
        )
        # `fit` minimises the sum of a loss that is not reduced.
        return ops.sum(ops.cast(loss, "float32"))

    def _scope(self, values: Values, extra: list[tuple[Any, Any]] | None = None) -> Any:
        groups = zip(self.variables, values, strict=True)
        pairs = [pair for group in groups for pair in zip(*group, strict=True)]
        return keras.StatelessScope(pairs + (extra or []), collect_losses=True)
