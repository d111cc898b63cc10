"""Nodes that connect to a run that has begun: those that return, and new sites."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from fedpace.common.config import Config
from fedpace.common.data.agreement import misfits, outline, statistics_digest
from fedpace.common.data.user_lists import Mask
from fedpace.common.data.views import View
from fedpace.common.protocol.handshake import DataTag, NodeInfo
from fedpace.common.protocol.messages import Request
from fedpace.server.nodes.agreement import has_schema, prefix_for
from fedpace.server.nodes.handshake import NewNode, NodeSetup, setup_request
from fedpace.server.nodes.lobby import distinct
from fedpace.server.population import Population, Shard

Gate = Callable[[NodeInfo, int], str | None]
"""Returns why the run can take no new site with that description and so many users, or None."""

DATA_CHANGED = "Its data has changed."


class Offer(NamedTuple):
    """The users that a node is being set up for."""

    node: int
    info: NodeInfo
    held: list[str]
    assigned: Mask
    view: View | None
    shard: Shard | None
    """The shard that it takes over, or None for a new site."""

    def request(self, config: Config, population: Population) -> Request:
        """Return its setup. It sends no labels, which could be told from the sum of the others."""
        fixed = config, population.spec, population.schema, population.model.frozen.arrays
        return setup_request(
            *fixed, population.lanes, population.widths, self.assigned, False, self.view
        )

    def as_shard(self, setup: NodeSetup, others: Iterable[Shard]) -> Shard:
        """Return a new site's shard."""
        name = distinct([*(shard.name for shard in others), self.info.name])[-1]
        return Shard(
            name, self.info, setup.response, self.held, self.assigned, setup.stats, self.view
        )


def could_serve(new: NewNode, shard: Shard, has_sites: bool) -> bool:
    """Return whether a node holds a shard's users, and may serve them. `has_sites` says whether
    the server can tell sites by their certificates."""
    then, now, view = shard.info, new.info, shard.view or View()
    if then.site not in (None, now.site if has_sites else now.name):
        return False
    is_alike = outline(then.data_schema) == outline(now.data_schema)
    # With an agreed schema, a change of policy may change the outline, and the tag checks the data.
    fits = view.agreed or (is_alike and then.schema_digest == now.schema_digest)
    return bool(fits) and view.users(new.users) == shard.held


def takeover(node: int, new: NewNode, vacant: list[Shard]) -> Offer:
    """Return the offer of the vacant shard whose last node was most like this one."""
    shard = min(
        vacant,
        key=lambda s: (
            s.info.name != new.info.name,
            s.info.width != new.info.width,
            s.info.step_rate != new.info.step_rate,
        ),
    )
    return Offer(node, new.info, shard.held, shard.assigned, shard.view, shard)


def invitation(
    node: int, new: NewNode, population: Population, taken: Iterable[list[str]]
) -> Offer | str:
    """Return the offer to a new site, or why it cannot join. `taken` are the users of others."""
    info, schema, prefix = new.info, population.schema, ""
    if clashes := list(misfits(schema, info.data_schema)):
        return f"Its data does not fit the run's schema: {'; '.join(clashes)}."
    others = set[str]().union(*taken)
    has_prefixes = any(shard.view and shard.view.prefix for shard in population.shards)
    if info.site and (has_prefixes or not others.isdisjoint(new.users)):
        prefix = prefix_for(info.site)
    if not others.isdisjoint(held := View(prefix=prefix).users(new.users)):
        return "Another node has some of its user ids. Prepare its data with a --user-prefix."
    agreed = None if has_schema(info, schema, statistics_digest(schema)) else schema
    return Offer(node, info, held, np.ones(len(held), bool), View.of(agreed, prefix), None)


def refusal(offer: Offer, setup: NodeSetup, shards: list[Shard]) -> str | None:
    """Return why a node that has been set up cannot have what it was offered, if it cannot."""
    info, like = offer.info, offer.shard or shards[0]
    if (info.keeps_state, info.sends_digests) != (like.info.keeps_state, like.info.sends_digests):
        return "It is another kind of node."
    if setup.response.engine != like.setup.engine:
        return f"It trains with {setup.response.engine}, and the run with {like.setup.engine}."
    if not offer.shard:
        copied = next((shard.name for shard in shards if _seems_copied(offer, setup, shard)), None)
        return copied and f"It seems to hold the data of {copied}. If not, give it a --user-prefix."
    if (info.width or 1) < (like.info.width or 1):
        return f"Its --width is less than {like.info.width or 1:g}."
    is_same = all(map(np.array_equal, setup.stats, like.stats))
    return None if is_same and not _differ(setup.response.tag, like.setup.tag) else DATA_CHANGED


def _seems_copied(offer: Offer, setup: NodeSetup, shard: Shard) -> bool:
    """Return whether a site has the users, the sizes and the statistics of another's dataset."""
    digest = offer.info.schema_digest
    if not digest or digest != shard.info.schema_digest or len(offer.held) != len(shard.held):
        return False
    ours, theirs = (
        [user.removeprefix(each.view.prefix if each.view else "") for user in each.held]
        for each in (offer, shard)
    )
    return ours == theirs and np.array_equal(setup.stats.sizes[shard.assigned], shard.stats.sizes)


def _differ(now: DataTag | None, then: DataTag | None) -> bool:
    return bool(now and then and now.scope == then.scope and now.value != then.value)
