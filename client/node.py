"""A node: one dataset, the models that its operator allows, and a speed."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from client import census, cohorts, party, scoring, uploads, workshop
from client.batches import Stock
from client.engines.interface import CohortEngine, Engine, EngineMaker
from client.holdings import drawn_samples, training_samples
from client.permissions import Permissions
from client.trips import make_trip
from client.warmup import WarmEngine
from common.data import user_lists
from common.data.dataset import Dataset
from common.data.provenance import provenance
from common.data.samples import Samples
from common.errors import FedpaceError, InputError, RunError
from common.model.sharing import OWN_WEIGHTS, Sharing
from common.model.weights import layout
from common.own_code import blaming
from common.protocol.envelopes import Answer, Question
from common.protocol.joining import PROTOCOL, Assignment, Greeting, Hello, Survey
from common.protocol.models import ModelUse
from common.protocol.scoring import EvaluateTask, GradientTask, PersonalTask
from common.protocol.secure import KeyTask, ShareTask, UnmaskTask
from common.protocol.training import Loss, LossTask, TrainTask
from common.seeding import stream
from common.tasks.choice import task_of

_GPU_BUILDS = {"tensorflow": ("TensorFlow", "tensorflow[and-cuda]"), "jax": ("JAX", "jax[cuda13]")}


@dataclass(frozen=True)
class Node:
    name: str
    dataset: Dataset = field(repr=False)
    make_engine: EngineMaker
    builtin_data: bool = False
    own_model: str | None = None
    """With `own_objective`, the only code that this node may load."""
    step_rate: float | None = None
    workers: int = 1
    is_device: bool = False
    own_objective: str | None = None
    secret: bytes = field(default_factory=partial(os.urandom, 32), repr=False)
    """From which its users' keys for secure aggregation follow. It never leaves the node."""

    def answer(self, question: Question) -> Answer:
        match question.content:
            case Greeting() as greeting:
                return Answer(self._hello(greeting), [user_lists.as_array(self.dataset.users)])
            case Assignment() as assignment:
                return self._accept(assignment, question)
            case TrainTask() as task:
                with self._engine(task.model, question) as engine:
                    return self._train(engine, task, question)
            case KeyTask() | ShareTask() | UnmaskTask() as stage:
                return Answer(party.answer(self.secret, stage))
            case LossTask() as task:
                with self._engine(task.model, question) as engine:
                    return Answer(self._loss(engine, task, question))
            case GradientTask(users=[user]) as task:
                with self._engine(task.model, question) as engine:
                    samples = training_samples(self.dataset, task, user, task.class_weights)
                    return Answer(None, [engine.gradient(question.weights, samples)])
            case PersonalTask() as task:
                with self._engine(task.model, question) as engine:
                    return Answer(scoring.evaluate_own_models(engine, self.dataset, task, question))
            case EvaluateTask() as task:
                with self._engine(task.model, question) as engine:
                    return Answer(scoring.evaluate(engine, self.dataset, task, question.weights))
        raise InputError(f"A node cannot answer a {type(question.content).__name__}.")

    def answer_together(self, questions: Sequence[Question]) -> list[Answer]:
        """Takes one of `cohorts.grouped`. Only for a server in this process, as the users' weights
        may stay on the device."""
        if not cohorts.wants_lanes(questions[0]):
            return list(map(self.answer, questions))
        tasks = [q.content for q in questions if isinstance(q.content, TrainTask)]
        task = tasks[0]
        with self._engine(task.model, questions[0]) as engine:
            assert isinstance(engine, CohortEngine)
            split = task.validation and (task.validation, task.seed)
            key = engine, self.dataset, split, tuple(task.class_weights or ())
            read = partial(training_samples, self.dataset, task, class_weights=task.class_weights)
            everyone = ((user, read(user)) for user in self.dataset.users)
            stock = workshop.stock(key, partial(engine.keep, everyone)) or Stock.of(
                [(each.user, read(each.user)) for each in tasks]
            )
            trained = cohorts.train_together(engine, stock, tasks, questions)
            answers, learnt = [], task_of(self.dataset.schema)
            for each, asked, (resident, result) in zip(tasks, questions, trained, strict=True):
                samples = partial(read, each.user)
                result = uploads.measured(engine, learnt, asked, samples, resident.fetch, result)
                if each.fixed_point:
                    count, model = len(stock.spans[each.user]), resident.fetch()
                    answers.append(uploads.masked_upload(asked, model, result, count, self.secret))
                elif each.compression.method != "none":
                    sharing = Sharing(engine.trainable, None)
                    answers.append(uploads.upload(sharing, asked, resident.fetch(), result))
                else:
                    answers.append(Answer(result, resident=resident))
            return answers

    def warm_engine(self, model: ModelUse) -> WarmEngine:
        allowed = partial(Permissions(self.own_model, self.own_objective).grant, model)
        return workshop.warm_engine(self.make_engine, model, self.dataset.schema, allowed)

    def _hello(self, greeting: Greeting) -> Hello:
        if greeting.protocol != PROTOCOL:
            raise InputError("Server and node speak different protocols. Install one release.")
        return Hello(
            name=self.name,
            data_schema=self.dataset.schema,
            data_stamp=self.dataset.stamp,
            builtin_data=self.builtin_data,
            provenance=provenance(self.dataset.schema, self.dataset.origin, self.dataset.is_ours),
            user_column=self.dataset.origin.get("options", {}).get("user_column"),
            workers=self.workers,
            step_rate=self.step_rate,
            is_device=self.is_device,
        )

    def _accept(self, assignment: Assignment, question: Question) -> Answer:
        warm = self.warm_engine(assignment.model)
        if assignment.gpu and not warm.engine.on_gpu:
            library, extra = _GPU_BUILDS[assignment.model.engine.name]
            raise InputError(
                f"train.device is gpu, and {library} sees none. It needs {extra}, "
                "and either --on local, --on cluster or a client started with --gpu."
            )
        if warm.engine.on_gpu and not assignment.gpu:
            raise InputError("This node trains on a GPU. Set train.device=gpu, or restart it.")
        with self._engine(assignment.model, question) as engine:
            padding, lanes = assignment.padding, 1
            if padding.lanes > 1 and isinstance(engine, CohortEngine):
                lanes = engine.lanes_for(padding.lanes, padding.rows, not assignment.fit_lanes)
            engine.prepare(assignment.recipe, padding.model_copy(update={"lanes": lanes}))
        targets, arrays = census.take(self.dataset, assignment)
        survey = Survey(
            targets=targets,
            engine=engine.id,
            platform=engine.platform,
            arithmetic=warm.arithmetic,
            repeatable=warm.repeatable,
            keeps_statistics=warm.keeps_statistics,
            lanes=lanes,
            had_frozen=engine is warm.engine,
        )
        return Answer(survey, arrays)

    def _train(self, engine: Engine, task: TrainTask, question: Question) -> Answer:
        samples = (
            drawn_samples(self.dataset, task, task.pool)
            if task.pool
            else training_samples(self.dataset, task, task.user, task.class_weights)
        )
        return make_trip(
            engine,
            task_of(self.dataset.schema),
            task,
            question,
            samples,
            self.step_rate,
            self.secret,
        )

    def _loss(self, engine: Engine, task: LossTask, question: Question) -> Loss:
        sharing = Sharing(engine.trainable, task.model.personal)
        weights = sharing.with_own(question.weights, question.belongings.get(OWN_WEIGHTS))
        (x, y, *_), start = training_samples(self.dataset, task, task.user), time.monotonic()
        order = stream(task.seed, "poll", task.round, task.user).permutation(len(y))
        rows = np.sort(order[: task.samples])
        (sums,) = engine.score(weights, [Samples(x[rows], y[rows])])
        if self.step_rate:
            time.sleep(max(0, start + task.steps / self.step_rate - time.monotonic()))
        return Loss(mean=sums.loss / len(rows))

    @contextmanager
    def _engine(self, model: ModelUse, question: Question) -> Iterator[Engine]:
        """An engine runs the model's code, so what it raises is put down to the model."""
        warm = self.warm_engine(model)
        if not isinstance(question.content, Assignment) and layout(question.weights) != warm.layout:
            raise InputError("The server's weights do not fit the node's model.")
        name = warm.model_name
        with blaming(f"The model {name} fails", name, RunError, sparing=(FedpaceError,)):
            yield workshop.with_frozen(warm.engine, model.frozen_sha256, question.frozen)
