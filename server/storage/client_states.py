"""Where each user's state is: in the run folder for a simulated node, or on a real node's disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.protocol.messages import ClientState, StoredState
from fedpace.server.state import ServerState
from fedpace.server.storage.arrays import ArrayStore, ArrayStores


@dataclass(frozen=True)
class StateHome:
    """What a run offers for keeping its users' state."""

    folder: Path
    run: str
    """The run's id."""
    checkpointed: Callable[[], Mapping[str, int]]
    """Returns the versions on nodes that a resumed run would start from."""


class _Stored(Mapping[str, NDArray[Any]]):
    """Arrays that are read only as they are sent, so that queued requests hold none."""

    def __init__(self, keys: dict[str, tuple[ArrayStore, str]]) -> None:
        self._keys = {name: (s, user) for name, (s, user) in keys.items() if user in s.rounds}

    def __getitem__(self, name: str) -> NDArray[Any]:
        store, user = self._keys[name]
        return np.asarray(store.get(user))

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class ClientStateStore:
    """What the client parts keep for each user between trips, as one round finds and changes it.

    A state that an earlier release stored here goes to its real node with the user's next trip, and
    is then deleted."""

    def __init__(self, home: StateHome, state: ServerState, names: Iterable[str]) -> None:
        self.stores, self.names = ArrayStores(home.folder, state), list(names)
        self._home, self._before = home, state
        self.versions = dict(state.node_states)
        """The versions that real nodes keep."""

    def get(self, user: str, names: Iterable[str] | None = None) -> ClientState:
        """Return all of a user's arrays here, or the named ones. A new user has none."""
        return _Stored(
            {n: (self.stores[n], user) for n in (self.names if names is None else names)}
        )

    def by_user(self, name: str, users: list[str]) -> ClientState:
        """Return one array of each of those users who have it here, under their ids."""
        return _Stored({user: (self.stores[name], user) for user in users})

    def on_node(self, users: list[str]) -> StoredState:
        """Return which versions a real node is to use for those users."""
        versions = {user: self.versions[user] for user in users if user in self.versions}
        saved = self._home.checkpointed()
        oldest = min((saved.get(user, 0) for user in users), default=0)
        return StoredState(run=self._home.run, versions=versions, checkpointed=oldest)

    def put(self, user: str, state: ClientState, version: int | None) -> None:
        """Enter a user's new arrays, or their version on its node. It counts once the round's state
        is saved."""
        for name, array in state.items():
            self.stores[name][user] = array
        if version is not None:
            self.versions[user] = version
            for name in self.names:
                self.stores[name].rounds.pop(user, None)

    def undo(self, users: Set[str]) -> None:
        """Take back what this round has entered for those users."""
        parts = self._before.parts
        pairs = [
            (self.stores[n].rounds, parts[n].user_rounds if n in parts else {}) for n in self.names
        ]
        for now, before in [*pairs, (self.versions, self._before.node_states)]:
            for user in users:
                now.pop(user, None)
            now.update({user: before[user] for user in users if user in before})
