"""Who shares masks and secrets with whom in a round."""

import math
from collections.abc import Set

from fedpace.common.config import Config
from fedpace.server.draws import draw

THRESHOLD = 1 / 3


class Graph:
    """Users lie on a shuffled ring, and each has the nearest on both sides as its neighbours."""

    def __init__(self, config: Config, number: int, users: list[str]) -> None:
        users, privacy = sorted(users), config.privacy
        ring = [users[index] for index in draw(config, "ring", number, len(users))]
        reach = (privacy.neighbours or max(16, 2 * math.ceil(math.log2(len(ring))))) // 2
        reach = len(ring) // 2 if config.needs_complete_graph else min(reach, len(ring) // 2)
        self.holders = {
            user: {ring[(place + step) % len(ring)] for step in range(-reach, reach + 1)}
            for place, user in enumerate(ring)
        }
        """Of each user's shares: its neighbours, and itself."""
        count = len(self.holders[ring[0]])
        self.threshold = max(2, math.ceil((privacy.threshold or THRESHOLD) * count - 1e-9))

    def is_connected(self, users: Set[str]) -> bool:
        """Otherwise unmasking would give away the sum of each piece."""
        reached, frontier = set[str](), {min(users)}
        while frontier:
            reached |= frontier
            frontier = {n for user in frontier for n in self.holders[user] & users} - reached
        return reached == users
