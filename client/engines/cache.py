"""Building an engine and trying it before any user's clock runs, once for each process."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fedpace.client.data import StackedSamples
from fedpace.client.encoding import short_texts
from fedpace.client.engines.base import Engine, EngineMaker
from fedpace.client.policy import AllowedCode, SitePolicy
from fedpace.client.training import train
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.model.weights import Layout, Weights, layout, sha256
from fedpace.common.parts import CUSTOM_CLIENT_PART, ClientPart
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.messages import ModelSpec, Padding, StepSpec
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.seeding import stream


@dataclass(frozen=True)
class WarmEngine:
    """An engine that has taken a trial step, with what that showed and the run's custom code."""

    engine: Engine
    code: AllowedCode
    part: ClientPart | None
    numerics_digest: str
    repeatable: bool
    keeps_statistics: bool
    layout: Layout


class EngineCache:
    """Compiled engines and data on the device, which any number of nodes and threads may share."""

    def __init__(self, keeps_one_model: bool = False) -> None:
        """A node that serves run after run `keeps_one_model`, so that its memory stays flat."""
        self._keeps_one_model = keeps_one_model
        self._warm: dict[tuple[object, float], WarmEngine] = {}
        # Only the latest of these two is kept, since each may fill much of the memory.
        self._with_frozen: dict[tuple[Engine, str | None], Engine] = {}
        self.stacked: dict[object, StackedSamples | None] = {}
        self._lock = threading.Lock()

    def warm_engine(
        self,
        make: EngineMaker,
        spec: ModelSpec,
        schema: Schema,
        policy: SitePolicy,
        is_new_run: bool,
    ) -> WarmEngine:
        """Return the engine for a model, and build it the first time if the policy allows. A new
        run gets a new client part, as it would in a new process."""
        code = spec.id, spec.options, spec.objective, spec.part, spec.imports_sha256
        key = (model := (make, code, spec.engine, schema)), spec.width
        with self._lock:
            if self._keeps_one_model and any(other != model for other, _ in self._warm):
                self._warm, self._with_frozen = {}, {}
            if key not in self._warm:
                self._warm[key] = _warm_up(make, spec, schema, policy.allow_code(spec))
            elif is_new_run and (old := self._warm[key].part):
                (part := type(old)()).options = old.options
                self._warm[key] = replace(self._warm[key], part=part)
            return self._warm[key]

    def with_frozen(self, engine: Engine, digest: str | None, arrays: Weights) -> Engine:
        """Return the engine with those frozen weights, whose arrays are needed only once."""
        if digest == engine.frozen_sha256:
            return engine
        with self._lock:
            if (engine, digest) not in self._with_frozen:
                if not (arrays and digest):
                    raise InputError(
                        "The node lacks the frozen weights of the server's model. Restart it."
                    )
                # A model's widths have the same frozen weights.
                self._with_frozen = {k: v for k, v in self._with_frozen.items() if k[1] == digest}
                self._with_frozen[engine, digest] = engine.with_frozen(arrays, digest)
            return self._with_frozen[engine, digest]

    def stacked_samples(
        self, key: object, make: Callable[[], StackedSamples | None]
    ) -> StackedSamples | None:
        """Return all users' samples on the device, or None if they do not fit."""
        with self._lock:
            if key not in self.stacked:
                self.stacked.clear()
                self.stacked[key] = make()
            return self.stacked[key]


# Flower may make a new node for each message, and simulated nodes share their processes.
PROCESS_CACHE = EngineCache()


def _warm_up(make: EngineMaker, spec: ModelSpec, schema: Schema, code: AllowedCode) -> WarmEngine:
    """Take the same step twice. That compiles the engine, reveals unseeded randomness, and gives a
    digest by which to compare nodes' numerics."""
    name, objective = code.model, code.objective
    engine, rng = (
        make(name, schema, spec.engine, objective, spec.width, spec.options),
        stream(0, "trial"),
    )
    # Values in [0, 1) are valid pixels, features and, rounded down, tokens.
    taken = engine.encoder.schema if engine.encoder else schema
    x = short_texts(rng.random((8, *taken.input_shape)).astype(taken.input_dtype), engine.encoder)
    answers = 2 if schema.task == "multilabel" else schema.classes
    y = rng.integers(answers, size=(8, *schema.label_shape), dtype=np.int32).astype(
        schema.target_dtype
    )
    samples, task = Samples(x, y), TrainRequest.trial(StepSpec(), Padding())
    by = f" by {objective.name}, which must keep to keras.ops" if objective else ""

    def digests(weights: Weights) -> tuple[str, str]:
        return sha256(weights), sha256(engine.trainable.others(weights))

    with wrap_user_errors(f"The model {name} cannot train on {schema}{by}", name):
        weights = engine.trial_weights()
        # Only digests are kept, since a model may be large.
        (first, others), (second, _) = (
            digests(train(engine, weights, samples, task)[0]) for _ in range(2)
        )
        engine.score(weights, [samples])
    part = None
    if code.part and spec.part:
        part = CUSTOM_CLIENT_PART.load(code.part)
        part.options = dict(spec.part.options)
    return WarmEngine(
        engine,
        code,
        part,
        numerics_digest=first[:16],
        repeatable=first == second,
        keeps_statistics=others != sha256(engine.trainable.others(weights)),
        layout=layout(weights),
    )
