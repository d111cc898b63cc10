"""A Keras model as the server's `GlobalModel`."""

import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.backends import load_backend, refusing_tensorflow
from fedpace.common.model.global_model import MODEL_FILE, WEIGHTS_FILE, BuildOptions
from fedpace.common.model.identity import check_kind
from fedpace.common.model.partition import Layer
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import Plugin, wrap_user_errors
from fedpace.common.protocol.messages import EngineId
from fedpace.common.seeding import stream


class KerasModel:
    def __init__(self, blueprint: BuildOptions) -> None:
        name, schema, config = blueprint.name, blueprint.schema, blueprint.config
        given = config.train.objective
        objective = ObjectiveFile(given, config.train.options) if given else None
        learner = build_learner(name, schema, config.seed, blueprint.engine, "cpu", objective)
        self._name, self._learner, self.model = name, learner, learner.model
        self.trainable, self.metrics = learner.trainable, learner.metrics.described
        self.outputs = learner.traits.head.name.lower()
        self.optimizer = learner.optimizer.describe() if learner.optimizer else None
        self.needs_large_batches = learner.traits.needs_large_batches
        self.has_custom_loss = learner.traits.loss != "default"
        self.warnings, self.file_name = list(learner.metrics.warnings), MODEL_FILE
        self.objective = learner.objective.made if learner.objective else None
        if learner.objective:
            self.warnings += learner.objective.warnings(self.has_custom_loss)
        if config.model.weights:
            from fedpace.common.model.learning.loading import start_from

            self.warnings += start_from(config.model.weights, self.model, schema)
        if name not in ARCHITECTURES:
            with wrap_user_errors(
                f"The model {name} fails on {schema}", name, sparing=(InputError,)
            ):
                self._look_over(blueprint)
        self._initial, self.frozen = learner.split_weights()

    @cached_property
    def layers(self) -> list[Layer]:
        return self._learner.layers()

    def initial_weights(self) -> Weights:
        return self._initial

    def metric_values(self, counters: Vector) -> dict[str, float]:
        with wrap_user_errors(f"The metrics of {self._name} fail", self._name, RunError):
            return self._learner.metrics.values(counters)

    def save(self, weights: Weights, path: Path) -> None:
        with wrap_user_errors(
            f"The model {self._name} cannot be saved", self._name, RunError, (OSError,)
        ):
            self.model.set_weights(self.frozen.whole(weights))
            (self.model.save if self.file_name == MODEL_FILE else self.model.save_weights)(path)

    def _look_over(self, blueprint: BuildOptions) -> None:
        import keras

        from fedpace.common.model.learning.checks import obstacles

        for obstacle in obstacles(self.model, self._learner.traits, blueprint.schema):
            # A run that began with it goes on.
            if blueprint.engine.arithmetic > 3:
                raise InputError(f"The model {self._name} cannot be trained as it is. {obstacle}")
            self.warnings.append(obstacle)
        if blueprint.engine.arithmetic == 1:
            self.warnings.append(
                "The run began with an earlier release and goes on as it began: outputs count as "
                "logits, and a model's own loss, constraints and metrics are not used."
            )
        # The saved model then names no optimiser, whose variables no run keeps, and opens without
        # the code of its loss and metrics.
        self.model.optimizer, self.model.compiled = None, False
        for layer in self.model._flatten_layers():
            # `tf.nn.softmax` is saved under a name that Keras cannot load.
            if getattr(getattr(layer, "activation", None), "__name__", None) == "softmax_v2":
                layer.activation = keras.activations.softmax
        try:
            keras.saving.serialize_keras_object(self.model)
        except Exception:
            self.file_name = WEIGHTS_FILE
            self.warnings.append(
                f"Keras cannot save the model {self._name} whole without a get_config, so the run "
                f"saves {WEIGHTS_FILE}, for load_weights."
            )


if TYPE_CHECKING:
    from fedpace.common.model.learning.learner import Learner

