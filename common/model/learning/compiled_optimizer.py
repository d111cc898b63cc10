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
_UNSUPPORTED = {
    "use_ema": "a moving average of the weights",
    "gradient_accumulation_steps": "accumulated gradients",
    "loss_scale_factor": "a loss_scale_factor",
}


class CompiledOptimizer:
    """A stateless copy of a model's optimiser. Its variables are reset for each user's training."""

    def __init__(self, optimizer: Any, variables: list[Any]) -> None:
        self._original, self._trainable, self._lock = optimizer, variables, threading.Lock()

    @classmethod
    def of(cls, model: Any) -> Self | None:
        """Wrap the model's optimiser, or return None if it has none."""
        if (optimizer := getattr(model, "optimizer", None)) is None:
            return None
        # The step scales the loss itself.
        return cls(
            getattr(optimizer, "inner_optimizer", optimizer), list(model.trainable_variables)
        )

    def describe(self) -> ModelOptimizer:
        """Summarise the optimiser for the server, with any features that a run cannot support."""
        optimizer, name = self._original, type(self._original).__name__
        unsupported = [what for key, what in _UNSUPPORTED.items() if getattr(optimizer, key, None)]
        if isinstance(optimizer, keras.optimizers.MultiOptimizer):
            return ModelOptimizer(name, None, None, ["several optimisers in it"])
        if not isinstance(optimizer._learning_rate, keras.Variable):
            return ModelOptimizer(name, None, None, ["a schedule for its rate", *unsupported])
        unsupported += ["variables that start from the weights"] * self._copies_weights()
        # Parsed from text, or float32's 0.001 would become 0.0010000000474974513.
        lr = float(str(ops.convert_to_numpy(optimizer.learning_rate)))
        extras = ("nesterov", "weight_decay", "clipnorm", "clipvalue", "global_clipnorm")
        is_sgd = type(optimizer) is keras.optimizers.SGD
        is_plain = is_sgd and not any(getattr(optimizer, key) for key in extras)
        return ModelOptimizer(name, lr, optimizer.momentum if is_plain else None, unsupported)

    def initial_values(self) -> Weights:
        """Return its variables' initial values. It creates them, so call it before tracing."""
        with self._lock:
            return self._built[1]

    def apply(
        self, weights: list[Any], gradients: list[Any], variables: list[Any], lr: Any
    ) -> tuple[list[Any], list[Any]]:
        """Return the weights and the optimiser's variables after one step."""
        optimizer = self._built[0]
        pairs = zip(optimizer.variables, variables, strict=True)
        state = [lr if variable is optimizer._learning_rate else value for variable, value in pairs]
        weights, variables = optimizer.stateless_apply(state, gradients, weights)
        return list(weights), list(variables)

    def _copies_weights(self) -> bool:
        """Return whether its variables start as copies of the weights, as in a schedule-free
        optimiser. They would be the weights of round 1 in every round."""
        # One that cannot be copied fails later, and only if the run uses it.
        with suppress(Exception):
            probe = self._copy()
            probe.build([keras.Variable(np.arange(4.0).reshape(2, 2), dtype="float32")])
            return any(np.ptp(ops.convert_to_numpy(variable)) for variable in probe.variables)
        return False

    def _copy(self) -> Any:
        kind = type(self._original)
        stateless: Any = type(kind.__name__, (kind, _Stateless), {})
        copy = stateless.from_config(self._original.get_config())
        # A subclass may leave its own settings out of its config.
        for name, value in vars(self._original).items():
            if isinstance(value, int | float) and not name.startswith(("_", "built")):
                setattr(copy, name, value)
        return copy

    @cached_property
    def _built(self) -> tuple[Any, Weights]:
        copy = self._copy()
        excluded = list(filter(self._original._is_excluded_from_weight_decay, self._trainable))
        copy.exclude_from_weight_decay(var_list=excluded)
        copy.build(self._trainable)
        return copy, [ops.convert_to_numpy(variable) for variable in copy.variables]
