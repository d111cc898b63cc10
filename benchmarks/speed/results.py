"""Raw measurements, kept as a line of JSON each."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel


class Measurement(BaseModel):
    turn: str = ""
    """Names one repeat of one command. Ratios are taken only within a turn."""
    workload: str = ""
    contender: str = ""
    variant: str = ""
    machine: str = ""
    versions: dict[str, str] = {}
    startup_seconds: float | None = None
    """From the launch to the end of the first round, without evaluation."""
    round_seconds: list[float] = []
    peak_bytes: int | None = None
    accuracy: dict[int, float] = {}
    """By round."""
    facts: dict[str, Any] = {}

    def steady_rounds(self, last: int | None = None) -> slice:
        """The first round warms up, unless it is the only one."""
        return slice(min(1, len(self.round_seconds[:last]) - 1), last)

    def steady_seconds(self, last: int | None = None) -> float:
        """A mean, so that the occasional checkpoint counts."""
        return statistics.fmean(self.round_seconds[self.steady_rounds(last)])

    def append_to(self, path: Path) -> None:
        with path.open("a") as file:
            file.write(self.model_dump_json(exclude_defaults=True) + "\n")


class Results:
    def __init__(self, measurements: Iterable[Measurement]) -> None:
        self.measurements = list(measurements)

    @classmethod
    def read(cls, paths: Iterable[Path]) -> "Results":
        lines = (line for path in paths for line in path.read_text().splitlines(keepends=True))
        # A line with no end was cut off.
        return cls(Measurement.model_validate_json(line) for line in lines if line.endswith("\n"))

    def of(self, workload: str, contender: str = "fedpace") -> list[Measurement]:
        return [m for m in self.measurements if (m.workload, m.contender) == (workload, contender)]

    def fastest(self, workload: str, contender: str = "fedpace") -> dict[str, Measurement]:
        """For each turn, the run with the contender's best settings."""
        runs = sorted(self.of(workload, contender), key=Measurement.steady_seconds, reverse=True)
        return {run.turn: run for run in runs}

    def pairs(
        self, first: tuple[str, str], second: tuple[str, str]
    ) -> list[tuple[Measurement, Measurement]]:
        others = self.fastest(*second)
        return [(run, others[turn]) for turn, run in self.fastest(*first).items() if turn in others]
