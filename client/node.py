"""A node: one dataset, the models that its operator allows, and a speed."""

import threading
from dataclasses import dataclass, field

from client.batches import hold_out
from client.warmup import WarmTrainer, warm_up
from common import environment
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
from common.dataset import Dataset
from common.errors import InputError
from common.models import ModelId
from common.schema import Schema
from common.weights import Weights, layout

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
        warm = self.warm_trainer(assignment.model)
        warm.trainer.ready(assignment.recipe)
        users = {}
        for user in assignment.users:
            train, test, digest = self.dataset.survey(user)
            users[user] = UserFacts(train=train, test=test, digest=digest)
        return Survey(
            users=users,
            platform=f"{environment.cpu()}, TensorFlow {environment.versions()['tensorflow']}",
            arithmetic=warm.arithmetic,
            repeatable=warm.repeatable,
        )

    def train(self, task: TrainTask, weights: Weights) -> tuple[Weights, TrainResult]:
        trainer = self._fitting(task.model, weights).trainer
        everything = self.dataset.read(task.user, "train")
        samples, _ = hold_out(everything, task.validation, task.seed, task.user)
        return trainer.train(weights, samples, task, self.step_rate)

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
