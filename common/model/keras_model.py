"""Building a Keras model, and the server's view of it. Keras is imported only on first use."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.backends import engine_spec, load_backend
from fedpace.common.model.global_model import MODEL_FILE, WEIGHTS_FILE, BuildOptions
from fedpace.common.model.identity import check_kind
from fedpace.common.model.options import DEFAULT_OPTIONS, ModelOptions
from fedpace.common.model.partition import Layer
from fedpace.common.model.pretrained.tokenizer import PretrainedTokenizer
from fedpace.common.model.submodel import Structure
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import Plugin, wrap_user_errors
from fedpace.common.protocol.messages import EngineId

if TYPE_CHECKING:
    from fedpace.common.model.learning.learner import Learner
    from fedpace.common.model.narrowing.graph import ChannelGraph

# Keras seeds its initialisers from the process's global generators.
_build_lock = threading.Lock()


def build_learner(
    name: str,
    schema: Schema,
    seed: int,
    engine: EngineId,
    device: str | None = None,
    objective: ObjectiveFile | None = None,
    width: float = 1,
    options: ModelOptions = DEFAULT_OPTIONS,
) -> "Learner":
    """Load the engine's backend and build a model, leaving the caller's random state as it was."""
    check_kind(name, schema)
    spec = engine_spec(engine.name)
    load_backend(spec.name)
    from fedpace.common.model.learning.building import build

    # Keras keeps the dtype policy and the counters in its layer names per thread. In a new thread,
    # nothing that an earlier model's file set can affect this model.
    with _build_lock, spec.explain_errors():
        thread, random_states = ThreadPoolExecutor(1), (random.getstate(), np.random.get_state())
        try:
            return thread.submit(
                build, name, schema, seed, device, objective, width, options
            ).result()
        finally:
            thread.shutdown(wait=False)
            random.setstate(random_states[0])
            np.random.set_state(random_states[1])


class KerasModel:
    """The `GlobalModel` that wraps a Keras model."""

    def __init__(self, options: BuildOptions) -> None:
        name, schema, config = options.name, options.schema, options.config
        train = config.train
        objective = ObjectiveFile(train.objective, train.options) if train.objective else None
        learner = build_learner(
            name, schema, config.seed, options.engine, "cpu", objective, 1, config.model.options
        )
        from fedpace.common.model.learning import building, checks

        self._name, self._learner, self.model = name, learner, learner.model
        self.trainable, self.metrics = learner.trainable, learner.metrics.descriptions
        self.outputs = learner.properties.head.name.lower()
        self.optimizer = learner.optimizer.describe() if learner.optimizer else None
        self.needs_large_batches = learner.properties.needs_large_batches
        self.has_convolutions_or_attention = any(v.ndim > 2 for v in learner.model.weights)
        self.has_custom_loss = learner.properties.loss != "default"
        self.warnings, self.file_name = list(learner.metrics.warnings), MODEL_FILE
        self.objective = learner.objective.instance if learner.objective else None
        if learner.objective:
            self.warnings += learner.objective.warnings(self.has_custom_loss)
        if config.model.weights:
            self.warnings += self._load_weights(config.model.weights, schema)
        if Plugin.named(name):
            with building.wrap_model_errors(name, schema):
                for problem in checks.unsupported_features(learner):
                    if not options.has_trained:
                        raise InputError(f"The model {name} cannot be trained as it is. {problem}")
                    self.warnings.append(f"A new run would refuse the model {name}. {problem}")
                self._prepare_for_saving()
        self._initial, self.frozen = learner.split_weights()

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers that have non-frozen weights, in the order in which they are called."""
        return self._learner.layers()

    @cached_property
    def structure(self) -> Structure:
        """How the model is cut into sub-models."""
        pretrained = self._learner.pretrained
        structure: Structure = (
            pretrained.structure() if pretrained else self._graph.structure(self.trainable)
        )
        return structure

    def check_width(self, width: float) -> None:
        """Build the sub-model of that width, and refuse it unless it has the expected weights."""
        if self._learner.pretrained:
            return
        with wrap_user_errors(f"The model {self._name} cannot be made narrower", self._name):
            found = self.frozen.non_frozen(self._graph.narrowed(width).weights)
            if [tuple(each.shape) for each in found] != self.structure.shapes(width):
                raise ValueError("its layers share weights, or create them in another order")

    def initial_weights(self) -> Weights:
        """Return the weights with which the run starts."""
        return self._initial

    def metric_values(self, counters: Vector) -> dict[str, float]:
        """Compute the compiled metrics from their counters."""
        with wrap_user_errors(f"The metrics of {self._name} fail", self._name, RunError):
            return self._learner.metrics.values(counters)

    def save(self, weights: Weights, path: Path, width: float = 1) -> None:
        """Save the model, or the sub-model of that width, with these weights and its frozen
        ones."""
        failure = f"The model {self._name} cannot be saved"
        with wrap_user_errors(failure, self._name, RunError, (OSError,)):
            if pretrained := self._learner.pretrained:
                model = pretrained.for_saving(self.frozen.full(weights))
            else:
                model = self._graph.narrowed(width) if width < 1 else self.model
                model.set_weights(self.frozen.full(weights))
            (model.save if self.file_name == MODEL_FILE else model.save_weights)(path)
            if (text := self._learner.text) and isinstance(text.tokenizer, PretrainedTokenizer):
                text.tokenizer.save_into(path)

    def _load_weights(self, source: str, schema: Schema) -> list[str]:
        from fedpace.common.model.learning.building import load_weights

        if not (pretrained := self._learner.pretrained):
            return load_weights(source, self.model, schema)
        warnings = load_weights(source, pretrained.plain, schema)
        pretrained.take_plain_weights()
        return warnings

    @cached_property
    def _graph(self) -> "ChannelGraph":
        from fedpace.common.model.narrowing.graph import ChannelGraph

        return ChannelGraph(self._name, self.model, self._learner.properties.frozen)

    def _prepare_for_saving(self) -> None:
        import keras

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
                f"Keras cannot serialise the model {self._name}, so the run saves only "
                f"{WEIGHTS_FILE}, for load_weights. Add a get_config method to get {MODEL_FILE}."
            )
