"""The parts that a config asks for, called in turn."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedpace.common.config import Config
from fedpace.common.errors import RunError
from fedpace.common.model.partition import WeightPartition
from fedpace.common.model.weights import Vector
from fedpace.common.plugins import wrap_user_errors
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM, AlgorithmPart, Work
from fedpace.server.algorithms.drift import (
    AdaptiveMu,
    AdaptiveMuOfRules1,
    FedNova,
    FedNovaOfRules1,
    Scaffold,
)
from fedpace.server.algorithms.optimisers import AdaptiveServer, ServerMomentum, ServerSGD
from fedpace.server.algorithms.privacy import ClipAndNoise
from fedpace.server.state import PartState
from fedpace.server.storage.arrays import StorageError, UserStates
from fedpace.server.storage.run_record import ALGORITHM_RULES

OWN_PART, MU_PART = "own", "adaptive-mu"


def parts_for(config: Config, rules: int = ALGORITHM_RULES) -> dict[str, AlgorithmPart]:
    """In the order of their calls, by the names that checkpoints know them under."""
    algorithm = config.algorithm
    wanted: dict[str, tuple[object, Callable[[], AlgorithmPart]]] = {
        MU_PART: (algorithm.mu_rule == "adaptive", AdaptiveMu if rules > 1 else AdaptiveMuOfRules1),
        "scaffold": (algorithm.correction == "scaffold", Scaffold),
        "fednova": (algorithm.normalize, FedNova if rules > 1 else FedNovaOfRules1),
        OWN_PART: (algorithm.is_custom, lambda: CUSTOM_ALGORITHM.load(algorithm.name)),
        "privacy": (config.privacy.clip, ClipAndNoise),
        "sgd": (algorithm.server == "sgd" and algorithm.server_lr != 1, ServerSGD),
        "momentum": (algorithm.server == "momentum", ServerMomentum),
        "adaptive": (algorithm.server not in ("sgd", "momentum"), AdaptiveServer),
    }
    return {name: make() for name, (is_wanted, make) in wanted.items() if is_wanted}


@dataclass(frozen=True)
class ServerAlgorithm:
    """What the parts remember is not here: each round hands it to them from the server's state."""

    config: Config
    parts: dict[str, AlgorithmPart]
    sharing: WeightPartition
    sizes: dict[str, int]
    user_states: Path


class AlgorithmPipeline:
    """The parts during one round."""

    def __init__(
        self, algorithm: ServerAlgorithm, saved: dict[str, PartState], number: int, weights: Vector
    ) -> None:
        self._config, self._parts = algorithm.config, algorithm.parts
        self._size = algorithm.sharing.trainable.size
        self._kept: list[Work] = []
        weights.flags.writeable = False
        for name, part in self._parts.items():
            state = saved.get(name, PartState({}, {}))
            with self._blaming(name, "cannot be given its attributes"):
                part.config, part.sizes = algorithm.config, algorithm.sizes
                part._trainable, part.weights, part.kept = (
                    algorithm.sharing.trainable,
                    weights,
                    self._kept,
                )
                part.round, part.lr = number, algorithm.config.train.lr_in(number)
                part.state = state.thawed()
                part.user_state = UserStates(algorithm.user_states, name, state.user_rounds, number)

    @property
    def corrects(self) -> bool:
        return any(type(p).correction is not AlgorithmPart.correction for p in self._parts.values())

    @property
    def own_part_sees_users(self) -> bool:
        part = self._parts.get(OWN_PART, AlgorithmPart())
        return type(part).contribution is not AlgorithmPart.contribution

    def count(self, kept: list[Work]) -> None:
        """In place of `contribution`, for work of which only the sum is known."""
        self._kept += kept

    def mu(self) -> float:
        mu = self._config.algorithm.mu
        for name in self._parts:
            mu = self._call(name, "mu", (), mu)
        return float(mu)

    def correction(self, user: str) -> Vector | None:
        given = (self._call(name, "correction", None, user) for name in self._parts)
        terms = [term for term in given if term is not None]
        return np.sum(terms, axis=0, dtype=np.float32) if terms else None

    def contribution(self, work: Work, change: Vector) -> Vector:
        self._kept.append(work)
        for name in self._parts:
            change = self._call(name, "contribution", change.shape, work, change)
        return change

    def step(self, change: Vector) -> Vector:
        for name in self._parts:
            change = self._call(name, "step", change.shape, change)
        return change

    def snapshot(self) -> dict[str, PartState]:
        states = {}
        for name, part in self._parts.items():
            with self._blaming(name, "has a state that cannot be saved"):
                states[name] = PartState.of(part.state, part.user_state.rounds)
            if odd := states[name].unfit():
                raise RunError(f"{self._subject(name)}: state[{odd[0]!r}] is no array or number.")
        return states

    def _call(self, name: str, hook: str, shape: tuple[int, ...] | None, *arguments: Any) -> Any:
        """Without a `shape`, the hook gives a whole vector or nothing."""
        method = f"{type(self._parts[name]).__name__}.{hook}"
        # An overflow shows as a diverged run.
        with self._blaming(name, f"stops, as {method} fails"), np.errstate(all="ignore"):
            result = getattr(self._parts[name], hook)(*arguments)
        if result is None and shape is None:
            return None
        expected = (self._size,) if shape is None else shape
        is_numeric = isinstance(result, np.ndarray | np.number | float | int)
        if (
            not is_numeric
            or np.shape(result) != expected
            or np.asarray(result).dtype.kind not in "biuf"
        ):
            wanted = f"a vector of {self._size} values" if expected else "a number"
            raise RunError(f"{self._subject(name)}: {method} must return {wanted}.")
        return result

    def _subject(self, name: str) -> str:
        return (
            f"The algorithm {self._config.algorithm.name}" if name == OWN_PART else "The algorithm"
        )

    def _blaming(self, name: str, failure: str) -> AbstractContextManager[None]:
        code = self._config.algorithm.name
        return wrap_user_errors(
            f"{self._subject(name)} {failure}", code, RunError, sparing=(StorageError,)
        )
