"""The files through which a peer gets its work and reports. This needs only NumPy."""

import json
import os
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

FOLDER_VARIABLE = "FEDPACE_SPEED_FOLDER"
TASK_FILE, OUTCOME_FILE, TEST = "task.json", "outcome.json", "test"


@dataclass(frozen=True)
class Task:
    model: str
    schema: dict[str, Any]
    seed: int
    cohorts: list[list[str]]
    """Each round's users, largest first, by the names of their files."""
    steps: dict[str, int]
    """What fedpace plans for each user."""
    epochs: int
    batch_size: int
    lr: float
    scored: bool

    def check_steps(self, user: str, done: int) -> None:
        """A peer that did other work than fedpace must fail, not give a time."""
        if done != self.steps[user]:
            raise RuntimeError(f"{user} took {done} steps, and fedpace takes {self.steps[user]}.")

    def write(self, folder: Path) -> None:
        (folder / TASK_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls) -> Self:
        return cls(**json.loads((_folder() / TASK_FILE).read_text()))


def samples(name: str) -> tuple[np.ndarray, np.ndarray]:
    with np.load(_folder() / f"{name}.npz") as arrays:
        return arrays["x"], arrays["y"]


def report(times: list[float], accuracy: float | None, packages: list[str]) -> None:
    """`times` are the start of the first round and the end of each, by `time.time`."""
    versions = {package: version(package) for package in packages}
    draft = _folder() / f".{OUTCOME_FILE}"
    draft.write_text(json.dumps({"times": times, "accuracy": accuracy, "versions": versions}))
    draft.replace(_folder() / OUTCOME_FILE)


def _folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])
