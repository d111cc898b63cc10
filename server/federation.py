"""What stays the same from round to round: the config, the users, their nodes and their timing."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass
from functools import cached_property, partial

from fedpace.common.config import Config
from fedpace.common.data.user_lists import MANY_USERS
from fedpace.common.model.weights import Layout
from fedpace.common.protocol.training import Fault
from fedpace.common.seeding import stream
from fedpace.common.tasks.base import Task
from fedpace.common.tasks.metrics import Metric
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.population import Population, Shard
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.state import ServerState
from fedpace.server.storage.client_states import ClientStateStore, StateHome
from fedpace.server.submodels import Submodels
from fedpace.server.timing.base import Timing
from fedpace.server.timing.fleet import FleetModel


@dataclass(frozen=True)
class Federation:
    """A run's users and nodes, and what every round needs to know about them."""

    config: Config
    population: Population
    nodes: NodeRegistry
    """The one member that changes, as nodes come and go. No checkpoint could hold that."""
    task: Task
    metric: Metric
    fleet: FleetModel | None
    timing: Timing
    home: StateHome
    client_state_layouts: dict[str, Layout]
    """What the client parts keep for each user."""
    submodels: Submodels | None = None
    unscored_in: Callable[[int], Set[str]] | None = None
    """In a replay, the users whose nodes were away at a round's evaluation."""
    only_scores: Shard | None = None
    """The one shard whose users are scored, if not all are."""

    @cached_property
    def eval_users(self) -> dict[Shard, list[str]]:
        """The users who are scored, sorted, under the shards that hold them."""
        found = self.population.sample_for_evaluation(self.config.eval.users, self.config.seed)
        return {self.only_scores: found[self.only_scores]} if self.only_scores else found

    @cached_property
    def baseline(self) -> float | None:
        """The constant baseline's prediction, if the nodes have told of their labels."""
        return self.task.baseline_prediction(self.population.labels)

    def fault_of(self, user: str) -> Fault | None:
        """Return how a user misbehaves, if it is one of faults.share."""
        faults = self.config.faults
        if not (faults.share and user in self._faulty_users):
            return None
        return Fault(flips_labels=faults.kind == "flipped_labels", factor=faults.factor)

    @cached_property
    def _faulty_users(self) -> frozenset[str]:
        users = self.population.trainable
        order = stream(self.config.seed, "faults").permutation(len(users))
        count = max(1, int(self.config.faults.share * len(users) + 0.5 + 1e-9))
        return frozenset(users[index] for index in order[:count])

    def candidates(
        self, round_number: int, clock: float, is_free: Callable[[str], bool] | None = None
    ) -> CandidatePool:
        """Return the users who can be asked to train then. Only a trace can leave nobody."""
        mask = self.fleet.available(round_number, clock) if self.fleet else None
        is_large, left = len(self.population.users) > MANY_USERS, self.nodes.left
        # The server's noise is set for a sample of all users, even of those who have left.
        if left and not self.config.privacy.protects_users and self._has_others(left):
            is_free = partial(_has_stayed, self.population.shard_of, left, is_free)
        return CandidatePool(self.population.trainable, mask, is_free, rejection_sampling=is_large)

    def _has_others(self, left: Set[Shard]) -> bool:
        stayed = (shard.stats for shard in self.population.shards if shard not in left)
        return any((stats.sizes[:, 0] > stats.held_out[:, 0]).any() for stats in stayed)

    def client_states(self, state: ServerState) -> ClientStateStore:
        """Return the users' stored state, as the round after `state` finds it."""
        return ClientStateStore(self.home, state, self.client_state_layouts)


def _has_stayed(
    shard_of: Mapping[str, Shard],
    left: Set[Shard],
    is_free: Callable[[str], bool] | None,
    user: str,
) -> bool:
    return shard_of[user] not in left and (is_free is None or is_free(user))
