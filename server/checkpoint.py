"""All the server's state after a round. Random streams need none: they follow from the round."""

import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from common.errors import InputError
from common.weights import Weights
from server import user_states
from server.stopping import Watch

FORMAT = 1
FILE_NAME = "checkpoint.npz"


class PartState(NamedTuple):
    """What one part of the algorithm remembers."""

    arrays: dict[str, NDArray[Any]]
    user_rounds: dict[str, int]


@dataclass(frozen=True)
class Checkpoint:
    round: int
    weights: Weights
    faulty_rounds: int = 0
    """In a row, those in which replies were faulty and none was usable."""
    parts: dict[str, PartState] = field(default_factory=dict)
    watch: Watch = field(default_factory=Watch)

    def user_files(self) -> set[str]:
        return {
            user_states.file_name(name, user, number)
            for name, part in self.parts.items()
            for user, number in part.user_rounds.items()
        }

    def write(self, path: Path) -> None:
        state = {
            "format": FORMAT,
            "round": self.round,
            "faulty_rounds": self.faulty_rounds,
            "parts": {name: [list(p.arrays), p.user_rounds] for name, p in self.parts.items()},
            "watch": self.watch._asdict(),
        }
        arrays = {f"{n}.{k}": v for n, part in self.parts.items() for k, v in part.arrays.items()}
        with path.open("wb") as file:
            np.savez(file, *self.weights, state=json.dumps(state), allow_pickle=False, **arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with np.load(path, allow_pickle=False) as arrays:
                state = json.loads(str(arrays["state"]))
                if state["format"] > FORMAT:
                    raise InputError(f"{path} is in a newer format. Upgrade fedpace to read it.")
                count = sum(name.startswith("arr_") for name in arrays)
                weights = [arrays[f"arr_{index}"] for index in range(count)]
                parts = {
                    name: PartState({key: arrays[f"{name}.{key}"] for key in keys}, user_rounds)
                    for name, (keys, user_rounds) in state.get("parts", {}).items()
                }
            watch = Watch(**state.get("watch", {}))
            return cls(state["round"], weights, state["faulty_rounds"], parts, watch)
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} is damaged. Remove it to run again from the first round."
            ) from error
