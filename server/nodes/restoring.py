"""Finding nodes for the shards in a run's roster, when it resumes or is replayed."""

import time
from collections.abc import Set
from functools import partial

import numpy as np

from fedpace.common.data.agreement import outline
from fedpace.common.data.user_lists import among
from fedpace.common.data.views import View
from fedpace.common.errors import InputError, short_list
from fedpace.server.local_training import class_weights
from fedpace.server.nodes.enrolment import Enrolled, Enrolment, ShardPlan, build_model
from fedpace.server.nodes.lobby import Holders
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.population import Population, Shard, merged
from fedpace.server.storage.roster import Roster
from fedpace.server.submodels import widths_for


class OtherDataError(InputError):
    """The nodes' data is not what the run was trained on."""


def await_sites(
    enrolment: Enrolment, roster: Roster, departed: Set[str], excluded: Set[str]
) -> Enrolled:
    """Wait until each shard's node is back, but for those that have left. The `excluded` ones are
    not let in again."""
    config, (shards, schema, labels) = enrolment.config, roster
    name, model, spec = build_model(config, schema, enrolment.make_model)
    infos = [shard.info for shard in shards]
    widths = widths_for(config, name, model, infos, enrolment.earlier_widths)
    weights = class_weights(config, schema, labels)
    population = Population(*merged(shards), labels, schema, name, model, spec, weights, widths)
    nodes = enrolment.registry(population, {})
    nodes.go_on_without(departed, excluded)
    while True:
        nodes.refresh()
        if not (missing := [s for s in shards if nodes.absence(s) and s not in nodes.left]):
            break
        _refuse_misfits(nodes, missing, len(shards))
        if time.monotonic() > enrolment.lobby.give_up and not nodes.is_setting_up:
            names = [shard.name for shard in missing]
            raise InputError(
                f"Not all the run's nodes joined within {config.nodes.wait:g} s. Start "
                f"{short_list(names)}, raise nodes.wait, or go on without a site that has left, as "
                f"in `fedpace resume RUN --without {names[0]}`."
            )
        nodes.dispatcher.poll()
    if len(nodes.left) == len(shards):
        raise InputError("Every one of the run's nodes has left, so it cannot go on.")
    return population, nodes


def _refuse_misfits(nodes: NodeRegistry, missing: list[Shard], count: int) -> None:
    """Raise for a node that comes in a missing one's place with other data. Any other may be a new
    site, which joins later."""
    names = {shard.info.name for shard in missing}
    all_differ = len(missing) == count <= len(nodes.misfits)
    for name, reason in nodes.misfits.items():
        if name in names or all_differ:
            raise OtherDataError(
                f"This is not the run's data, or it has changed. {reason} Put the old data back."
            )


def from_datasets(enrolment: Enrolment, roster: Roster, expected: int | None) -> Enrolled:
    """Give each shard to a node in this process that holds its users."""

    def set_up(holders: Holders) -> Enrolled:
        plans = list(map(partial(_plan, holders, roster), roster.shards))
        return enrolment.set_up(holders, roster.data_schema, plans)

    return enrolment.lobby.start(expected, set_up)


def _plan(holders: Holders, roster: Roster, shard: Shard) -> ShardPlan:
    prefix = shard.view.prefix if shard.view else ""
    view, users = (
        View(agreed=roster.data_schema, prefix=prefix),
        set(among(shard.held, shard.assigned)),
    )
    holdings = list(map(view.users, holders.users))
    fitting = [holder for holder, held in enumerate(holdings) if users.issubset(held)]
    marks = [
        (
            info.schema_digest == shard.info.schema_digest,
            info.name == shard.info.name,
            holdings[holder] == shard.held,
            outline(info.data_schema) == outline(shard.info.data_schema),
        )
        for holder in fitting
        for info in [holders.infos[holder]]
    ]
    if not marks or (prefix and (marks.count(max(marks)) > 1 or not any(max(marks)[:2]))):
        raise OtherDataError(
            f"No dataset is known to be that of the node {shard.name}. Give each node's with "
            "--data NAME=PATH."
        )
    holder = fitting[marks.index(max(marks))]
    assigned = np.fromiter(map(users.__contains__, holdings[holder]), bool)
    return ShardPlan(holder, shard.name, holdings[holder], assigned, view, shard.first_round)
