"""A Keras model as the server's `GlobalModel`."""

from functools import cached_property
from pathlib import Path

from common.errors import InputError, RunError
from common.model.architectures import ARCHITECTURES
from common.model.building import build_learner
from common.model.files import MODEL_FILE, WEIGHTS_FILE
from common.model.global_model import Blueprint
from common.model.sharing import Layer
from common.model.weights import Vector, Weights
from common.objective import ObjectiveFile
from common.own_code import blaming


class KerasModel:
    def __init__(self, blueprint: Blueprint) -> None:
        name, schema, config = blueprint.name, blueprint.schema, blueprint.config
        given = config.train.objective
        objective = ObjectiveFile(given, config.train.options) if given else None
        learner = build_learner(name, schema, config.seed, blueprint.engine, "cpu", objective)
        self._name, self._learner, self.model = name, learner, learner.model
        self.trainable, self.metrics = learner.trainable, learner.metrics.described
        self.outputs = learner.traits.head.name.lower()
        self.optimizer = learner.optimizer.describe() if learner.optimizer else None
        self.needs_large_batches = learner.traits.needs_large_batches
        self.has_own_loss = learner.traits.loss != "default"
        self.warnings, self.file_name = list(learner.metrics.warnings), MODEL_FILE
        self.objective = learner.objective.made if learner.objective else None
        if learner.objective:
            self.warnings += learner.objective.warnings(self.has_own_loss)
        if config.model.weights:
            from common.model.learning.loading import start_from

            self.warnings += start_from(config.model.weights, self.model, schema)
        if name not in ARCHITECTURES:
            with blaming(f"The model {name} fails on {schema}", name, sparing=(InputError,)):
                self._look_over(blueprint)
        self._initial, self.frozen = learner.split_weights()

    @cached_property
    def layers(self) -> list[Layer]:
        return self._learner.layers()

    def initial_weights(self) -> Weights:
        return self._initial

    def metric_values(self, counters: Vector) -> dict[str, float]:
        with blaming(f"The metrics of {self._name} fail", self._name, RunError):
            return self._learner.metrics.values(counters)

    def save(self, weights: Weights, path: Path) -> None:
        with blaming(f"The model {self._name} cannot be saved", self._name, RunError, (OSError,)):
            self.model.set_weights(self.frozen.whole(weights))
            (self.model.save if self.file_name == MODEL_FILE else self.model.save_weights)(path)

    def _look_over(self, blueprint: Blueprint) -> None:
        import keras

        from common.model.learning.unhonoured import obstacles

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
