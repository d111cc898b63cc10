"""The start of a run: checking its nodes' data, building the model and assigning the users."""

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from fedpace.common.config import Config
from fedpace.common.console import WarningLog, note
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import Mask
from fedpace.common.data.views import View
from fedpace.common.errors import InputError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.global_model import BuildOptions, GlobalModel, ModelMaker
from fedpace.common.model.identity import ModelId, check_kind
from fedpace.common.model.text import Cuts
from fedpace.common.plugins import imports_digest
from fedpace.common.protocol import sums
from fedpace.common.protocol.handshake import LabelStats, NodeInfo
from fedpace.common.protocol.messages import EngineId, ModelSpec, PluginId
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.secure import totals
from fedpace.common.tasks.registry import check_metric, metric_for
from fedpace.server.local_training import class_weights, personal_weights, settled
from fedpace.server.nodes import agreement, summaries
from fedpace.server.nodes.handshake import NodeSetup, setup_in, setup_request
from fedpace.server.nodes.lobby import Holders, Lobby
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.population import Population, Shard, merged
from fedpace.server.submodels import widths_for

Enrolled = tuple[Population, NodeRegistry]


class ShardPlan(NamedTuple):
    """A shard that a holder is about to be given."""

    holder: int
    name: str
    held: list[str]
    assigned: Mask
    view: View | None
    first_round: int = 1


@dataclass(frozen=True)
class Enrolment:
    """The steps from a lobby of nodes to a population. `lanes` and `earlier_widths` are those that
    a resumed run started with."""

    lobby: Lobby
    config: Config
    make_model: ModelMaker
    warnings: WarningLog
    lanes: int | None = None
    earlier_widths: Iterable[float] = ()

    def enrol(
        self, expected: int | None, only: Set[str] | None = None, known: Schema | None = None
    ) -> Enrolled:
        """Wait for the nodes, and assign their users or `only` some. With a `known` schema, sites
        agree on no other."""
        return self.lobby.start(expected, partial(self._enrol, only, known))

    def set_up(self, holders: Holders, schema: Schema, plans: Sequence[ShardPlan]) -> Enrolled:
        """Build the model, and give the holders their shards."""
        config, infos = self.config, [holders.infos[plan.holder] for plan in plans]
        name, model, spec = build_model(config, schema, self.make_model)
        widths = widths_for(config, name, model, infos, self.earlier_widths)
        fixed = settled(config, model), spec, schema, model.frozen.arrays
        founders = sum(plan.first_round == 1 for plan in plans)
        asked = [*_label_requests(config, infos[:founders]), *[False] * (len(plans) - founders)]
        lanes = self.lanes or config.train.lanes
        requests = [
            (plan.holder, setup_request(*fixed, lanes, widths, plan.assigned, labels, plan.view))
            for plan, labels in zip(plans, asked, strict=True)
        ]
        node_of, setups = {}, []
        for plan, info, (_, request), response in zip(
            plans, infos, requests, holders.ask(requests), strict=True
        ):
            if not isinstance(setup := setup_in(response, request, info), NodeSetup):
                raise InputError(f"{setup} (node {info.name})")
            shard = Shard(
                plan.name,
                info,
                setup.response,
                plan.held,
                plan.assigned,
                setup.stats,
                plan.view,
                plan.first_round,
            )
            node_of[shard] = holders.nodes[plan.holder]
            setups.append(setup)
        self.warnings.add(
            *reduce(Cuts.plus, (s.response.cuts or Cuts() for s in setups), Cuts()).warnings()
        )
        labels = _labels(schema, setups[:founders])
        weights = class_weights(config, schema, labels)
        population = Population(
            *merged(list(node_of)), labels, schema, name, model, spec, weights, widths
        )
        return population, self.registry(population, node_of)

    def registry(self, population: Population, node_of: dict[Shard, int]) -> NodeRegistry:
        """Return the registry of a population, some of whose shards have a node."""
        config = settled(self.config, population.model)
        return NodeRegistry(self.lobby, config, population, node_of, self.warnings)

    def _enrol(self, only: Set[str] | None, known: Schema | None, holders: Holders) -> Enrolled:
        config, agreed = self.config, None
        joint = agreement.joint_outline(holders, config)
        division = agreement.divide(holders, config.seed, only)
        is_remote = not all(info.sends_digests for info in holders.infos)
        if not (
            schema := (known if is_remote else None) or agreement.common_schema(holders, joint)
        ):
            schema = agreed = agreement.agreed_schema(holders, division, joint, config)
        if agreed and len(holders.nodes) > 1:
            note(f"The nodes were prepared apart, and have agreed on {agreed}.")
            if agreed.scaling and not config.privacy.secure_aggregation:
                found = summaries.by_site(holders, division, agreed, None)
                self.warnings.add(*summaries.odd_units(agreed, found))
        plans = [
            ShardPlan(n, name, division.holdings[n], division.assignment.assigned(n), view)
            for n, (name, view) in enumerate(
                zip(holders.names, division.views(agreed), strict=True)
            )
        ]
        return self.set_up(holders, schema, plans)


def build_model(
    config: Config, schema: Schema, make_model: ModelMaker
) -> tuple[str, GlobalModel, ModelSpec]:
    """Return the run's model, with its name and what nodes are told of it."""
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
        options=config.model.options,
        engine=engine,
        frozen_sha256=model.frozen.sha256,
        objective=PluginId.of(train.objective, train.options) if train.objective else None,
        part=PluginId.of(train.part, train.part_options, "client part") if train.part else None,
        personal=personal_weights(config.algorithm, model),
        imports_sha256=imports_digest(name, train.objective, train.part),
    )
    return name, model, spec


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
