"""Calling an algorithm's parts in order, and checking what they return."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedpace.common.config import Config
from fedpace.common.errors import RunError
from fedpace.common.model.weights import Vector
from fedpace.common.plugins import wrap_user_errors
from fedpace.server.algorithms.base import AlgorithmPart, Work
from fedpace.server.population import Population
from fedpace.server.state import PartState, ServerState
from fedpace.server.storage.arrays import ArrayStores, StorageError

# The name under which checkpoints know a custom part.
CUSTOM_PART = "own"


def overrides(part: object, hook: str, base: type = AlgorithmPart) -> bool:
    """Return whether a part defines that hook."""
    return getattr(type(part), hook) is not getattr(base, hook)


class AlgorithmPipeline:
    """The parts during one round. It gives each its state from the checkpoint."""

    def __init__(
        self,
        parts: dict[str, AlgorithmPart],
        config: Config,
        population: Population,
        state: ServerState,
        stores: ArrayStores,
        weights: Vector,
    ) -> None:
        self._config, self._parts, self._sizes = config, parts, population.sizes
        self._size, round_number = population.view.trainable.size, state.round + 1
        self.accepted: list[Work] = []
        self._trained: NDArray[np.bool_] | None = None
        weights.flags.writeable = False
        for name, part in parts.items():
            with self._errors_of(name, "cannot be given its attributes"):
                part.config, part.sizes, part.kept = config, population.sizes, self.accepted
                part._trainable, part.weights = population.view.trainable, weights
                part.round, part.lr = round_number, config.train.lr_in(round_number)
                part.state = state.parts.get(name, PartState({}, {})).as_dict()
                part.user_state, part.trained = stores[name], None

    def mu(self) -> float:
        """Return the round's mu."""
        mu = self._config.algorithm.mu
        for name in self._parts:
            mu = self._numeric(name, "mu", (), mu)
        return float(mu)

    def correction(self, user: str) -> Vector | None:
        """Return the sum of the parts' corrections for a user, if any part has one."""
        terms = []
        for name in self._parts:
            if (term := self._call(name, "correction", user)) is not None:
                terms.append(self._checked(name, "correction", (self._size,), term))
        return np.sum(terms, axis=0, dtype=np.float32) if terms else None

    def contribution(self, work: Work, delta: Vector) -> Vector:
        """Return a user's delta after every part has transformed it."""
        self.accepted.append(work)
        for name in self._parts:
            delta = self._numeric(name, "contribution", delta.shape, work, delta)
        return delta

    def step(self, delta: Vector) -> Vector:
        """Return the aggregate after every part has transformed it."""
        for name in self._parts:
            delta = self._numeric(name, "step", delta.shape, delta)
            delta = delta if self._trained is None else np.where(self._trained, delta, 0)
        return delta

    def set_trained(self, trained: NDArray[np.bool_]) -> None:
        """Tell the parts that users have trained only those weights."""
        self._trained = trained
        for part in self._parts.values():
            part.trained = trained

    def set_mean_step(self, vector: Vector) -> None:
        """Give the parts the users' mean delta for each effective step, from a secure sum."""
        for part in self._parts.values():
            part._mean_step = vector

    def probes(self) -> dict[str, list[str]]:
        """Return the users whose losses each part wants, for the parts that want any."""
        wanted = {name: self._call(name, "probes") for name in self._parts}
        for name, users in wanted.items():
            if not (isinstance(users, list) and all(str(user) in self._sizes for user in users)):
                raise RunError(
                    f"{self._subject(name)}: probes must return a list of users in `sizes`."
                )
        return {name: list(map(str, users)) for name, users in wanted.items() if users}

    def observe(self, losses: dict[str, float]) -> None:
        """Give each named part the loss that it asked for."""
        for name in losses.keys() & self._parts.keys():
            self._call(name, "observe", losses[name])

    def snapshot(self) -> dict[str, PartState]:
        """Return a copy of every part's state."""
        states = {}
        for name, part in self._parts.items():
            with self._errors_of(name, "has a state that cannot be saved"):
                states[name] = PartState.of(part.state, part.user_state.rounds)
            states[name].check(self._subject(name))
        return states

    def _call(self, name: str, hook: str, *arguments: Any) -> Any:
        method = f"{type(self._parts[name]).__name__}.{hook}"
        # An overflow shows as a diverged run.
        with self._errors_of(name, f"stops, as {method} fails"), np.errstate(all="ignore"):
            return getattr(self._parts[name], hook)(*arguments)

    def _numeric(self, name: str, hook: str, shape: tuple[int, ...], *arguments: Any) -> Any:
        return self._checked(name, hook, shape, self._call(name, hook, *arguments))

    def _checked(self, name: str, hook: str, shape: tuple[int, ...], result: Any) -> Any:
        is_number = isinstance(result, np.ndarray | np.number | float | int)
        if is_number and np.shape(result) == shape and np.asarray(result).dtype.kind in "biuf":
            return result
        wanted = f"a vector of {self._size} values" if shape else "a number"
        method = f"{type(self._parts[name]).__name__}.{hook}"
        found = (
            f"an array of shape {result.shape}"
            if isinstance(result, np.ndarray)
            else repr(result)[:40]
        )
        raise RunError(f"{self._subject(name)}: {method} must return {wanted}, and gave {found}.")

    def _subject(self, name: str) -> str:
        return "The algorithm" + f" {self._config.algorithm.name}" * (name == CUSTOM_PART)

    def _errors_of(self, name: str, failure: str) -> AbstractContextManager[None]:
        code = self._config.algorithm.name
        return wrap_user_errors(f"{self._subject(name)} {failure}", code, RunError, (StorageError,))
