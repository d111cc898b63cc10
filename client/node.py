"""A node: one dataset, the models that its operator allows, and a speed."""

import threading
import time
from dataclasses import dataclass, field

import numpy as np

from client.batches import hold_out
from client.warmup import WarmTrainer, warm_up
from common import compression, environment
from common.architectures import ARCHITECTURES
from common.contents import (
    PROTOCOL,
    Assignment,
    EvaluateTask,
    Greeting,
    Hello,
    Scores,
    Survey,
    TrainResult,
    TrainTask,
    UserFacts,
)
from common.dataset import Dataset, Samples
from common.errors import InputError
from common.models import ModelId
from common.schema import Schema
from common.weights import Vector, Weights, layout

# Per process rather than per node, because simulated nodes share their processes.
_trainers: dict[tuple[ModelId, Schema], WarmTrainer] = {}
_warming = threading.Lock()


@dataclass(frozen=True)
class Node:
    name: str
    dataset: Dataset = field(repr=False)
    builtin_data: bool = False
    own_model: str | None = None
    """The one `file.py:build` that this node may load."""
    step_rate: float | None = None
    workers: int = 1
    is_device: bool = False

    def hello(self, greeting: Greeting) -> Hello:
        if greeting.protocol != PROTOCOL:
            raise InputError("Server and node speak different protocols. Install one release.")
        return Hello(
            name=self.name,
            data_schema=self.dataset.schema,
            builtin_data=self.builtin_data,
            users=self.dataset.users,
            workers=self.workers,
            step_rate=self.step_rate,
            is_device=self.is_device,
        )

    def accept(self, assignment: Assignment) -> Survey:
        if assignment.gpu and not environment.sees_gpu():
            raise InputError(
                "train.device is gpu, and TensorFlow sees none. It needs tensorflow[and-cuda], "
                "and either --on local, --on cluster or a client started with --gpu."
            )
        if environment.sees_gpu() and not assignment.gpu:
            raise InputError("This node trains on a GPU. Set train.device=gpu, or restart it.")
        warm = self.warm_trainer(assignment.model)
        warm.trainer.ready(assignment.recipe)
        users = {}
        for user in assignment.users:
            train, test, digest = self.dataset.survey(user)
            labels = self._labels(user) if assignment.count_labels else {}
            users[user] = UserFacts(train=train, test=test, digest=digest, labels=labels)
        return Survey(
            users=users,
            platform=f"{environment.cpu()}, TensorFlow {environment.versions()['tensorflow']}",
            arithmetic=warm.arithmetic,
            repeatable=warm.repeatable,
            keeps_statistics=warm.keeps_statistics,
        )

    def train(
        self, task: TrainTask, weights: Weights, correction: Vector | None = None
    ) -> tuple[Weights, TrainResult]:
        """Gives the arrays to send: none for work that the server would drop."""
        trainer, throttle = self._fitting(task.model, weights).trainer, task.throttle
        samples, trainable = self._training_samples(task, task.user), trainer.trainable
        rates = self.step_rate, throttle.step_rate if throttle else None
        terms = None if correction is None else trainable.split(correction)
        trained, result = trainer.train(
            weights, samples, task, min(filter(None, rates), default=None), terms
        )
        uploads = result.steps == task.steps or (result.steps > 0 and task.send_partial)
        if throttle:
            time.sleep(throttle.link_seconds(uploads))
        if not uploads:
            return [], result
        if task.inexactness:
            start = time.monotonic()
            ratio = trainer.inexactness(weights, trained, samples, task.mu)
            measured = {"inexactness": ratio, "measuring_seconds": time.monotonic() - start}
            result = result.model_copy(update=measured)
        if task.compression.method == "none":
            return trained, result
        change = trainable.vector(trained) - trainable.vector(weights)
        return compression.encode(change, task.compression) + trainable.others(trained), result

    def gradient(self, task: EvaluateTask, weights: Weights) -> Vector:
        (user,) = task.users
        trainer = self._fitting(task.model, weights).trainer
        return trainer.gradient(weights, self._training_samples(task, user))

    def evaluate(self, task: EvaluateTask, weights: Weights) -> Scores:
        trainer, read = self._fitting(task.model, weights).trainer, self.dataset.read
        test = trainer.score(weights, (read(user, "test") for user in task.users))
        validating = task.users if task.validation else []
        held = (hold_out(read(u, "train"), task.validation, task.seed, u)[1] for u in validating)
        return Scores(
            test=dict(zip(task.users, test, strict=True)),
            validation=dict(zip(validating, trainer.score(weights, held), strict=True)),
        )

    def warm_trainer(self, model: ModelId) -> WarmTrainer:
        key = model, self.dataset.schema
        with _warming:
            if key not in _trainers:
                _trainers[key] = warm_up(self._allowed(model), self.dataset.schema)
            return _trainers[key]

    def _training_samples(self, task: TrainTask | EvaluateTask, user: str) -> Samples:
        return hold_out(self.dataset.read(user, "train"), task.validation, task.seed, user)[0]

    def _labels(self, user: str) -> dict[int, int]:
        labels, counts = np.unique(self.dataset.stored(user, "train").y, return_counts=True)
        return dict(zip(labels.tolist(), counts.tolist(), strict=True))

    def _fitting(self, model: ModelId, weights: Weights) -> WarmTrainer:
        warm = self.warm_trainer(model)
        if layout(weights) != warm.layout:
            raise InputError("The server's weights do not fit the node's model.")
        return warm

    def _allowed(self, model: ModelId) -> str:
        if model.source_sha256 is None and model.name in ARCHITECTURES:
            return model.name
        if self.own_model is None:
            raise InputError(
                "The server trains a model from a file, and a node loads only code that its "
                f"operator names. Start the client with --model FILE.py:{model.name}."
            )
        if ModelId.of(self.own_model) != model:
            raise InputError(f"The node's model {self.own_model} differs from the server's.")
        return self.own_model
