"""A node: one dataset, the code that its operator allows, and a speed."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from fedpace.client import budget, evaluation, set_up, statistics, training, trips
from fedpace.client.audit import AuditLog
from fedpace.client.budget import RunBudgets
from fedpace.client.custom_part import CustomClientPart
from fedpace.client.data import StackedSamples, drawn_samples, joined, training_samples
from fedpace.client.encoding import encoded
from fedpace.client.enforcement import Enforcement
from fedpace.client.engines.base import CohortEngine, Engine, EngineMaker
from fedpace.client.engines.cache import PROCESS_CACHE, EngineCache, WarmEngine
from fedpace.client.parts import parts_for
from fedpace.client.policy import SitePolicy
from fedpace.client.results import ResultFolder
from fedpace.client.rules import NO_RULES, Rules
from fedpace.client.secure import Keyring
from fedpace.client.site import PersonalWeights, Site
from fedpace.client.trips import Trip
from fedpace.common.console import warn
from fedpace.common.data import user_lists
from fedpace.common.data.agreement import statistics_digest
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import provenance
from fedpace.common.data.views import DatasetView, View
from fedpace.common.errors import FedpaceError, InputError, RunError
from fedpace.common.model.partition import PERSONAL_WEIGHTS, personal_model
from fedpace.common.model.weights import layout
from fedpace.common.node_folder import NodeFolder
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol import sums
from fedpace.common.protocol.evaluation import (
    EvaluateRequest,
    GradientRequest,
    PersonalEvaluateRequest,
    Scores,
    StatisticsRequest,
)
from fedpace.common.protocol.handshake import (
    PROTOCOL,
    CompareRequest,
    InfoRequest,
    NodeInfo,
    NotAdmitted,
    SetupRequest,
    SetupResponse,
)
from fedpace.common.protocol.messages import ModelSpec, Request, Response, RpcFailure
from fedpace.common.protocol.results import FinalModel, OwnModelRequest
from fedpace.common.protocol.secure import KeyRequest, ShareRequest, UnmaskRequest
from fedpace.common.protocol.statistics import MomentsRequest, SchemaRequest, SummaryRequest
from fedpace.common.protocol.sums import SumRequest
from fedpace.common.protocol.training import Loss, LossRequest, TrainRequest
from fedpace.common.secure import totals
from fedpace.common.secure.totals import Totals
from fedpace.common.seeding import stream
from fedpace.common.tasks.registry import task_of

# The cache of samples goes by the dataset, so a run's requests must get the same view of it.
_viewed = lru_cache(maxsize=128)(DatasetView)


@dataclass(frozen=True)
class Node:
    """A holder of users' data, which answers the server's requests."""

    name: str
    dataset: Dataset = field(repr=False)
    make_engine: EngineMaker
    builtin_data: bool = False
    policy: SitePolicy = field(default_factory=SitePolicy)
    step_rate: float | None = None
    workers: int = 1
    is_device: bool = False
    site: Site | None = None
    """Its own disk. A simulated node has none, and the run folder keeps its users' state."""
    width: float | None = None
    """The widest sub-model that it trains."""
    keys: Keyring = field(default_factory=Keyring, repr=False)
    engines: EngineCache = field(default=PROCESS_CACHE, repr=False)
    results: ResultFolder | None = None
    """Where it keeps a run's final model, if it wants that."""

    def handle(self, request: Request) -> Response:
        """Return the response to a request, as far as the site's policy lets it leave."""
        if not (self.site and self._is_remote):
            return self._reading(request.view)._respond(request)
        audit = AuditLog(self.site.root, self.name)
        try:
            response = self._reading(request.view)._respond_within_policy(request, self.site)
        except Exception as error:
            told, cause = self.policy.told_of(error), RpcFailure.because_of(error).reason
            audit.refused(request, told, cause)
            if told != cause:
                warn(cause)
            # The server does not know the node's name yet.
            name = f" (node {self.name})" * isinstance(request.content, InfoRequest)
            raise RunError(told + name) from error
        audit.sent(request, response)
        return response

    def handle_batch(self, requests: Sequence[Request]) -> list[Response]:
        """Handle one group of `trips.grouped`. It is only for a server in this process, as the
        users' weights may stay on the device."""
        if not trips.wants_lanes(requests[0]):
            return list(map(self.handle, requests))
        task = requests[0].content
        assert isinstance(task, TrainRequest)
        node = self._reading(requests[0].view)
        with node._engine(task.model, requests[0]) as engine:
            assert isinstance(engine, CohortEngine)
            return node._train_together(engine, task, requests)

    def warm_engine(self, model: ModelSpec, is_new_run: bool = False) -> WarmEngine:
        """Return the engine for a model, and build it if this process has none yet."""
        return self.engines.warm_engine(
            self.make_engine, model, self.dataset.schema, self.policy, is_new_run
        )

    @property
    def _is_remote(self) -> bool:
        """Whether its data is hidden from the server."""
        return bool(self.site and not self.site.shares_data)

    @property
    def _rules(self) -> Rules:
        return self.policy.rules or NO_RULES

    def _reading(self, view: View | None) -> "Node":
        return replace(self, dataset=_viewed(self.dataset, view)) if view else self

    def _respond_within_policy(self, request: Request, site: Site) -> Response:
        Enforcement(self._rules, self.dataset, RunBudgets(site.root)).check(task := request.content)
        if isinstance(task, SetupRequest):
            # An engine that is already built would not ask again.
            self.policy.allow_code(task.model)
        return self.policy.filter_response(request, self._respond(request), self.dataset)

    def _respond(self, request: Request) -> Response:
        least = self._rules.min_rows
        match task := request.content:
            case InfoRequest():
                return Response(self._info(task), [user_lists.as_array(self.dataset.users)])
            case SetupRequest():
                return self._set_up(task, request)
            case NotAdmitted():
                warn(
                    f"The server has not admitted the node {self.name}, so it waits. Ask the "
                    "server's operator, whose output and `fedpace status` have the reason."
                )
                return Response(None)
            case KeyRequest() | ShareRequest() | UnmaskRequest():
                return Response(self.keys.respond(task))
            case CompareRequest():
                return Response(statistics.compare(self.dataset, task, self.keys))
            case SchemaRequest():
                return Response(statistics.whole_schema(self.dataset, self._rules))
            case MomentsRequest():
                return statistics.masked_moments(self.dataset, task, self.keys, least)
            case SummaryRequest():
                return statistics.summary(self.dataset, task, self.keys, least)
            case FinalModel():
                return self._keep(task, request)
            case OwnModelRequest():
                return self._train_alone(task, request)
            case SumRequest():
                return self._masked(task, self._respond(replace(request, content=task.inner)))
            case StatisticsRequest(like=like):
                with self._engine(like.model, request) as engine:
                    samples = training_samples(
                        self._data(engine), like, like.user, like.class_weights
                    )
                    trained, _ = training.train(engine, request.weights, samples, like)
                return Response(None, engine.trainable.others(trained))
            case TrainRequest() | LossRequest() | EvaluateRequest():
                with self._engine(task.model, request) as engine:
                    return self._compute(engine, request)
        raise InputError(f"A node cannot handle a {type(task).__name__}. Install one release.")

    def _data(self, engine: Engine) -> Dataset:
        """Return the dataset as the engine takes its samples."""
        return encoded(self.dataset, engine.encoder)

    def _compute(self, engine: Engine, request: Request) -> Response:
        data = self._data(engine)
        match task := request.content:
            case TrainRequest():
                train = partial(self._train, engine, task)
                return self.site.train(request, train) if self.site else train(request)
            case LossRequest():
                return Response(self._loss(engine, task, request))
            case GradientRequest(users=[user]):
                samples = training_samples(data, task, user, task.class_weights)
                return Response(None, [engine.gradient(request.weights, samples)])
            case PersonalEvaluateRequest():
                request = self._with_personal_weights(task, request)
                return Response(evaluation.evaluate_personal(engine, data, task, request))
        assert isinstance(task, EvaluateRequest)
        return Response(evaluation.evaluate(engine, data, task, request.weights))

    def _with_personal_weights(self, task: PersonalEvaluateRequest, request: Request) -> Request:
        if not (self.site and task.stored):
            return request
        weights = PersonalWeights(self.site, task.stored, request.client_state)
        return replace(request, client_state=weights)

    def _keep(self, task: FinalModel, request: Request) -> Response:
        scoring, request = task.scoring, self._with_personal_weights(task.scoring, request)
        name = self.warm_engine(scoring.model).code.model
        with self._engine(scoring.model, request) as engine:
            of_user = partial(
                evaluation.personal_weights, engine, self._data(engine), scoring, request
            )
            if self.results:
                arrays = request.weights, request.frozen
                self.results.keep(task, name, engine, self.dataset, of_user, *arrays)
        return Response(None)

    def _train_alone(self, task: OwnModelRequest, request: Request) -> Response:
        trip, users = task.training, task.final.scoring.users
        with self._engine(trip.model, request) as engine:
            data = self._data(engine)
            samples = joined([training_samples(data, trip, u, trip.class_weights) for u in users])
            weights, _ = training.train(engine, request.weights, samples, trip)
            if self.results:
                self.results.compare(task.final, engine, self.dataset, weights)
        return Response(None, weights if task.wanted else [])

    def _masked(self, task: SumRequest, response: Response) -> Response:
        """Return scores or a loss as the node's part in a sum."""
        if isinstance(found := response.content, Loss):
            assert task.loss
            part = Totals(np.empty(0, np.uint32), [totals.exact(found.mean * task.loss.samples)])
        else:
            assert isinstance(found, Scores) and isinstance(task.inner, EvaluateRequest)
            kind = task_of(self.dataset.schema)
            part = sums.of_scores(found, kind.cells(task.inner.metric), kind.sums)
        return Response(None, [totals.encode(part, self.keys.sum_keys, task.masks)])

    def _info(self, request: InfoRequest) -> NodeInfo:
        if request.protocol != PROTOCOL:
            raise InputError("Server and node speak different protocols. Install one release.")
        schema = self.dataset.schema
        shown, digest = (
            statistics.shown_schema(self.dataset, self._rules, request.terms)
            if self._is_remote
            else (schema, statistics_digest(schema))
        )
        return NodeInfo(
            name=self.name,
            data_schema=shown,
            schema_digest=digest,
            wants_model=bool(self.results),
            shares_model=self._rules.share_own_model,
            data_stamp=self.dataset.stamp,
            builtin_data=self.builtin_data,
            provenance=provenance(self.dataset.schema, self.dataset.origin, self.dataset.is_ours),
            user_column=self.dataset.origin.get("options", {}).get("user_column"),
            workers=self.workers,
            step_rate=self.step_rate,
            width=self.width,
            is_device=self.is_device,
            keeps_state=bool(self.site),
            sends_digests=not self._is_remote,
            sum_key=self.keys.sum_keys.public,
        )

    def _set_up(self, setup: SetupRequest, request: Request) -> Response:
        warm = self.warm_engine(setup.model, is_new_run=True)
        set_up.check_device(warm.engine, setup)
        with self._engine(setup.model, request) as engine:
            padding, lanes = setup.padding, 1
            if padding.lanes > 1 and isinstance(engine, CohortEngine):
                lanes = engine.lanes_for(padding.lanes, padding.rows, not setup.fit_lanes)
        padding = padding.model_copy(update={"lanes": lanes})
        for width in setup.widths or [1]:
            self.warm_engine(setup.model.at(width), is_new_run=width < 1)
            with self._engine(setup.model.at(width), request) as each:
                if not setup.step_spec.private and width <= (self.width or 1):
                    each.prepare(setup.step_spec, padding)
        targets, tag, arrays = statistics.describe(self.dataset, setup, self.keys, self.site)
        cuts = set_up.read_ahead(self.dataset, engine.encoder, setup, self.is_device)
        if cuts and self._is_remote:
            # A real site tells only its own operator how much text is cut.
            for warning in cuts.warnings():
                warn(warning)
            cuts = None
        response = SetupResponse(
            targets=targets,
            tag=tag,
            engine=engine.id,
            platform=engine.platform,
            numerics_digest=warm.numerics_digest,
            repeatable=warm.repeatable,
            keeps_statistics=warm.keeps_statistics,
            lanes=lanes,
            had_frozen=engine is warm.engine,
            cuts=cuts,
        )
        return Response(response, arrays)

    def _train(self, engine: Engine, task: TrainRequest, request: Request) -> Response:
        samples = (
            drawn_samples(self._data(engine), task, task.pool)
            if task.pool
            else training_samples(self._data(engine), task, task.user, task.class_weights)
        )
        warm = self.warm_engine(task.model)
        trip = Trip(engine, request, lambda: samples, len(samples.y))
        custom = CustomClientPart(warm.part, str(warm.code.part)) if warm.part else None
        parts = parts_for(task, self.dataset.schema, custom, self.keys)
        train = partial(trips.train_in_turn, step_rate=self.step_rate)
        if task.dp_sgd:
            account = budget.Budget(task, trip.samples, self._account_file(task))
            train = partial(trips.train_within, account, train)
        return trips.run_trips([trip], parts, train)[0]

    def _account_file(self, task: TrainRequest) -> Path | None:
        """Seeded noise guarantees nothing, and counting lost rounds would change a resumed run."""
        if not (self.site and task.stored and task.dp_sgd and task.dp_sgd.is_secret):
            return None
        user = self.dataset.own_id(task.user)
        return NodeFolder(self.site.root, task.stored.run).file(user, budget.FILE_NAME)

    def _train_together(
        self, engine: CohortEngine, first: TrainRequest, requests: Sequence[Request]
    ) -> list[Response]:
        users = [r.content.user for r in requests if isinstance(r.content, TrainRequest)]
        split = first.validation and (first.validation, first.seed)
        key = engine, self.dataset, split, tuple(first.class_weights or ())
        read = partial(
            training_samples, self._data(engine), first, class_weights=first.class_weights
        )
        everyone = ((user, read(user)) for user in self.dataset.users)
        stacked = self.engines.stacked_samples(key, partial(engine.keep, everyone))
        stacked = stacked or StackedSamples.of([(user, read(user)) for user in users])
        group = [
            Trip(engine, request, partial(read, user), len(stacked.spans[user]))
            for user, request in zip(users, requests, strict=True)
        ]
        parts = parts_for(first, self.dataset.schema, None, self.keys)
        train = partial(trips.train_together, engine=engine, stacked=stacked)
        return trips.run_trips(group, parts, train)

    def _loss(self, engine: Engine, task: LossRequest, request: Request) -> Loss:
        state = request.client_state
        if self.site and task.stored and task.stored.versions:
            state = self.site.state_of(task.user, task.stored)
        packed = state.get(PERSONAL_WEIGHTS)
        weights = personal_model(request.weights, task.model.personal, packed)
        (x, y, *_), start = training_samples(self._data(engine), task, task.user), time.monotonic()
        order = stream(task.seed, "poll", task.round, task.user).permutation(len(y))
        rows = np.sort(order[: task.samples])
        (scored,) = engine.score(weights, [Samples(x[rows], y[rows])])
        if self.step_rate:
            time.sleep(max(0, start + task.steps / self.step_rate - time.monotonic()))
        return Loss(mean=scored.loss / len(rows))

    @contextmanager
    def _engine(self, model: ModelSpec, request: Request) -> Iterator[Engine]:
        """Yield the engine. It runs the model's code, so what it raises is the model's error."""
        warm = self.warm_engine(model)
        if not isinstance(request.content, SetupRequest) and layout(request.weights) != warm.layout:
            raise InputError(
                "The server's weights do not fit the node's model. Give both the same model."
            )
        name = warm.code.model
        with wrap_user_errors(f"The model {name} fails", name, RunError, sparing=(FedpaceError,)):
            yield self.engines.with_frozen(warm.engine, model.frozen_sha256, request.frozen)