# Keras seeds its initialisers from the process's global generators.
_building = threading.Lock()


def build_learner(
    name: str,
    schema: Schema,
    seed: int,
    engine: EngineId,
    device: str | None = None,
    objective: ObjectiveFile | None = None,
) -> "Learner":
    check_kind(name, schema)
    load_backend("jax" if engine.name == "jax" else "tensorflow")
    # Keras keeps the dtype policy and the numbers in its names for each thread. In a new one,
    # nothing that an earlier model's file set can reach this model.
    with _building:
        fresh, callers_state = ThreadPoolExecutor(1), (random.getstate(), np.random.get_state())
        try:
            with refusing_tensorflow() if engine.name == "jax" else nullcontext():
                return fresh.submit(
                    _learner, name, schema, seed, engine, device, objective
                ).result()
        finally:
            fresh.shutdown(wait=False)
            random.setstate(callers_state[0])
            np.random.set_state(callers_state[1])


def _learner(
    name: str,
    schema: Schema,
    seed: int,
    engine: EngineId,
    device: str | None,
    objective: ObjectiveFile | None,
) -> "Learner":
    import keras

    from fedpace.common.model.learning.compiled_metrics import CompiledMetrics
    from fedpace.common.model.learning.heads import Head
    from fedpace.common.model.learning.learner import Learner
    from fedpace.common.model.learning.normalization import over_batch_alone
    from fedpace.common.model.learning.traits import ModelProperties, examine

    # Keras's own layers draw from Python's generator alone, and seeding TensorFlow's would make it
    # set up all of its kernels again.
    set_seed = random.seed if name in ARCHITECTURES else keras.utils.set_random_seed
    set_seed(int(stream(seed, "model").integers(2**31)))
    build, traits, metrics = _builder(name), ModelProperties(Head.plain(schema)), CompiledMetrics()
    place = keras.device(device) if device else nullcontext()
    with (
        place,
        wrap_user_errors(f"The model {name} fails on {schema}", name, sparing=(InputError,)),
    ):
        model = build(schema)
        if name not in ARCHITECTURES:
            if engine.arithmetic > 3 and getattr(model, "preprocessor", None) is not None:
                raise InputError(
                    f"The model {name} has a preprocessor, which only its own `fit` would apply. "
                    "Build it with preprocessor=None, and put the preprocessing in front as layers."
                )
            _check_inputs(name, model, schema)
            if engine.arithmetic > 1:
                traits = examine(name, model, schema)
                metrics = CompiledMetrics.of(model, traits, schema)
            if engine.arithmetic > 3:
                traits = replace(traits, needs_large_batches=bool(over_batch_alone(model)))
    learner = Learner(model, schema, traits, metrics)
    if objective:
        from fedpace.common.model.learning.custom_objective import CustomObjective

        learner.objective = CustomObjective(objective, schema.classes)
        with keras.device(device) if device else nullcontext():
            learner.objective.try_out(learner)
    return learner


def _builder(name: str) -> Callable[[Schema], Any]:
    if not (code := Plugin.named(name)):
        return ARCHITECTURES[name].build
    if not code.member:
        from fedpace.common.model.learning.loading import load_whole

        return partial(load_whole, code.file)
    if (function := code.load("model")) is None:
        raise InputError(f"{code.file} has no function {code.member}(input_shape, num_classes).")
    return lambda schema: function(schema.input_shape, schema.classes)


def _check_inputs(name: str, model: Any, schema: Schema) -> None:
    """The call also makes the weights of a model that waits to see its inputs."""
    import keras

    if not isinstance(model, keras.Model):
        raise InputError(f"{name} must return a Keras model, not {type(model).__name__}.")
    if (count := len(getattr(model, "inputs", None) or [])) > 1:
        raise InputError(
            f"The model {name} has {count} inputs, and fedpace needs one. Take one input of shape "
            f"{schema.input_shape}, and slice it inside the model."
        )
    model(np.zeros((2, *schema.input_shape), schema.input_dtype))
