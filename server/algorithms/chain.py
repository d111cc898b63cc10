"""The parts that a config asks for, called in turn."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common.config import Config
from common.errors import RunError
from common.models import gist
from common.weights import Trainable, Vector
from server.algorithms import own
from server.algorithms.drift import AdaptiveMu, FedNova, Scaffold
from server.algorithms.optimisers import AdaptiveServer, ServerMomentum, ServerSGD
from server.algorithms.part import AlgorithmPart, Work
from server.algorithms.privacy import ClipAndNoise
from server.checkpoint import PartState
from server.user_states import UserStates


def parts_for(config: Config) -> dict[str, AlgorithmPart]:
    """In the order of their calls, by the names that checkpoints know them under."""
    algorithm = config.algorithm
    wanted: dict[str, tuple[object, Callable[[], AlgorithmPart]]] = {
        "adaptive-mu": (algorithm.mu_rule == "adaptive", AdaptiveMu),
        "scaffold": (algorithm.correction == "scaffold", Scaffold),
        "fednova": (algorithm.normalize, FedNova),
        "own": (algorithm.is_own, lambda: own.load(algorithm)),
        "privacy": (config.privacy.clip, ClipAndNoise),
        "sgd": (algorithm.server == "sgd" and algorithm.server_lr != 1, ServerSGD),
        "momentum": (algorithm.server == "momentum", ServerMomentum),
        "adaptive": (algorithm.server not in ("sgd", "momentum"), AdaptiveServer),
    }
    return {name: make() for name, (is_wanted, make) in wanted.items() if is_wanted}


@dataclass
class Chain:
    config: Config
    parts: dict[str, AlgorithmPart]
    trainable: Trainable
    kept: list[Work] = field(default_factory=list)

    def restore(self, sizes: dict[str, int], folder: Path, saved: dict[str, PartState]) -> None:
        for name, part in self.parts.items():
            state = saved.get(name, PartState({}, {}))
            part.config, part.sizes, part._trainable = self.config, sizes, self.trainable
            part.state = {k: v.copy() if v.ndim else v.item() for k, v in state.arrays.items()}
            part.user_state = UserStates(folder, name, state.user_rounds)

    def snapshot(self) -> dict[str, PartState]:
        states = {}
        for name, part in self.parts.items():
            arrays = {str(key): np.array(value) for key, value in part.state.items()}
            if odd := [key for key, array in arrays.items() if array.dtype.kind not in "biuf"]:
                raise RunError(f"The algorithm's state[{odd[0]!r}] is no array or number.")
            # The next round then sees what a resumed run would, down to the types.
            part.state = {k: v.copy() if v.ndim else v.item() for k, v in arrays.items()}
            states[name] = PartState(arrays, dict(part.user_state.rounds))
        return states

    def begin(self, number: int, weights: Vector) -> float:
        """Gives the round's mu."""
        self.kept, mu = [], self.config.algorithm.mu
        weights.flags.writeable = False
        for part in self.parts.values():
            part.round = part.user_state.round = number
            part.lr, part.weights, part.kept = self.config.train.lr_in(number), weights, self.kept
            mu = self._call(part, "mu", (), mu)
        return float(mu)

    def correction(self, user: str) -> Vector | None:
        given = (self._call(part, "correction", None, user) for part in self.parts.values())
        terms = [term for term in given if term is not None]
        return np.sum(terms, axis=0, dtype=np.float32) if terms else None

    def contribution(self, work: Work, change: Vector) -> Vector:
        self.kept.append(work)
        for part in self.parts.values():
            change = self._call(part, "contribution", change.shape, work, change)
        return change

    def step(self, change: Vector) -> Vector:
        for part in self.parts.values():
            change = self._call(part, "step", change.shape, change)
        return change

    def _call(
        self, part: AlgorithmPart, hook: str, shape: tuple[int, ...] | None, *arguments: Any
    ) -> Any:
        """Without a `shape`, the hook gives a whole vector or nothing."""
        name = f"{type(part).__name__}.{hook}"
        try:
            # An overflow shows as a diverged run.
            with np.errstate(all="ignore"):
                result = getattr(part, hook)(*arguments)
        except OSError:
            raise
        except Exception as error:
            raise RunError(f"The algorithm's {name} fails: {gist(error)}.") from error
        if result is None and shape is None:
            return None
        expected = (self.trainable.size,) if shape is None else shape
        if (
            not isinstance(result, np.ndarray | np.number | float | int)
            or np.shape(result) != expected
        ):
            wanted = f"a vector of {self.trainable.size} values" if expected else "a number"
            raise RunError(f"The algorithm's {name} must return {wanted}.")
        return result
