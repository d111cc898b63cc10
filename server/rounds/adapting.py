"""Moving an adaptive mu by the new model's training loss. It is always that of the same users, as
a cohort's would rise and fall with who is in it."""

from dataclasses import replace
from statistics import fmean

from fedpace.server.algorithms.drift import follow
from fedpace.server.algorithms.pipeline import MU_PART
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.rounds.polling import ask_for_losses
from fedpace.server.state import PartState, ServerState
from fedpace.server.timing.base import TripPlan


def adapted(
    federation: Federation, state: ServerState, roster: NodeRegistry, number: int
) -> tuple[ServerState, float | None]:
    """Also gives the loss after that round. Unless all of them answer, there is none."""
    config, population, users = federation.config, federation.population, federation.loss_panel
    if not users or (federation.replayed and federation.replayed.lacks_panel_loss(number)):
        return state, None
    roster.look_around()
    if any(roster.absence(population.slot_of[user]) for user in users):
        return state, None
    jobs = [TripPlan(0, user, population.sizes[user], 1, 0) for user in users]
    deadline = config.stragglers.deadline if federation.is_measured else None
    patience = deadline + config.stragglers.grace if deadline else config.nodes.timeout
    losses, _ = ask_for_losses(federation, state, roster, jobs, patience)
    if len(losses) < len(users):
        return state, None
    loss = fmean(map(losses.__getitem__, users), [job.samples for job in jobs])
    after = PartState.of(follow(state.parts[MU_PART].thawed(), config.algorithm.mu, loss), {})
    return replace(state, parts=state.parts | {MU_PART: after}), loss
