"""The optimiser that a model was compiled with, as a pure function for any backend."""

import threading
from contextlib import suppress
from functools import cached_property
from typing import Any, Self

import keras
import numpy as np
from keras import ops
from keras.src.optimizers.base_optimizer import BaseOptimizer

from fedpace.common.model.global_model import ModelOptimizer
from fedpace.common.model.weights import Weights

# On TensorFlow, Keras replaces these with ones that need real variables.
_STATELESS = ["assign", "assign_add", "assign_sub", "stateless_apply", "_var_key"]
_STATELESS += ["_apply_weight_decay", "_backend_update_step", "_clip_by_norm"]
_Stateless = type(
    "Stateless", (keras.Optimizer,), {n: getattr(BaseOptimizer, n) for n in _STATELESS}
)
_PER_RUN = {
    "use_ema": "a moving average of the weights",
    "gradient_accumulation_steps": "accumulated gradients",
    "loss_scale_factor": "a loss_scale_factor",
}


class CompiledOptimizer:
    """Its variables start afresh for each user's training, as those of SGD and Adam do."""

    def __init__(self, given: Any, variables: list[Any]) -> None:
        self._given, self._trainable, self._building = given, variables, threading.Lock()

    @classmethod
    def of(cls, model: Any) -> Self | None:
        if (optimizer := getattr(model, "optimizer", None)) is None:
            return None
        # The step scales the loss itself.
        return cls(
            getattr(optimizer, "inner_optimizer", optimizer), list(model.trainable_variables)
        )

    def describe(self) -> ModelOptimizer:
        given, name = self._given, type(self._given).__name__
        obstacles = [what for key, what in _PER_RUN.items() if getattr(given, key, None)]
        if isinstance(given, keras.optimizers.MultiOptimizer):
            return ModelOptimizer(name, None, None, ["several optimisers in it"])
        if not isinstance(given._learning_rate, keras.Variable):
            return ModelOptimizer(name, None, None, ["a schedule for its rate", *obstacles])
        obstacles += ["variables that start from the weights"] * self._copies_weights()
        # By way of text, or float32's 0.001 would become 0.0010000000474974513.
        lr = float(str(ops.convert_to_numpy(given.learning_rate)))
        extras = ("nesterov", "weight_decay", "clipnorm", "clipvalue", "global_clipnorm")
        is_plain = type(given) is keras.optimizers.SGD and not any(
            getattr(given, k) for k in extras
        )
        return ModelOptimizer(name, lr, given.momentum if is_plain else None, obstacles)

    def initial_values(self) -> Weights:
        """Call it before any step is compiled, since it makes variables."""
        with self._building:
            return self._built[1]

    def apply(
        self, weights: list[Any], gradients: list[Any], variables: list[Any], lr: Any
    ) -> tuple[list[Any], list[Any]]:
        """The weights and its own variables after a step."""
        optimizer = self._built[0]
        pairs = zip(optimizer.variables, variables, strict=True)
        given = [lr if variable is optimizer._learning_rate else value for variable, value in pairs]
        weights, variables = optimizer.stateless_apply(given, gradients, weights)
        return list(weights), list(variables)

    def _copies_weights(self) -> bool:
        """As a schedule-free one does. They would be those of round 1 in every round."""
        # One that cannot be copied fails later, and only if the run uses it.
        with suppress(Exception):
            probe = self._copy()
            probe.build([keras.Variable(np.arange(4.0).reshape(2, 2), dtype="float32")])
            return any(np.ptp(ops.convert_to_numpy(variable)) for variable in probe.variables)
        return False

    def _copy(self) -> Any:
        kind = type(self._given)
        stateless: Any = type(kind.__name__, (kind, _Stateless), {})
        fresh = stateless.from_config(self._given.get_config())
        # A subclass may leave its own settings out of its config.
        for name, value in vars(self._given).items():
            if isinstance(value, int | float) and not name.startswith(("_", "built")):
                setattr(fresh, name, value)
        return fresh

    @cached_property
    def _built(self) -> tuple[Any, Weights]:
        fresh = self._copy()
        spared = list(filter(self._given._is_excluded_from_weight_decay, self._trainable))
        fresh.exclude_from_weight_decay(var_list=spared)
        fresh.build(self._trainable)
        return fresh, [ops.convert_to_numpy(variable) for variable in fresh.variables]
