"""Describing the sites' data, with no model and no training."""

from functools import partial
from typing import NamedTuple

from fedpace.common.config import Config
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.protocol.handshake import Terms
from fedpace.common.protocol.statistics import DataSummary
from fedpace.server.nodes import agreement, summaries
from fedpace.server.nodes.lobby import Holders, Lobby
from fedpace.server.nodes.summaries import Edges
from fedpace.server.nodes.transport import Transport

ALL_SITES = "all sites"
_TWO_SITES = "With two sites, each that sees this can subtract its own part, and learn the other's."


class Survey(NamedTuple):
    """The sites' summaries of their training samples, in one schema."""

    data_schema: Schema
    edges: Edges
    sites: dict[str, DataSummary]
    """Under secure aggregation there is only one, of `ALL_SITES`."""
    findings: list[str]


def check_allowed(config: Config, nodes: int) -> None:
    """Refuse to describe data under settings that promise to hide it."""
    if config.privacy.method:
        raise InputError(
            "Statistics have no noise, so no epsilon would cover them. Leave out the keys of "
            "differential privacy if the sites agree to show them."
        )
    if config.privacy.secure_aggregation and nodes < 2:
        raise InputError("privacy.secure_aggregation hides nothing with one node. Add nodes.")


def survey(transport: Transport, config: Config, nodes: int) -> Survey:
    """Wait for so many nodes, and ask them."""
    terms = Terms(trains=False, secure_aggregation=config.privacy.secure_aggregation)
    return Lobby(transport, config.nodes, terms).start(nodes, partial(_survey, config))


def _survey(config: Config, holders: Holders) -> Survey:
    joint = agreement.joint_outline(holders, config)
    division = agreement.divide(holders, config.seed)
    moments = agreement.pooled_moments(holders, division, joint)
    edges = summaries.edges_for(joint, moments)
    if config.privacy.secure_aggregation:
        summed = summaries.summed(holders, division, joint, moments)
        return Survey(joint, edges, {ALL_SITES: summed}, [_TWO_SITES] * (len(holders.nodes) == 2))
    found = summaries.by_site(holders, division, joint, edges)
    return Survey(joint, edges, found, list(summaries.odd_units(joint, found)))
