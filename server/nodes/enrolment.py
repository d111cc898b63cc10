"""The start of a run: waiting for its nodes, checking their data and assigning their users."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from functools import partial

import numpy as np

from fedpace.common.config import Config
from fedpace.common.console import WarningLog
from fedpace.common.data.schema import Schema, differences
from fedpace.common.data.user_lists import among
from fedpace.common.errors import InputError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.global_model import BuildOptions, GlobalModel, ModelMaker
from fedpace.common.model.identity import ModelId, check_kind
from fedpace.common.plugins import imports_digest
from fedpace.common.protocol import sums
from fedpace.common.protocol.handshake import LabelStats, NodeInfo, UserStats
from fedpace.common.protocol.messages import EngineId, ModelSpec, PluginId, Request
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.secure import totals
from fedpace.common.tasks.registry import check_metric, metric_for
from fedpace.server.local_training import class_weights, personal_weights, settled
from fedpace.server.nodes.comparison import Comparison, SilentNodeError
from fedpace.server.nodes.dispatcher import Call, Dispatcher
from fedpace.server.nodes.handshake import (
    LONGEST_PAUSE,
    NewNode,
    NewNodes,
    NodeSetup,
    setup_in,
    setup_request,
)
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.nodes.sharding import UNASSIGNED, ShardAssignment, assign_shards
from fedpace.server.nodes.transport import Transport
from fedpace.server.population import ByUser, Population, Shard
from fedpace.server.submodels import widths_for

ATTEMPTS = 3


def enrol(
    transport: Transport,
    config: Config,
    make_model: ModelMaker,
    warnings: WarningLog,
    expected: int | None,
    only: Set[str] | None = None,
    lanes: int | None = None,
    earlier_widths: Iterable[float] = (),
) -> tuple[Population, NodeRegistry]:
    """Wait for `expected` nodes, or take those that are there, and assign their users or `only`
    some. `lanes` and `earlier_widths` are those that a resumed run started with."""
    dispatcher = Dispatcher(transport)
    new_nodes = NewNodes(dispatcher, config.nodes.wait)
    give_up, failures = time.monotonic() + config.nodes.wait, Counter[str]()
    while True:
        found = _await_nodes(dispatcher, new_nodes, config, expected, give_up)
        # By speed first, so the same users are slow in every run, whatever the nodes are called.
        nodes = sorted(found, key=lambda node: _rank(found[node].info))
        infos, holdings = [found[n].info for n in nodes], [found[n].users for n in nodes]
        schema = _common_schema(config, infos)
        model_name, model, spec = _build_model(config, schema, make_model)
        train_config, assignment = (
            settled(config, model),
            assign_shards(holdings, config.seed, only),
        )
        widths = widths_for(config, model_name, model, infos, earlier_widths)
        frozen, lanes = model.frozen.arrays, lanes or config.train.lanes
        request_for = partial(setup_request, train_config, spec, schema, frozen, lanes, widths)
        requests = [
            request_for(assignment.assigned(holder), labels)
            for holder, labels in enumerate(_label_requests(config, infos))
        ]
        setups = _set_up(dispatcher, nodes, requests, infos, config.nodes.timeout)
        # If one fell silent, the others wait for it or its replacement and are set up again.
        if not (silent := [holder for holder in range(len(nodes)) if holder not in setups]):
            try:
                Comparison(dispatcher, nodes, infos, assignment, config.nodes.timeout).check()
                break
            except SilentNodeError as error:
                silent = list(error.args)
        failures.update({infos[holder].name for holder in silent})
        ((name, count),) = failures.most_common(1)
        if count == ATTEMPTS:
            raise InputError(
                f"The node {name} left or timed out {ATTEMPTS} times while it got ready. See its "
                "output, or raise nodes.timeout."
            )
        # Its timeout may have used up the wait, and it needs a moment to be asked again.
        give_up = max(give_up, time.monotonic() + min(config.nodes.wait, LONGEST_PAUSE))
        for holder in silent:
            new_nodes.retry(nodes[holder])

    for node in nodes:
        del new_nodes.waiting[node]
    shards = [
        Shard(name, infos[n], setups[n].response, holdings[n], assignment.assigned(n))
        for n, name in enumerate(_distinct([info.name for info in infos]))
    ]
    served = assignment.owners != UNASSIGNED
    shard_of = ByUser(among(assignment.users, served), shards, assignment.owners[served])
    stats = UserStats._make(column[served] for column in _joined_stats(assignment, setups))
    labels = _labels(schema, [setups[holder] for holder in range(len(nodes))])
    weights = class_weights(config, schema, labels)
    population = Population(
        shard_of, stats, labels, schema, model_name, model, spec, weights, widths
    )
    node_of = dict(zip(shards, nodes, strict=True))
    registry = NodeRegistry(dispatcher, new_nodes, train_config, population, node_of, warnings)
    return population, registry


def _rank(info: NodeInfo) -> tuple[float, float, str]:
    return info.step_rate or 0, info.width or 1, info.name


def _await_nodes(
    dispatcher: Dispatcher,
    new_nodes: NewNodes,
    config: Config,
    expected: int | None,
    give_up: float,
) -> dict[int, NewNode]:
    while True:
        new_nodes.ask(dispatcher.connected())
        dispatcher.poll()
        for refusal in new_nodes.collect():
            raise InputError(refusal)
        out_of_time = time.monotonic() > give_up
        enough = len(new_nodes.waiting) >= (expected or 1)
        if enough and (expected or out_of_time or not new_nodes.asked):
            return dict(list(new_nodes.waiting.items())[:expected])
        if out_of_time:
            raise InputError(
                f"Only {len(new_nodes.waiting)} of {expected or 1} nodes joined within "
                f"{config.nodes.wait:g} s. Start the others, or raise nodes.wait."
            )


def _common_schema(config: Config, infos: list[NodeInfo]) -> Schema:
    # One that names its columns is preferred, since the others cannot tell theirs apart.
    first = max(infos, key=lambda info: bool(info.data_schema.columns))
    for info in infos:
        if info.builtin_data and config.data.path:
            raise InputError(
                f"data.path is set, but the node {info.name} serves the built-in data. "
                "Start it with --data."
            )
        if clashes := list(differences(first.data_schema, info.data_schema)):
            raise InputError(
                f"The nodes {first.name} and {info.name} hold different datasets: "
                f"{'; '.join(clashes)}. Prepare one site's data with --labels for every class, and "
                "the others' with --like and its schema.json."
            )
    return first.data_schema


def _build_model(
    config: Config, schema: Schema, make_model: ModelMaker
) -> tuple[str, GlobalModel, ModelSpec]:
    # A default comes from a node, which must not point the server at a file.
    if config.model.name is None and schema.default_model not in ARCHITECTURES:
        raise InputError("The data has no default model here. Set model.name.")
    check_kind(name := config.model.name or schema.default_model, schema)
    model_id, train, engine = ModelId.of(name), config.train, EngineId(name=config.train.engine)
    check_metric(config.eval.metric, schema)
    model = make_model(BuildOptions(name, schema, config, engine))
    metric_for(config.eval, schema, model.metrics)
    spec = ModelSpec(
        id=model_id,
        engine=engine,
        frozen_sha256=model.frozen.sha256,
        objective=PluginId.of(train.objective, train.options) if train.objective else None,
        part=PluginId.of(train.part, train.part_options, "client part") if train.part else None,
        personal=personal_weights(config.algorithm, model),
        imports_sha256=imports_digest(name, train.objective, train.part),
    )
    return name, model, spec


def _set_up(
    dispatcher: Dispatcher,
    nodes: list[int],
    requests: list[Request],
    infos: list[NodeInfo],
    timeout: float,
) -> dict[int, NodeSetup]:
    """Return the setups of the nodes that answer, by their indices."""
    calls = (Call(node, partial(requests.__getitem__, n), timeout) for n, node in enumerate(nodes))
    ids, setups = dispatcher.submit(calls), {}
    for call_id, body, _ in list(dispatcher.as_completed(ids)):
        holder = call_id - ids[0]
        if isinstance(setup := setup_in(body, requests[holder], infos[holder]), str):
            raise InputError(f"{setup} (node {infos[holder].name})")
        if setup:
            setups[holder] = setup
    return setups


def _label_requests(config: Config, infos: list[NodeInfo]) -> Sequence[SumMasks | bool]:
    """Return how each node is to send its label statistics."""
    if config.privacy.method == "dp-sgd" or not config.privacy.secure_aggregation:
        return [config.privacy.method != "dp-sgd"] * len(infos)
    if config.fleet.class_groups and not all(info.sends_digests for info in infos):
        raise InputError(
            "A device that is tied to classes needs a count of each user's labels, and under "
            "privacy.secure_aggregation the server sees only the sum. Remove `classes`."
        )
    return totals.masks_for([info.sum_key for info in infos])


def _labels(schema: Schema, setups: list[NodeSetup]) -> list[LabelStats]:
    if not (parts := [array for setup in setups for array in setup.masked_labels]):
        return [setup.response.targets for setup in setups]
    if not totals.fits(parts, schema.classes):
        raise InputError("The nodes' label counts do not fit together. Install one release.")
    return [sums.to_labels(totals.decode(parts, schema.classes))]


def _joined_stats(assignment: ShardAssignment, setups: dict[int, NodeSetup]) -> UserStats:
    """Return the nodes' statistics, with a row for each user of the assignment. Users have digests
    only if every node sent them."""
    columns = zip(*(setup.stats for setup in setups.values()), strict=True)
    joined = UserStats._make(
        np.zeros((len(assignment.users), min(part.shape[1] for part in parts)), parts[0].dtype)
        for parts in columns
    )
    for holder, setup in setups.items():
        for column, part in zip(joined, setup.stats, strict=True):
            column[assignment.held[holder][assignment.assigned(holder)]] = part[
                :, : column.shape[1]
            ]
    return joined


def _distinct(names: list[str]) -> list[str]:
    seen, distinct = Counter[str](), []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return distinct
