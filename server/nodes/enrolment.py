"""The start of a run: waiting for its nodes, checking their data and dealing their users."""

import time
from collections import Counter
from collections.abc import Set
from functools import partial

import numpy as np

from fedpace.common.config import Config
from fedpace.common.console import WarningLog
from fedpace.common.data.schema import Schema, differences
from fedpace.common.data.user_lists import among
from fedpace.common.errors import InputError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.global_model import BuildOptions, ModelMaker
from fedpace.common.model.identity import ModelId, check_kind
from fedpace.common.plugins import imports_digest
from fedpace.common.protocol.handshake import NodeInfo, UserStats
from fedpace.common.protocol.messages import EngineId, ModelSpec, ObjectiveId, Request
from fedpace.common.tasks.registry import check_metric, metric_for
from fedpace.server.local_training import class_weights, settled
from fedpace.server.nodes.assignment import Findings, assignment, findings_in
from fedpace.server.nodes.courier import Courier, Reply
from fedpace.server.nodes.lobby import LONGEST_PAUSE, Lobby, Newcomer
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.nodes.sharding import NOBODY, Deal, check_agreement, deal_out, to_compare
from fedpace.server.nodes.transport import POLL_SECONDS, Transport
from fedpace.server.population import ByUser, Population, Shard
from fedpace.server.views import personal_weights

ATTEMPTS = 3


def enrol(
    transport: Transport,
    config: Config,
    make_model: ModelMaker,
    engine: EngineId,
    notes: WarningLog,
    expected: int | None,
    only: Set[str] | None = None,
    lanes: int | None = None,
) -> tuple[Population, NodeRegistry]:
    """Wait for `expected` nodes, or take those that are there. Deal their users, or `only` some.
    `lanes` are those that a run has begun with."""
    lobby, courier = Lobby(transport, config.nodes.wait), Courier(transport)
    give_up, failures = time.monotonic() + config.nodes.wait, Counter[str]()
    while True:
        found = _await_nodes(transport, lobby, config, expected, give_up)
        # By speed first, so the same users are slow in every run, whatever the nodes are called.
        nodes = sorted(found, key=lambda n: (found[n].hello.step_rate or 0, found[n].hello.name))
        hellos, holdings = [found[n].hello for n in nodes], [found[n].users for n in nodes]
        schema = _common_schema(config, hellos)
        model_name = _model_name(config, schema)
        model_id = ModelId.of(model_name)
        check_metric(config.eval.metric, schema)
        model = make_model(BuildOptions(model_name, schema, config, engine))
        metric_for(config.eval, schema, model.metrics)
        train_config = settled(config, model)
        given, options = config.train.objective, config.train.options
        use = ModelSpec(
            id=model_id,
            engine=engine,
            frozen_sha256=model.frozen.sha256,
            objective=ObjectiveId.of(given, options) if given else None,
            personal=personal_weights(config.algorithm, model),
            imports_sha256=imports_digest(model_name, given),
        )
        deal = deal_out(holdings, config.seed, only)
        frozen, width = model.frozen.arrays, lanes or config.train.lanes
        assign = partial(assignment, train_config, use, schema, frozen, width)
        questions = [
            assign(deal.dealt(holder), to_compare(deal, hellos, holder))
            for holder in range(len(nodes))
        ]
        replies = list(courier.exchange(nodes, questions.__getitem__, config.nodes.timeout))
        findings = _findings(replies, questions, hellos)
        # If one fell silent, the others wait for it or its replacement and are dealt to again.
        silent = [holder for holder in range(len(nodes)) if holder not in findings]
        if not silent:
            break
        failures.update({hellos[holder].name for holder in silent})
        ((name, count),) = failures.most_common(1)
        if count == ATTEMPTS:
            raise InputError(
                f"The node {name} left or timed out {ATTEMPTS} times while it got ready. See its "
                "output, or raise nodes.timeout."
            )
        # Its timeout may have used up the wait, and it needs a moment to be greeted again.
        give_up = max(give_up, time.monotonic() + min(config.nodes.wait, LONGEST_PAUSE))
        for holder in silent:
            lobby.ask_again(nodes[holder])

    for node in nodes:
        del lobby.waiting[node]
    names = _distinct([hello.name for hello in hellos])
    slots = [
        Shard(name, hellos[holder], findings[holder].survey, holdings[holder], deal.dealt(holder))
        for holder, name in enumerate(names)
    ]
    census, served = _census(deal, hellos, findings), deal.owners != NOBODY
    slot_of = ByUser(among(deal.users, served), slots, deal.owners[served])
    census = UserStats._make(column[served] for column in census)
    weights = class_weights(config, schema, [slot.survey.targets for slot in slots])
    population = Population(slot_of, census, schema, model_name, model, use, weights)
    seats = dict(zip(names, nodes, strict=True))
    return population, NodeRegistry(
        transport, courier, lobby, train_config, population, seats, notes
    )


