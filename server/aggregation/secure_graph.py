"""Who shares masks with whom in secure aggregation, and how many shares give a secret away."""

import math
from collections import Counter
from collections.abc import Mapping, Set
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config
from fedpace.common.errors import FinalError
from fedpace.common.seeding import draw

COLLUDERS, DROPOUTS = 0.05, 0.1
# The chances that a round's privacy fails by either of its two causes, and that its recovery does.
LEAK_CHANCE, FAILURE_CHANCE = 2.0**-41, 2.0**-20
# Small cohorts get a margin for little cost: this many neighbours, and this share of the holders.
FEWEST_NEIGHBOURS, LEAST_THRESHOLD = 16, 1 / 3
MOST_NEIGHBOURS = 1000


class Threat(NamedTuple):
    """A cohort's size, and how many of its users may collude with the server or drop out."""

    users: int
    colluders: int
    dropouts: int

    @classmethod
    def of(cls, config: Config, nodes: list[int]) -> "Threat":
        """Return the threat to a cohort, given its number of users on each node. A node's users
        collude, or drop out, together. Its own users have no secrets from it."""
        users, privacy = sum(nodes), config.privacy
        shares = (
            COLLUDERS if privacy.colluders is None else privacy.colluders,
            _expected_dropouts(config) if privacy.dropouts is None else privacy.dropouts,
        )
        totals = list(accumulate(sorted(nodes, reverse=True) if nodes[1:] else [1] * users))
        counts = (math.floor(share * users + 1e-9) for share in shares)
        return cls(users, *(min(users - 1, next(n for n in totals if n >= c)) for c in counts))

    def least_threshold(self, neighbours: int) -> int:
        """Return the least threshold that the colluders among any user's holders do not reach."""
        if neighbours >= self.users - 1:
            return self.colluders + 1
        chances = self._chances(self.colluders, neighbours)
        return int((chances[::-1].cumsum() > LEAK_CHANCE / self.users).sum())

    def most_threshold(self, neighbours: int) -> int:
        """Return the highest threshold that the survivors among every user's holders reach."""
        if neighbours >= self.users - 1:
            return self.users - self.dropouts
        chances = self._chances(self.users - self.dropouts, neighbours)
        return int((chances.cumsum() < FAILURE_CHANCE / self.users).sum())

    def stays_connected(self, neighbours: int) -> bool:
        """Return whether the honest survivors do. Only two gaps in the ring, each as wide as a
        user's reach, could part them."""
        places = self.users * (self.users - neighbours - 1) / 2
        return bool(
            places * self._chances(self.colluders + self.dropouts, neighbours)[-1] < LEAK_CHANCE
        )

    def _chances(self, marked: int, drawn: int) -> NDArray[np.float64]:
        """Return the chance of each number of marked users among some drawn ones."""
        marked, counts = min(marked, self.users), np.arange(drawn + 1)
        logs = _log_choose(marked, counts) + _log_choose(self.users - marked, drawn - counts)
        return np.asarray(np.exp(logs - _log_choose(self.users, drawn)))


def _log_choose(total: int, chosen: Any) -> Any:
    from scipy.special import gammaln

    return gammaln(total + 1) - gammaln(chosen + 1) - gammaln(total - chosen + 1)


def _expected_dropouts(config: Config) -> float:
    """Return the usual share, or the share that the config is sure to leave out of the sum."""
    drawn = config.stragglers.share * (config.algorithm.partial_work == "drop")
    failing = max((device.dropout for device in config.fleet.members), default=0)
    return max(DROPOUTS, 1 - (1 - drawn) * (1 - failing) / (1 + config.fleet.over_selection))


@lru_cache(maxsize=256)
def fewest_neighbours(threat: Threat) -> int:
    """Return the least even number of neighbours that is private and recovers, or else all: the
    rule of Bell et al. 2020, with the chances that Google's federated-compute library allows."""
    for count in range(FEWEST_NEIGHBOURS, min(threat.users - 1, MOST_NEIGHBOURS + 1), 2):
        if threat.stays_connected(count) and threat.least_threshold(count) <= threat.most_threshold(
            count
        ):
            return count
    return threat.users - 1


class Graph:
    """One round's neighbours. Users lie on a shuffled ring, and each has the nearest on both sides
    as its neighbours."""

    def __init__(self, config: Config, round_number: int, node_of: Mapping[str, object]) -> None:
        """`node_of` has each user of the cohort, with what tells its device from others."""
        users, privacy = sorted(node_of), config.privacy
        threat = Threat.of(config, list(Counter(node_of.values()).values()))
        wanted = len(users) if config.needs_complete_graph else privacy.neighbours
        self.neighbours = min(wanted or fewest_neighbours(threat), len(users) - 1)
        if self.neighbours > MOST_NEIGHBOURS:
            raise FinalError(
                f"Secure aggregation would need more than {MOST_NEIGHBOURS:,} neighbours for each "
                f"of {len(users):,} users. Start a run with a smaller cohort, more nodes, or lower "
                "privacy.colluders and privacy.dropouts."
            )
        ring = [users[index] for index in draw(config.draw_seed, "ring", round_number, len(users))]
        reach = (self.neighbours + 1) // 2
        self.holders = {
            user: {ring[(index + step) % len(ring)] for step in range(-reach, reach + 1)}
            for index, user in enumerate(ring)
        }
        """Who holds each user's shares: its neighbours, and itself."""
        self.safe_threshold = threat.least_threshold(self.neighbours)
        threshold = math.ceil((privacy.threshold or LEAST_THRESHOLD) * (self.neighbours + 1) - 1e-9)
        if not privacy.threshold:
            threshold = min(threshold, threat.most_threshold(self.neighbours))
            threshold = max(threshold, self.safe_threshold)
        self.threshold = max(2, threshold)

    def is_connected(self, users: Set[str]) -> bool:
        """Return whether those users are connected. If not, unmasking would reveal each group's
        sum."""
        reached, frontier = set[str](), {min(users)}
        while frontier:
            reached |= frontier
            frontier = {n for user in frontier for n in self.holders[user] & users} - reached
        return reached == users
