"""Building an engine and trying it out, before any user's clock runs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedpace.client.data import StackedSamples
from fedpace.client.engines.base import Engine, EngineMaker
from fedpace.client.training import train
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.weights import Layout, Weights, layout, sha256
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.messages import EngineId, ModelSpec, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.seeding import stream


@dataclass(frozen=True)
class WarmEngine:
    engine: Engine
    model_name: str
    arithmetic: str
    repeatable: bool
    keeps_statistics: bool
    layout: Layout


def warm_up(
    make_engine: EngineMaker,
    name: str,
    schema: Schema,
    wanted: EngineId,
    objective: ObjectiveFile | None,
) -> WarmEngine:
    """Take the same step twice. That readies the engine, shows up a layer with unseeded
    randomness, and gives a digest by which to compare nodes' arithmetic."""
    engine, rng = make_engine(name, schema, wanted, objective), stream(0, "trial")
    # Values in [0, 1) are valid pixels, features and, rounded down, tokens.
    x = rng.random((8, *schema.input_shape)).astype(schema.input_dtype)
    samples = Samples(
        x, rng.integers(schema.classes, size=8, dtype=np.int32).astype(schema.target_dtype)
    )
    task = TrainRequest.trial(StepSpec(), Padding())
    by = f" by {objective.name}, which must keep to keras.ops" if objective else ""
    with wrap_user_errors(f"The model {name} cannot train on {schema}{by}", name):
        weights = engine.trial_weights()
        first, second = (train(engine, weights, samples, task)[0] for _ in range(2))
        engine.score(weights, [samples])
    others = engine.trainable.others
    return WarmEngine(
        engine,
        name,
        arithmetic=sha256(first)[:16],
        repeatable=sha256(first) == sha256(second),
        keeps_statistics=sha256(others(first)) != sha256(others(weights)),
        layout=layout(weights),
    )


_warm: dict[object, WarmEngine] = {}
# Only the latest, since each holds a copy of most of a model.
_refrozen: dict[object, Engine] = {}
# Likewise, as each may fill much of a device.
_stocks: dict[object, StackedSamples | None] = {}
_lock = threading.Lock()


def warm_engine(
    make: EngineMaker,
    use: ModelSpec,
    schema: Schema,
    allowed: Callable[[], tuple[str, ObjectiveFile | None]],
) -> WarmEngine:
    key = make, use.id, use.engine, use.objective, use.imports_sha256, schema
    with _lock:
        if key not in _warm:
            name, objective = allowed()
            _warm[key] = warm_up(make, name, schema, use.engine, objective)
        return _warm[key]


def with_frozen(engine: Engine, sha256: str | None, arrays: Weights) -> Engine:
    """The arrays are needed only the first time."""
    if sha256 == engine.frozen_sha256:
        return engine
    with _lock:
        if (engine, sha256) not in _refrozen:
            if not (arrays and sha256):
                raise InputError("The node lacks the frozen weights of the server's model.")
            _refrozen.clear()
            _refrozen[engine, sha256] = engine.with_frozen(arrays, sha256)
        return _refrozen[engine, sha256]


def stock(key: object, make: Callable[[], StackedSamples | None]) -> StackedSamples | None:
    with _lock:
        if key not in _stocks:
            _stocks.clear()
            _stocks[key] = make()
        return _stocks[key]