def _await_nodes(
    transport: Transport, lobby: Lobby, config: Config, expected: int | None, give_up: float
) -> dict[int, Newcomer]:
    while True:
        for refusal in lobby.update(transport.connected()):
            raise InputError(refusal)
        out_of_time = time.monotonic() > give_up
        enough = len(lobby.waiting) >= (expected or 1)
        if enough and (expected or out_of_time or not lobby.greetings):
            return dict(list(lobby.waiting.items())[:expected])
        if out_of_time:
            raise InputError(
                f"Only {len(lobby.waiting)} of {expected or 1} nodes joined within "
                f"{config.nodes.wait:g} s. Start the others, or raise nodes.wait."
            )
        time.sleep(0 if lobby.greetings else POLL_SECONDS)


def _common_schema(config: Config, hellos: list[NodeInfo]) -> Schema:
    # One that names its columns, if any does, since the others cannot tell theirs apart.
    first = max(hellos, key=lambda hello: bool(hello.data_schema.columns))
    for hello in hellos:
        if hello.builtin_data and config.data.path:
            raise InputError(
                f"data.path is set, but the node {hello.name} serves the built-in data. "
                "Start it with --data."
            )
        if clashes := list(differences(first.data_schema, hello.data_schema)):
            raise InputError(
                f"The nodes {first.name} and {hello.name} hold different datasets: "
                f"{'; '.join(clashes)}. Prepare one site's data with --labels for every class, and "
                "the others' with --like and its schema.json."
            )
    return first.data_schema


def _model_name(config: Config, schema: Schema) -> str:
    # A default comes from a node, which must not point the server at a file.
    if config.model.name is None and schema.default_model not in ARCHITECTURES:
        raise InputError("The data has no default model here. Set model.name.")
    check_kind(name := config.model.name or schema.default_model, schema)
    return name


def _findings(
    replies: list[Reply], questions: list[Request], hellos: list[NodeInfo]
) -> dict[int, Findings]:
    findings = {}
    for holder, body, _ in replies:
        if isinstance(found := findings_in(body, questions[holder]), str):
            raise InputError(f"{found} (node {hellos[holder].name})")
        if found:
            findings[holder] = found
    return findings


def _census(deal: Deal, hellos: list[NodeInfo], findings: dict[int, Findings]) -> UserStats:
    """With a row for each user of the deal."""
    shapes = (((len(deal.users), part.shape[1]), part.dtype) for part in findings[0].census)
    whole = UserStats._make(np.zeros(*shape) for shape in shapes)
    for holder, found in findings.items():
        for column, part in zip(whole, found.census, strict=True):
            column[deal.held[holder][deal.dealt(holder)]] = part
    check_agreement(deal, hellos, whole.digests, [findings[n].compared for n in sorted(findings)])
    return whole


def _distinct(names: list[str]) -> list[str]:
    seen, distinct = Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return distinct
