"""Giving vacant slots to nodes that arrive in mid-run. They warm up while the rounds go on."""

import numpy as np

from fedpace.common.config import Config
from fedpace.common.console import WarningLog, err
from fedpace.common.protocol.handshake import NodeInfo
from fedpace.common.protocol.messages import Request
from fedpace.server.nodes.assignment import Findings, assignment, findings_in
from fedpace.server.nodes.errands import Errands
from fedpace.server.nodes.lobby import Lobby, Newcomer
from fedpace.server.nodes.transport import Transport
from fedpace.server.population import Population, Shard


class Replacements:
    def __init__(
        self,
        transport: Transport,
        lobby: Lobby,
        config: Config,
        population: Population,
        notes: WarningLog,
    ) -> None:
        self._config, self._population, self._notes = config, population, notes
        self._lobby = lobby
        self._assignments = Errands(transport, config.nodes.timeout)
        self.warming: dict[int, tuple[NodeInfo, Shard]] = {}

    def offer(self, node: int, newcomer: Newcomer, vacant: list[Shard]) -> bool:
        """Whether there was a slot for its data."""
        hello, users = newcomer
        promised = {slot.name for _, slot in self.warming.values()}
        fitting = [
            slot
            for slot in vacant
            if slot.name not in promised
            and (slot.held, slot.hello.data_schema) == (users, hello.data_schema)
        ]
        if not fitting:
            self._notes.add(f"The node {hello.name} waits, as no slot for its data is free.")
            return False
        slot = min(
            fitting,
            key=lambda s: (s.hello.name != hello.name, s.hello.step_rate != hello.step_rate),
        )
        self.warming[node] = hello, slot
        self._assignments.ask([node], self._assignment(slot))
        return True

    def ready(self, connected: set[int]) -> dict[str, int]:
        """The nodes that have warmed up since the last call, by their slots' names."""
        self.warming = {node: place for node, place in self.warming.items() if node in connected}
        seats = {}
        for node, body in self._assignments.ended().items():
            if node in self.warming:
                hello, slot = self.warming.pop(node)
                if self._accepts(hello, slot, findings_in(body, self._assignment(slot))):
                    seats[slot.name] = node
                else:
                    self._lobby.ask_again(node)
        return seats

    def _assignment(self, slot: Shard) -> Request:
        population, frozen = self._population, self._population.model.frozen.arrays
        return assignment(
            self._config, population.use, population.schema, frozen, population.lanes, slot.dealt
        )

    def _accepts(self, hello: NodeInfo, slot: Shard, found: Findings | str | None) -> bool:
        served = self._population.served_by(slot)
        known = (column[served] for column in self._population.census)
        if not isinstance(found, Findings):
            reason = found or "It gave no answer."
        elif not all(map(np.array_equal, found.census, known)):
            reason = "Its data has changed."
        elif found.survey.engine != slot.survey.engine:
            reason = f"It trains with {found.survey.engine}, and the run with {slot.survey.engine}."
        else:
            if found.survey.arithmetic != slot.survey.arithmetic:
                self._notes.add(f"The node {hello.name} came back with other arithmetic.")
            err.print(f"The node {hello.name} serves the users of {slot.name} again.")
            return True
        self._notes.add(f"The node {hello.name} cannot take the slot {slot.name}. {reason}")
        return False
