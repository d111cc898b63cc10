"""A Keras model as pure functions of its weights, for any backend to differentiate and compile."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fedpace.common.data.schema import Schema
from fedpace.common.model.learning.compiled_metrics import CompiledMetrics
from fedpace.common.model.learning.compiled_optimizer import CompiledOptimizer
from fedpace.common.model.learning.traits import ModelProperties, in_call_order
from fedpace.common.model.partition import Frozen, Layer
from fedpace.common.model.weights import Trainable, Weights
from fedpace.common.objective import Batch

if TYPE_CHECKING:
    from fedpace.common.model.learning.custom_objective import CustomObjective


class Values(NamedTuple):
    trainable: list[Any]
    state: list[Any]
    """What a call may change: statistics, and the seeds of Dropout and the like."""
    frozen: list[Any]


class ObjectiveInputs(NamedTuple):
    """What an objective needs beside a batch: the global model, and the user's prepared values."""

    trainable: list[Any]
    state: list[Any]
    prepared: dict[str, Any]


class Assessment(NamedTuple):
    hits: Any
    losses: Any
    counters: Any
    """Of the compiled metrics, for the whole batch."""


class Learner:
    def __init__(
        self, model: Any, schema: Schema, traits: ModelProperties, metrics: CompiledMetrics
    ):
        self.model, self.schema, self.traits, self.metrics = model, schema, traits, metrics
        self.objective: CustomObjective | None = None
        self.optimizer = CompiledOptimizer.of(model)
        frozen = [model.weights[position] for position in traits.frozen]
        at_rest = {id(variable) for variable in frozen}
        live = [variable for variable in model.weights if id(variable) not in at_rest]
        self._positions = position = {id(variable): index for index, variable in enumerate(live)}
        state = [v for v in model.non_trainable_variables if id(v) not in at_rest]
        self.variables = Values(list(model.trainable_variables), state, frozen)
        shapes = {position[id(v)]: tuple(v.shape) for v in model.trainable_variables}
        self.trainable = Trainable(shapes, len(live))
        # None marks a seed: state of the model, but no weight of it.
        self._state_positions = [position.get(id(variable)) for variable in state]

    def split_weights(self) -> tuple[Weights, Frozen]:
        """The model's own, as the live ones and the rest."""
        weights = self.model.get_weights()
        frozen = Frozen.among(weights, self.traits.frozen)
        return frozen.live(weights), frozen

    @property
    def has_seeds(self) -> bool:
        return None in self._state_positions

    @property
    def has_statistics(self) -> bool:
        return any(position is not None for position in self._state_positions)

    def arrays(self, weights: Weights, seeds: np.random.Generator) -> tuple[Weights, Weights]:
        """The trainable values and the state that live weights stand for."""
        state = [
            seeds.integers(2**30, size=v.shape).astype(v.dtype) if index is None else weights[index]
            for index, v in zip(self._state_positions, self.variables.state, strict=True)
        ]
        return [weights[index] for index in self.trainable.positions], state

    def weights(self, trainable: list[Any], state: list[Any]) -> Weights:
        return list(map(np.asarray, self.in_order(trainable, state)))

    def in_order(self, trainable: list[Any], state: list[Any]) -> list[Any]:
        """As the live weights are, and so without the seeds."""
        positions = [*self.trainable.positions, *self._state_positions]
        placed = {i: v for i, v in zip(positions, trainable + state, strict=True) if i is not None}
        return [placed[index] for index in range(len(placed))]

    def loss(
        self,
        values: Values,
        x: Any,
        y: Any,
        training: bool,
        mask: Any = None,
        lesson: ObjectiveInputs | None = None,
        weights: Any = None,
    ) -> Any:
        """A batch's, with the penalties, and the state after it. Where `can_pad` says so, a mask
        leaves out the rows that it gives 0. With a lesson, the loss is the objective's. The
        weights multiply the samples' losses, whose sum is still divided by their number."""
        if lesson:
            assert self.objective and mask is None
            batch, penalties, state = self.batch(values, x, y, training, lesson, weights)
            return sum(penalties, self.objective.loss(batch)), state
        _, loss, penalties, state = self._forward(values, x, y, training, mask, weights)
        return sum(penalties, loss), state

    def batch(
        self,
        values: Values,
        x: Any,
        y: Any,
        training: bool,
        lesson: ObjectiveInputs,
        weights: Any = None,
    ) -> Any:
        """As an objective sees it, with the model's penalties and the state after it."""
        outputs, loss, penalties, state = self._forward(values, x, y, training, None, weights)
        given = partial(self.logits, Values(lesson.trainable, lesson.state, values.frozen), x)
        models, logits = (values.trainable, lesson.trainable), self.traits.head.logits(outputs)
        # Or subtracting them from the outputs would broadcast, and nothing would say so.
        y = y[:, None] if self.schema.task == "regression" else y
        batch = Batch(x, y, logits, loss, *models, lesson.prepared, weights, given)
        return batch, penalties, state

    def layers(self) -> list[Layer]:
        """In the order in which they finish."""
        every = in_call_order(self.model, self.schema)
        found = [
            Layer(
                layer.name,
                sorted(self._positions[id(v)] for v in layer.weights if id(v) in self._positions),
                is_leaf=bool(layer._trainable_variables or layer._non_trainable_variables),
                is_batchnorm=isinstance(layer, keras.layers.BatchNormalization),
            )
            for layer in every
        ]
        return [layer for layer in found if layer.positions]

    def logits(self, values: Values, x: Any) -> Any:
        with self._scope(values):
            return self.traits.head.logits(self.model(x, training=False))

    def assess(self, values: Values, x: Any, y: Any) -> Assessment:
        head, counted = self.traits.head, self.metrics.variables
        with self._scope(values, [(v, ops.zeros(v.shape, v.dtype)) for v in counted]) as scope:
            outputs = self.model(x, training=False)
            hits = ops.argmax(head.logits(outputs), axis=1) == ops.cast(y, "int32")
            if self.traits.loss == "default":
                losses = head.losses(y, outputs)
            else:
                losses = ops.ones_like(y, "float32") * self._own_loss(x, y, outputs, False)
            if counted:
                self.model.compute_metrics(x, self.traits.targets(y, self.schema.classes), outputs)
        parts = [ops.ravel(ops.cast(scope.get_current_value(v), "float32")) for v in counted]
        return Assessment(hits, losses, ops.concatenate(parts) if parts else ops.zeros((0,)))

    def constrained(self, position: int, value: Any) -> Any:
        """Takes a place among the trainable variables."""
        constraint = self.variables.trainable[position].constraint
        return constraint(value) if constraint and self.traits.constraints else value

    def _forward(
        self, values: Values, x: Any, y: Any, training: bool, mask: Any, weights: Any
    ) -> Any:
        with self._scope(values) as scope:
            outputs = self.model(x, training=training)
            if self.traits.loss != "default":
                loss = self._own_loss(x, y, outputs, training, mask, weights)
            else:
                losses = self.traits.head.losses(y, outputs)
                losses = losses if weights is None else losses * weights
                shares = None if mask is None else mask / ops.maximum(ops.sum(mask), 1)
                loss = ops.mean(losses) if shares is None else ops.sum(losses * shares)
            added = [] if self.traits.loss == "compute_loss" else self.model.losses
            penalties = [ops.cast(ops.sum(penalty), "float32") for penalty in added]
        return outputs, loss, penalties, [scope.get_current_value(v) for v in self.variables.state]

    def _own_loss(
        self, x: Any, y: Any, outputs: Any, training: bool, mask: Any = None, weights: Any = None
    ) -> Any:
        if mask is not None:
            # Keras divides a weighted loss by all rows, and not by the sum of their weights.
            mask = mask * (ops.cast(ops.size(mask), "float32") / ops.maximum(ops.sum(mask), 1))
            weights = mask if weights is None else mask * weights
        targets = self.traits.targets(y, self.schema.classes)
        loss = self.traits.own_loss(self.model, x, targets, outputs, training, weights)
        # Of a loss that is not reduced, `fit` descends the sum.
        return ops.sum(ops.cast(loss, "float32"))

    def _scope(self, values: Values, more: list[tuple[Any, Any]] | None = None) -> Any:
        groups = zip(self.variables, values, strict=True)
        pairs = [pair for group in groups for pair in zip(*group, strict=True)]
        return keras.StatelessScope(pairs + (more or []), collect_losses=True)
