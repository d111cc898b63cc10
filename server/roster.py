"""The run's slots: which users each serves, and which node fills it now."""

import hashlib
import json
import time
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

from common.architectures import ARCHITECTURES
from common.config import Config
from common.console import err
from common.contents import Greeting, Hello, Survey
from common.errors import InputError, RunError
from common.messages import ASSIGN, HELLO
from common.models import ModelId, check_kind
from common.workload import validation_size
from server.courier import POLL_SECONDS, Courier
from server.dealing import deal
from server.fleet.clock import Fleet
from server.fleet.owners import assign
from server.handshake import ask, assignment
from server.notes import Notes
from server.tables import Status


@dataclass
class Slot:
    name: str
    hello: Hello
    survey: Survey
    node: int | None


class Roster:
    def __init__(
        self,
        courier: Courier,
        config: Config,
        notes: Notes,
        expected: int | None,
        only: Set[str] | None = None,
    ) -> None:
        """Wait for `expected` nodes (None: any number) and deal their users, or `only` some."""
        self._courier, self._config, self._notes = courier, config, notes
        self._greeted: set[int] = set()
        self._waiting: dict[int, Hello] = {}
        self._busy: set[int] = set()
        self.slots: list[Slot] = []
        give_up = time.monotonic() + config.nodes.wait
        while not self.slots:
            refusals = self._greet(set(courier.grid.get_node_ids()))
            if refusals:
                raise InputError(f"A node cannot take part. {refusals[0]}")
            if len(self._waiting) >= (expected or 1):
                self._seat_all(dict(list(self._waiting.items())[:expected]), only)
            if not self.slots and time.monotonic() > give_up:
                raise InputError(
                    f"Only {len(self._waiting)} of {expected or 1} nodes joined within "
                    f"{config.nodes.wait:g} s. Start the others, or raise nodes.wait."
                )
            time.sleep(0 if self.slots else POLL_SECONDS)
        self.slot_of = {user: slot for slot in self.slots for user in slot.survey.users}
        self.facts = {user: self.slot_of[user].survey.users[user] for user in sorted(self.slot_of)}
        self.sizes = {
            user: facts.train - validation_size(facts.train, config.eval.validation)
            for user, facts in self.facts.items()
        }
        self.trainable = [user for user, size in self.sizes.items() if size]
        self.fleet: Fleet | None = None
        if config.fleet.devices and self.facts:
            owned = assign(config.fleet.devices, self.facts, self.schema.classes, config.seed)
            self.fleet = Fleet(config, owned)

    def all_devices(self) -> bool:
        return all(slot.hello.is_device for slot in self.slots)

    def fingerprint(self) -> str:
        """Of the content, so it is the same however the users are spread over files."""
        schema = self.schema
        meaning = [schema.shape, schema.classes, schema.vocabulary, schema.light_background]
        digests = {user: facts.digest for user, facts in self.facts.items()}
        return hashlib.sha256(json.dumps([meaning, digests]).encode()).hexdigest()

    def windows(self) -> dict[int, int]:
        """One message more than a node has workers, so that none of them waits for us."""
        return {slot.node: slot.hello.workers + 1 for slot in self.slots if slot.node is not None}

    def absence(self, slot: Slot) -> tuple[Status, str] | None:
        """Why a slot's users cannot be asked now. Not waiting for it keeps rounds quick."""
        if slot.node is None:
            return "lost", "the node is not connected"
        return (
            ("late", "the node is busy with an earlier round") if slot.node in self._busy else None
        )

    def anyone_connected(self) -> bool:
        return not {slot.node for slot in self.slots}.isdisjoint(self._courier.grid.get_node_ids())

    def refresh(self) -> None:
        """Look around, and wait only if nobody at all can work."""
        give_up = time.monotonic() + self._config.nodes.wait
        while True:
            self.look_around()
            if not all(map(self.absence, self.slots)):
                return
            if time.monotonic() > give_up:
                raise RunError(
                    f"Every node is gone, and none came back within {self._config.nodes.wait:g} s."
                )
            time.sleep(POLL_SECONDS)

    def _greet(self, connected: set[int]) -> list[str]:
        self._waiting = {node: hello for node, hello in self._waiting.items() if node in connected}
        newcomers = dict.fromkeys(sorted(connected - self._greeted), Greeting())
        self._greeted = connected
        hellos, refusals = ask(self._courier, HELLO, newcomers, Hello, self._config.nodes.wait)
        self._waiting |= hellos
        return list(refusals.values())

    def _assign(self, hands: dict[int, list[str]]) -> tuple[dict[int, Survey], dict[int, str]]:
        tasks = {node: assignment(self._config, self.model, hand) for node, hand in hands.items()}
        surveys, refusals = ask(self._courier, ASSIGN, tasks, Survey, self._config.nodes.timeout)
        for node in list(surveys):
            if surveys[node].users.keys() != set(hands[node]):
                del surveys[node]
                refusals[node] = "It reports other users than it was given."
        return surveys, refusals

    def _seat_all(self, hellos: dict[int, Hello], only: Set[str] | None) -> None:
        # By speed first, so the same users are slow in every run, whatever the nodes are called.
        nodes = sorted(hellos, key=lambda node: (hellos[node].step_rate or 0, hellos[node].name))
        first = hellos[nodes[0]]
        for hello in hellos.values():
            self._check_data(hello, first)
        self.schema = first.data_schema
        self.model_name = self._config.model.name or self.schema.default_model
        # A default comes from a node, which must not point the server at a file.
        if self._config.model.name is None and self.model_name not in ARCHITECTURES:
            raise InputError("The data has no default model here. Set model.name.")
        check_kind(self.model_name, self.schema)
        self.model = ModelId.of(self.model_name)
        held = [[u for u in hellos[node].users if only is None or u in only] for node in nodes]
        surveys, refusals = self._assign(
            dict(zip(nodes, deal(held, self._config.seed), strict=True))
        )
        for node, reason in refusals.items():
            raise InputError(f"{reason} (node {hellos[node].name})")
        silent = hellos.keys() - surveys.keys()
        for node in silent or nodes:
            del self._waiting[node]
        names: Counter[str] = Counter()
        for node in [] if silent else nodes:
            name = hellos[node].name
            names[name] += 1
            unique = name if names[name] == 1 else f"{name}#{names[name]}"
            self.slots.append(Slot(unique, hellos[node], surveys[node], node))

    def _check_data(self, hello: Hello, first: Hello) -> None:
        if hello.builtin_data and self._config.data.path:
            raise InputError(
                f"data.path is set, but the node {hello.name} serves the built-in data. "
                "Start it with --data."
            )
        if hello.data_schema != first.data_schema:
            raise InputError(
                f"The nodes {first.name} ({first.data_schema}) and {hello.name} "
                f"({hello.data_schema}) hold different datasets."
            )

    def look_around(self) -> None:
        """Notice who left, who came back and who is still busy."""
        connected = set(self._courier.grid.get_node_ids())
        for slot in self.slots:
            if slot.node is not None and slot.node not in connected:
                slot.node = None
                self._notes.add(f"The node {slot.name} left. Its users are lost until it returns.")
        for reason in self._greet(connected):
            self._notes.add(f"A node cannot take part. {reason}")
        for node, hello in list(self._waiting.items()):
            self._seat_again(node, hello)
        self._busy = self._courier.busy_nodes()

    def _seat_again(self, node: int, hello: Hello) -> None:
        vacant = [
            slot
            for slot in self.slots
            if slot.node is None
            and (slot.hello.users, slot.hello.data_schema) == (hello.users, hello.data_schema)
        ]
        if not vacant:
            # It stays in line: after a network cut its old connection may not have died yet.
            self._notes.add(f"The node {hello.name} waits, as no slot for its data is free.")
            return
        slot = min(
            vacant, key=lambda s: (s.hello.name != hello.name, s.hello.step_rate != hello.step_rate)
        )
        del self._waiting[node]
        surveys, refusals = self._assign({node: list(slot.survey.users)})
        if node not in surveys or surveys[node].users != slot.survey.users:
            reason = refusals.get(node, "It gave no answer, or its data has changed.")
            self._notes.add(f"The node {hello.name} cannot take the slot {slot.name}. {reason}")
            return
        if surveys[node].arithmetic != slot.survey.arithmetic:
            self._notes.add(f"The node {hello.name} came back with other arithmetic.")
        slot.node = node
        err.print(f"The node {hello.name} serves the users of {slot.name} again.")
