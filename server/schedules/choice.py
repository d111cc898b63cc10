"""The schedule that a federation's config and nodes call for."""

from collections.abc import Iterator
from functools import partial

from fedpace.common.console import WarningLog
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.schedules.central import train_centrally
from fedpace.server.schedules.foreseen import Replayed, Virtual
from fedpace.server.schedules.in_turn import in_turn
from fedpace.server.schedules.interface import Played
from fedpace.server.schedules.live import Live
from fedpace.server.schedules.overlapped import overlapped
from fedpace.server.schedules.synchronous import train_cohort
from fedpace.server.state import ServerState


def rounds_from(
    federation: Federation, state: ServerState, roster: NodeRegistry, notes: WarningLog
) -> Iterator[Played]:
    """Until the run is over."""
    algorithm = federation.config.algorithm
    if not algorithm.is_asynchronous:
        train = train_centrally if algorithm.schedule == "central" else train_cohort
        return in_turn(federation, state, roster, partial(train, federation, roster))
    if federation.is_measured:
        live = Live(federation, roster, state.clock)
        return overlapped(federation, state, roster, live.train, notes)
    order = (Replayed if federation.replayed else Virtual)(federation, roster)
    return in_turn(federation, state, roster, order.train)
