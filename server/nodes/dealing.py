"""Dealing users among the nodes that hold them."""

from collections import defaultdict
from collections.abc import Sequence

from common.seeding import stream


def deal(holdings: Sequence[Sequence[str]], seed: int) -> list[list[str]]:
    """Give each user to exactly one of its holders, evenly among those with the same users."""
    holders = defaultdict(list)
    for slot, users in enumerate(holdings):
        for user in users:
            holders[user].append(slot)
    decks = defaultdict(list)
    for user in sorted(holders):
        decks[tuple(holders[user])].append(user)
    hands: list[list[str]] = [[] for _ in holdings]
    for slots, deck in decks.items():
        for turn, card in enumerate(stream(seed, "dealing").permutation(len(deck))):
            hands[slots[turn % len(slots)]].append(deck[card])
    return [sorted(hand) for hand in hands]
