"""What users keep from one trip to the next, in the run's folder."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import Weights, all_finite, layout, size_in_bytes, unpack
from fedpace.common.protocol.compression import RESIDUAL
from fedpace.common.protocol.messages import ClientState
from fedpace.server.algorithms.merging import NOT_FINITE, InvalidUpdateError
from fedpace.server.federation import Federation
from fedpace.server.storage.arrays import Shelves, UserStates


class OnDisk(Mapping[str, NDArray[Any]]):
    """Each is read only as it is sent, so that questions which wait their turn hold no arrays."""

    def __init__(self, places: dict[str, tuple[UserStates, str]]) -> None:
        """Takes a shelf and a user for each name. Those who have nothing there are left out."""
        self._places = {name: (s, user) for name, (s, user) in places.items() if user in s.rounds}

    def __getitem__(self, name: str) -> NDArray[Any]:
        shelf, user = self._places[name]
        return np.asarray(shelf.get(user))

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class Lockers:
    """During one round. Only work that counts changes a user's belongings."""

    def __init__(self, federation: Federation, shelves: Shelves) -> None:
        population, self._shelves = federation.population, shelves
        self._layouts: dict[str, tuple[tuple[int, ...], str]] = {}
        if federation.config.compression.error_feedback:
            self._layouts[RESIDUAL] = (population.sharing.trainable.size,), np.dtype(np.float32).str
        self._own: Weights = []
        if personal := population.use.personal:
            weights = population.model.initial_weights()
            self._own = [weights[position] for position in personal.positions]
        self.own_bytes = size_in_bytes(layout(self._own))
        if personal:
            self._layouts[PERSONAL_WEIGHTS] = (self.own_bytes,), np.dtype(np.uint8).str

    def __bool__(self) -> bool:
        return bool(self._layouts)

    def of(self, user: str) -> ClientState:
        return OnDisk({name: (self._shelves[name], user) for name in self._layouts})

    def own_weights(self, users: list[str]) -> ClientState:
        return OnDisk({user: (self._shelves[PERSONAL_WEIGHTS], user) for user in users})

    def checked(self, given: ClientState) -> ClientState:
        if {name: layout([array])[0] for name, array in given.items()} != self._layouts:
            raise InvalidUpdateError("the user's own state has the wrong shapes or types")
        for name, array in given.items():
            if not all_finite(unpack(array, self._own) if name == PERSONAL_WEIGHTS else [array]):
                raise InvalidUpdateError(NOT_FINITE)
        return given

    def put(self, user: str, given: ClientState) -> None:
        for name, array in given.items():
            self._shelves[name][user] = array
