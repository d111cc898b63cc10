"""A node: one dataset, the models that its operator allows, and a speed."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fedpace.client import census, cohorts, evaluation, secure, uploads
from fedpace.client.data import StackedSamples, drawn_samples, training_samples
from fedpace.client.engines import cache
from fedpace.client.engines.base import CohortEngine, Engine, EngineMaker
from fedpace.client.engines.cache import WarmEngine
from fedpace.client.policy import Permissions
from fedpace.client.trips import make_trip
from fedpace.common.data import user_lists
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import provenance
from fedpace.common.errors import FedpaceError, InputError, RunError
from fedpace.common.model.partition import PERSONAL_WEIGHTS, WeightPartition
from fedpace.common.model.weights import layout
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.evaluation import (
    EvaluateRequest,
    GradientRequest,
    PersonalEvaluateRequest,
)
from fedpace.common.protocol.handshake import (
    PROTOCOL,
    InfoRequest,
    NodeInfo,
    SetupRequest,
    SetupResponse,
)
from fedpace.common.protocol.messages import ModelSpec, Request, Response
from fedpace.common.protocol.secure import KeyRequest, ShareRequest, UnmaskRequest
from fedpace.common.protocol.training import Loss, LossRequest, TrainRequest
from fedpace.common.seeding import stream
from fedpace.common.tasks.registry import task_of

_GPU_BUILDS = {"tensorflow": ("TensorFlow", "tensorflow[and-cuda]"), "jax": ("JAX", "jax[cuda13]")}


@dataclass(frozen=True)
class Node:
    name: str
    dataset: Dataset = field(repr=False)
    make_engine: EngineMaker
    builtin_data: bool = False
    custom_model: str | None = None
    """With `own_objective`, the only code that this node may load."""
    step_rate: float | None = None
    workers: int = 1
    is_device: bool = False
    custom_objective: str | None = None
    secret: bytes = field(default_factory=partial(os.urandom, 32), repr=False)
    """From which its users' keys for secure aggregation follow. It never leaves the node."""

    def answer(self, question: Request) -> Response:
        match question.content:
            case InfoRequest() as greeting:
                return Response(self._hello(greeting), [user_lists.as_array(self.dataset.users)])
            case SetupRequest() as assignment:
                return self._accept(assignment, question)
            case TrainRequest() as task:
                with self._engine(task.model, question) as engine:
                    return self._train(engine, task, question)
            case KeyRequest() | ShareRequest() | UnmaskRequest() as stage:
                return Response(secure.answer(self.secret, stage))
            case LossRequest() as task:
                with self._engine(task.model, question) as engine:
                    return Response(self._loss(engine, task, question))
            case GradientRequest(users=[user]) as task:
                with self._engine(task.model, question) as engine:
                    samples = training_samples(self.dataset, task, user, task.class_weights)
                    return Response(None, [engine.gradient(question.weights, samples)])
            case PersonalEvaluateRequest() as task:
                with self._engine(task.model, question) as engine:
                    return Response(
                        evaluation.evaluate_own_models(engine, self.dataset, task, question)
                    )
            case EvaluateRequest() as task:
                with self._engine(task.model, question) as engine:
                    return Response(
                        evaluation.evaluate(engine, self.dataset, task, question.weights)
                    )
        raise InputError(f"A node cannot answer a {type(question.content).__name__}.")

    def handle_batch(self, questions: Sequence[Request]) -> list[Response]:
        """Takes one of `cohorts.grouped`. Only for a server in this process, as the users' weights
        may stay on the device."""
        if not cohorts.wants_lanes(questions[0]):
            return list(map(self.answer, questions))
        tasks = [q.content for q in questions if isinstance(q.content, TrainRequest)]
        task = tasks[0]
        with self._engine(task.model, questions[0]) as engine:
            assert isinstance(engine, CohortEngine)
            split = task.validation and (task.validation, task.seed)
            key = engine, self.dataset, split, tuple(task.class_weights or ())
            read = partial(training_samples, self.dataset, task, class_weights=task.class_weights)
            everyone = ((user, read(user)) for user in self.dataset.users)
            stock = cache.stock(key, partial(engine.keep, everyone)) or StackedSamples.of(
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
                    sharing = WeightPartition(engine.trainable, None)
                    answers.append(uploads.upload(sharing, asked, resident.fetch(), result))
                else:
                    answers.append(Response(result, resident=resident))
            return answers

    def warm_engine(self, model: ModelSpec) -> WarmEngine:
        allowed = partial(Permissions(self.custom_model, self.custom_objective).grant, model)
        return cache.warm_engine(self.make_engine, model, self.dataset.schema, allowed)

    def _hello(self, greeting: InfoRequest) -> NodeInfo:
        if greeting.protocol != PROTOCOL:
            raise InputError("Server and node speak different protocols. Install one release.")
        return NodeInfo(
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

    def _accept(self, assignment: SetupRequest, question: Request) -> Response:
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
        survey = SetupResponse(
            targets=targets,
            engine=engine.id,
            platform=engine.platform,
            arithmetic=warm.arithmetic,
            repeatable=warm.repeatable,
            keeps_statistics=warm.keeps_statistics,
            lanes=lanes,
            had_frozen=engine is warm.engine,
        )
        return Response(survey, arrays)

    def _train(self, engine: Engine, task: TrainRequest, question: Request) -> Response:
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

    def _loss(self, engine: Engine, task: LossRequest, question: Request) -> Loss:
        sharing = WeightPartition(engine.trainable, task.model.personal)
        weights = sharing.with_own(question.weights, question.client_state.get(PERSONAL_WEIGHTS))
        (x, y, *_), start = training_samples(self.dataset, task, task.user), time.monotonic()
        order = stream(task.seed, "poll", task.round, task.user).permutation(len(y))
        rows = np.sort(order[: task.samples])
        (sums,) = engine.score(weights, [Samples(x[rows], y[rows])])
        if self.step_rate:
            time.sleep(max(0, start + task.steps / self.step_rate - time.monotonic()))
        return Loss(mean=sums.loss / len(rows))

    @contextmanager
    def _engine(self, model: ModelSpec, question: Request) -> Iterator[Engine]:
        """An engine runs the model's code, so what it raises is put down to the model."""
        warm = self.warm_engine(model)
        if (
            not isinstance(question.content, SetupRequest)
            and layout(question.weights) != warm.layout
        ):
            raise InputError("The server's weights do not fit the node's model.")
        name = warm.model_name
        with wrap_user_errors(f"The model {name} fails", name, RunError, sparing=(FedpaceError,)):
            yield cache.with_frozen(warm.engine, model.frozen_sha256, question.frozen)
