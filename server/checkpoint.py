"""All the server's state after a round. Random streams need none: they follow from the round."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from common.errors import InputError
from common.weights import Weights

FORMAT = 1
FILE_NAME = "checkpoint.npz"


@dataclass(frozen=True)
class Checkpoint:
    round: int
    weights: Weights
    faulty_rounds: int = 0
    """In a row, those in which replies were faulty and none was usable."""

    def write(self, path: Path) -> None:
        state = {"format": FORMAT, "round": self.round, "faulty_rounds": self.faulty_rounds}
        with path.open("wb") as file:
            np.savez(file, *self.weights, state=json.dumps(state), allow_pickle=False)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with np.load(path, allow_pickle=False) as arrays:
                state = json.loads(str(arrays["state"]))
                if state["format"] > FORMAT:
                    raise InputError(f"{path} is in a newer format. Upgrade fedpace to read it.")
                weights = [arrays[f"arr_{index}"] for index in range(len(arrays) - 1)]
            return cls(state["round"], weights, state["faulty_rounds"])
        except (OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path} is damaged. Remove it to run again from the first round."
            ) from error
