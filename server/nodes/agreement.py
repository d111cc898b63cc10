"""The first exchange among a run's nodes: whose users are whose, and one schema for all."""

from collections.abc import Set
from typing import NamedTuple

from fedpace.common.config import Config
from fedpace.common.console import note
from fedpace.common.data import agreement
from fedpace.common.data.agreement import SchemaMoments, outline
from fedpace.common.data.differences import differences
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import as_bits
from fedpace.common.data.views import View
from fedpace.common.errors import InputError, short_list
from fedpace.common.protocol.handshake import NodeInfo
from fedpace.common.protocol.messages import Request
from fedpace.common.protocol.statistics import MomentsRequest, SchemaRequest, SchemaResponse
from fedpace.common.secure import totals
from fedpace.server.nodes.comparison import Comparison
from fedpace.server.nodes.lobby import Holders
from fedpace.server.nodes.sharding import ShardAssignment, assign_shards


class Division(NamedTuple):
    """The holders' users, as a run knows them, and which holder serves each."""

    prefixes: list[str]
    holdings: list[list[str]]
    assignment: ShardAssignment

    def views(self, agreed: Schema | None) -> list[View | None]:
        """Return each holder's view, in that schema if it is not their own."""
        return [View.of(agreed, prefix) for prefix in self.prefixes]

    def bits(self, holder: int) -> bytes:
        """Return a bit for each of a holder's users, set for those that it serves."""
        return as_bits(self.assignment.assigned(holder))


def prefix_for(site: str) -> str:
    """Return what keeps a site's user ids apart from all others. No site's name has a slash."""
    return f"{site}/"


def divide(holders: Holders, seed: int, only: Set[str] | None = None) -> Division:
    """Give each user to one holder. Sites that have chosen the same ids keep their own users."""
    assignment = assign_shards(holders.users, seed, only)
    if not (sites := Comparison(holders, assignment).clashing_sites()):
        return Division([""] * len(holders.users), holders.users, assignment)
    note(
        f"The sites {short_list(sorted(sites))} use the same user ids, so their names go in front."
    )
    # All sites, since one that had an id such as north/0 would otherwise take that user.
    prefixes = [prefix_for(info.site) if info.site else "" for info in holders.infos]
    holdings = [View(prefix=p).users(own) for p, own in zip(prefixes, holders.users, strict=True)]
    return Division(prefixes, holdings, assign_shards(holdings, seed, only))


def joint_outline(holders: Holders, config: Config) -> Schema:
    """Return the outline of a schema that all the holders' data fits, or refuse them."""
    for info in holders.infos:
        if info.builtin_data and config.data.path:
            raise InputError(
                f"data.path is set, but the node {info.name} serves the built-in data. "
                "Start it with --data."
            )
    schemas = (outline(info.data_schema) for info in holders.infos)
    return agreement.union(dict(zip(holders.names, schemas, strict=True)))


def has_schema(info: NodeInfo, schema: Schema, digest: str | None) -> bool:
    """Return whether a node's data is stored in that schema, whose statistics have that digest."""
    is_alike = not any(differences(outline(schema), outline(info.data_schema)))
    return is_alike and digest is not None and info.schema_digest == digest


def common_schema(holders: Holders, joint: Schema) -> Schema | None:
    """Return the schema if all the holders were prepared with the same."""
    infos = holders.infos
    if not all(has_schema(info, joint, infos[0].schema_digest) for info in infos):
        return None
    # One that names its columns is preferred, since the others cannot tell theirs apart.
    holder = max(range(len(infos)), key=lambda n: bool(infos[n].data_schema.columns))
    if agreement.statistics_digest(schema := infos[holder].data_schema) == infos[0].schema_digest:
        return schema
    (response,) = holders.ask([(holder, Request(SchemaRequest()))])
    assert isinstance(response.content, SchemaResponse)
    if agreement.statistics_digest(response.content.data_schema) != infos[0].schema_digest:
        raise InputError(
            f"The node {infos[holder].name} has sent another schema than it announced."
        )
    return response.content.data_schema


def agreed_schema(holders: Holders, division: Division, joint: Schema, config: Config) -> Schema:
    """Return the schema that preparing all the holders' samples together would give."""
    scales_weights = any("scaling" in info.provenance.statistics for info in holders.infos)
    is_scaled = joint.scaling or joint.target_scaling or scales_weights
    if config.privacy.method and is_scaled:
        raise InputError(
            "The privacy guarantee would not hold: the data's scaling would be worked out from the "
            "sites' samples without noise. Prepare each site's data with --scale none, or with "
            "--like and one schema of public data."
        )
    if config.privacy.method or not (is_scaled or joint.fill):
        return joint.model_copy(update={"fill": ()})
    return pooled_moments(holders, division, joint).complete(joint, scales_weights)


def pooled_moments(holders: Holders, division: Division, joint: Schema) -> SchemaMoments:
    """Return the moments of all training samples. They are always masked, as only the sum is
    needed."""
    masks = totals.masks_for([info.sum_key for info in holders.infos])
    requests = [
        (
            holder,
            Request(MomentsRequest(users=division.bits(holder), masks=masks[holder]), view=view),
        )
        for holder, view in enumerate(division.views(joint))
    ]
    parts = [array for response in holders.ask(requests) for array in response.arrays]
    numbers = totals.decode(parts, 0).numbers if parts and totals.fits(parts, 0) else []
    if len(parts) != len(requests) or len(numbers) != SchemaMoments.length(joint):
        raise InputError("The nodes' sums do not fit together. Install one release.")
    if None in numbers:
        raise InputError("Some site's values are too large to add up. Give them a larger unit.")
    return SchemaMoments.of_sums([number or 0 for number in numbers], joint)
