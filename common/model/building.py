"""Building a Keras model, built in or from a user's file, and finding out how it learns."""

import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from common.data.schema import Schema
from common.errors import InputError
from common.model.architectures import ARCHITECTURES
from common.model.backends import load_backend
from common.model.identity import check_kind
from common.model.jax_setup import refusing_tensorflow
from common.objective import ObjectiveFile
from common.own_code import OwnCode, blaming
from common.protocol.models import EngineId
from common.seeding import stream

if TYPE_CHECKING:
    from common.model.learning.learner import Learner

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

    from common.model.learning.compiled_metrics import CompiledMetrics
    from common.model.learning.heads import Head
    from common.model.learning.learner import Learner
    from common.model.learning.normalization import over_batch_alone
    from common.model.learning.traits import Traits, examine

    # Keras's own layers draw from Python's generator alone, and seeding TensorFlow's would make it
    # set up all of its kernels again.
    set_seed = random.seed if name in ARCHITECTURES else keras.utils.set_random_seed
    set_seed(int(stream(seed, "model").integers(2**31)))
    build, traits, metrics = _builder(name), Traits(Head.plain(schema)), CompiledMetrics()
    place = keras.device(device) if device else nullcontext()
    with place, blaming(f"The model {name} fails on {schema}", name, sparing=(InputError,)):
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
        from common.model.learning.own_objective import OwnObjective

        learner.objective = OwnObjective(objective, schema.classes)
        with keras.device(device) if device else nullcontext():
            learner.objective.try_out(learner)
    return learner


def _builder(name: str) -> Callable[[Schema], Any]:
    if not (code := OwnCode.named(name)):
        return ARCHITECTURES[name].build
    if not code.member:
        from common.model.learning.loading import load_whole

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
