"""Dealing users among the nodes that hold them."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.data.user_lists import Indices, Mask, among
from fedpace.common.errors import InputError
from fedpace.common.protocol.handshake import NodeInfo
from fedpace.common.seeding import stream

NOBODY = -1


class Deal(NamedTuple):
    users: list[str]
    """Everyone whom any holder has, sorted."""
    held: list[Indices]
    """For each holder, its users' places among those."""
    owners: Indices
    """For each user, the holder to whom it is dealt."""

    def dealt(self, holder: int) -> Mask:
        """Of that holder's own users."""
        return np.asarray(self.owners[self.held[holder]] == holder)


def deal_out(holdings: Sequence[list[str]], seed: int, only: Set[str] | None = None) -> Deal:
    """Give each user to exactly one of its holders, evenly among those with the same users."""
    users, held = _union(holdings)
    wanted = np.ones(len(users), bool)
    if only is not None:
        wanted = np.fromiter(map(only.__contains__, users), bool, len(users))
    # A deck is the users who have the same holders.
    deck_of, holders = np.zeros(len(users), np.intp), [list[int]()]
    for holder, places in enumerate(own[wanted[own]] for own in held):
        before = np.flatnonzero(np.bincount(deck_of[places]))
        deck_of[places] = len(holders) + np.searchsorted(before, deck_of[places])
        holders += [[*holders[deck], holder] for deck in before]
    owners, order = np.full(len(users), NOBODY), np.argsort(deck_of, kind="stable")
    for deck in np.split(order, 1 + np.flatnonzero(np.diff(deck_of[order]))):
        if len(deck) and (turns := holders[deck_of[deck[0]]]):
            shuffled = deck[stream(seed, "dealing").permutation(len(deck))]
            owners[shuffled] = np.take(turns, np.arange(len(deck)) % len(turns))
    return Deal(users, held, owners)


def deal(holdings: Sequence[list[str]], seed: int) -> list[list[str]]:
    """Each holder's hand, by name."""
    found = deal_out(holdings, seed)
    return [among(found.users, found.owners == holder) for holder in range(len(holdings))]


def _union(holdings: Sequence[list[str]]) -> tuple[list[str], list[Indices]]:
    if all(users is holdings[0] for users in holdings):
        return holdings[0], [np.arange(len(holdings[0]))] * len(holdings)
    everyone = sorted(dict.fromkeys(user for users in holdings for user in users))
    places = dict(zip(everyone, range(len(everyone)), strict=True))
    return everyone, [np.fromiter(map(places.__getitem__, users), np.intp) for users in holdings]


def to_compare(deal: Deal, hellos: Sequence[NodeInfo], holder: int) -> Mask:
    """Of that node's users, those who were dealt to a node with other files."""
    is_other = np.array([hello.data_stamp != hellos[holder].data_stamp for hello in hellos])
    owners = deal.owners[deal.held[holder]]
    return np.asarray(is_other[owners] & (owners != NOBODY))


def check_agreement(
    deal: Deal,
    hellos: Sequence[NodeInfo],
    served: NDArray[np.uint8],
    compared: Sequence[NDArray[np.uint8]],
) -> None:
    """Takes every user's digest from the node that serves it, and each node's of the others."""
    for holder, digests in enumerate(compared):
        places = deal.held[holder][to_compare(deal, hellos, holder)]
        if len(clashes := places[(served[places] != digests).any(axis=1)]):
            other = deal.owners[clashes[0]]
            theirs = deal.held[other][to_compare(deal, hellos, other)]
            back = theirs[(served[theirs] != compared[other]).any(axis=1)]
            both = np.r_[clashes[deal.owners[clashes] == other], back[deal.owners[back] == holder]]
            first, second = sorted(hellos[each].name for each in (holder, other))
            more = f" and {len(both) - 1:,} more" * (len(both) > 1)
            raise InputError(
                f"The nodes {first} and {second} hold different data under the user id "
                f"{deal.users[both.min()]!r}{more}. Prepare each site's data with a --user-prefix "
                "of its own."
            )
