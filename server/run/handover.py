"""The end of a run at real sites: each gets the model, and the models are scored at each."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from fedpace.common.console import err
from fedpace.common.data.user_lists import among
from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import Weights, all_finite, layout
from fedpace.common.protocol.evaluation import FineTuning, PersonalEvaluateRequest
from fedpace.common.protocol.messages import Padding, Request, Response
from fedpace.common.protocol.results import FinalModel, OwnModelRequest
from fedpace.common.protocol.training import TrainRequest, padded_rows
from fedpace.common.tasks.metrics import column
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRequest
from fedpace.server.population import Shard
from fedpace.server.rounds.evaluation import scores_of
from fedpace.server.state import ServerState
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.site_scores import SiteScore
from fedpace.server.trips import plan_trips

# The table of scores grows with the square of the sites.
MOST_SITES = 100
RETURN_SECONDS = 60
# The schedule's rates in up to so many rounds are averaged.
SAMPLED_ROUNDS = 1000


class Handover:
    """Gives the final model to the sites that want it, and writes sites.csv."""

    def __init__(
        self, run: RunFolder, federation: Federation, state: ServerState, width: float
    ) -> None:
        """The `state` has the weights of the saved model, which has that width."""
        self._run, self._federation, self._state, self._width = run, federation, state, width
        self._config, self._nodes = federation.config, federation.nodes
        self._population = federation.population

    def run(self) -> None:
        """Do it all. A site that fails here only earns a warning."""
        self._await_takers()
        shards, info_of = self._population.shards, self._nodes.info_of
        served = [
            shard for shard in shards if shard.assigned.any() and shard not in self._nodes.left
        ]
        takers = [shard for shard in served if info_of(shard).wants_model]
        frozen = self._population.model.frozen.arrays
        requests = {s: replace(self._final_request(s), frozen=frozen) for s in takers}
        takers = [shard for shard, _ in self._ask(requests, "has not received the model", 1)]
        # Under secure aggregation the server may see no site's scores, and under privacy no model
        # without noise.
        is_open = not self._config.privacy.secure_aggregation and 1 < len(shards) <= MOST_SITES
        may_share = is_open and not (self._config.privacy.method or self._federation.submodels)
        sharers = [shard for shard in served if may_share and info_of(shard).shares_model]
        rows = self._scores(served, self._federation, self._state, "") if is_open else []
        for shard, weights in self._own_models(takers, sharers):
            plain = self._config.with_values(
                algorithm={"personal": "none"}, eval={"finetune_epochs": 0}
            )
            federation = replace(self._federation, config=plain)
            rows += self._scores(
                served, federation, replace(self._state, weights=weights), shard.name
            )
        if rows:
            self._run.write_table(
                SiteScore, sorted(rows, key=lambda row: (row.trained_at, row.site))
            )

    def _await_takers(self) -> None:
        """Give a site that wants the model, and is away just now, a moment to return."""
        nodes, give_up = (
            self._nodes,
            time.monotonic() + min(self._config.nodes.wait, RETURN_SECONDS),
        )
        takers = [shard for shard in self._population.shards if nodes.info_of(shard).wants_model]
        nodes.refresh()
        while time.monotonic() < give_up and any(
            nodes.absence(s) for s in takers if s not in nodes.left
        ):
            nodes.poll()
            nodes.refresh()

    def _own_models(
        self, takers: list[Shard], sharers: list[Shard]
    ) -> Iterator[tuple[Shard, Weights]]:
        """Have those sites train alone, and yield the models of the sharers."""
        requests = {
            shard: self._own_request(shard, shard in sharers)
            for shard in dict.fromkeys(takers + sharers)
            if (shard.stats.sizes[:, 0] > shard.stats.held_out[:, 0]).any()
        }
        if requests and self._state.round:
            err.print(f"{len(requests)} site(s) train alone, to compare their own models.")
            # They take as many steps as in the whole run.
            for shard, response in self._ask(requests, "has not trained alone", self._state.round):
                if layout(response.arrays) == layout(self._state.weights) and all_finite(
                    response.arrays
                ):
                    yield shard, response.arrays

    def _ask(
        self, requests: dict[Shard, Request], failure: str, timeouts: int
    ) -> list[tuple[Shard, Response]]:
        timeout, found = timeouts * self._config.nodes.timeout, []
        reasons = {
            shard: absence.note for shard in requests if (absence := self._nodes.absence(shard))
        }
        sent = [NodeRequest(s, q, timeout) for s, q in requests.items() if s not in reasons]
        for index, body, _ in sorted(self._nodes.exchange(sent)):
            if isinstance(body, Response):
                found.append((sent[index].shard, body))
            else:
                reasons[sent[index].shard] = body.reason
        self._run.warnings.add(
            *(f"The node {s.name} {failure}: {why}" for s, why in reasons.items())
        )
        return found

    def _scores(
        self, shards: list[Shard], federation: Federation, state: ServerState, trained_at: str
    ) -> list[SiteScore]:
        name = column(federation.metric.test, federation.config.has_personal_models)
        queries = {
            shard: self._nodes.start(
                scores_of(replace(federation, only_scores=shard), state, self._width)
            )
            for shard in shards
        }
        while not all(query.advance() for query in queries.values()):
            self._nodes.poll()
        return [
            SiteScore(
                trained_at=trained_at,
                site=shard.name,
                test_samples=int(samples),
                score=metrics.get(name),
            )
            for shard, query in queries.items()
            if (samples := (metrics := query.result.metrics).get("test_samples"))
        ]

    def _final_request(self, shard: Shard) -> Request:
        federation, config, users = (
            self._federation,
            self._config,
            among(shard.held, shard.assigned),
        )
        spec, store = self._population.spec.at(self._width), federation.client_states(self._state)
        scoring = PersonalEvaluateRequest(
            model=spec,
            seed=config.seed,
            users=users,
            validation=config.eval.validation,
            metric=federation.metric.name,
            fine_tuning=FineTuning.of(config, spec, self._population.class_weights),
            stored=store.on_node(users) if spec.personal else None,
        )
        final = FinalModel(
            run=self._run.record.id,
            rounds=self._state.round,
            metric=federation.metric,
            scoring=scoring,
        )
        personal = store.by_user(PERSONAL_WEIGHTS, users) if spec.personal else {}
        return Request(final, self._state.weights, client_state=personal)

    def _own_request(self, shard: Shard, is_wanted: bool) -> Request:
        """The site takes the steps that its users would take in the whole run, on average."""
        config, population, rounds = self._config, self._population, max(1, self._state.round)
        users = [user for user in among(shard.held, shard.assigned) if user in population.sizes]
        plans = plan_trips(config, 0, users, population.sizes)
        samples = sum(plan.samples for plan in plans)
        trips = rounds * min(1, config.train.clients_per_round / len(population.sizes))
        sampled = range(1, rounds + 1, math.ceil(rounds / SAMPLED_ROUNDS))
        submodels, weights = self._federation.submodels, population.model.initial_weights()
        width = min(self._width, shard.info.width or 1) if submodels else 1
        training = TrainRequest.of(
            config,
            population.spec.at(width),
            round=0,
            user="",
            steps=math.ceil(trips * sum(plan.steps_planned for plan in plans)),
            batch_size=samples
            if config.train.batch_size == "full"
            else min(config.train.batch_size, samples),
            lr=fmean(map(config.train.lr_in, sampled)),
            class_weights=population.class_weights,
            padding=Padding(rows=padded_rows(config.train.batch_size, samples)),
        )
        final = self._final_request(shard).content
        assert isinstance(final, FinalModel)
        content = OwnModelRequest(final=final, training=training, wanted=is_wanted)
        return Request(content, submodels.leading(width).extract(weights) if submodels else weights)
