"""Running the contenders in turn, and saving each measurement as it comes."""

import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import psutil

from benchmarks.speed import light_commands, limit, run_fedpace, run_flower, run_pfl, run_study
from benchmarks.speed.environments import BUILD
from benchmarks.speed.processes import TrialError
from benchmarks.speed.results import Measurement, Results
from benchmarks.speed.trial import Trial
from benchmarks.speed.workloads import WORKLOADS
from fedpace.common.environment import cores, cpu

LONG_WORKLOADS = {"10-nodes", "cohort-10", "cohort-100", "cohort-1000", "evaluation"}


@dataclass(frozen=True)
class Schedule:
    entries: list[tuple[str, str]]
    """Each a workload and a contender."""
    datasets: dict[str, Path]
    repeats: int
    long_repeats: int
    rounds: int | None
    flower_rounds: int
    out: Path

    def run(self) -> bool:
        """Whether every trial gave a measurement."""
        began, sound, done = time.time(), True, Results([])
        for repeat, name, contender in self.turns():
            start = time.monotonic()
            labels = {"turn": f"{began:.3f}/{repeat}", "workload": name, "contender": contender}
            try:
                for measurement in self._measure(name, contender, done):
                    done.measurements.append(
                        measurement.model_copy(update=labels | {"machine": _machine()})
                    )
                    done.measurements[-1].append_to(self.out)
                note = f"{time.monotonic() - start:.0f} s"
            except (TrialError, subprocess.TimeoutExpired) as error:
                sound, note = False, f"failed. {error}"
            print(f"repeat {repeat}, {name}, {contender}: {note}", file=sys.stderr)
        return sound

    def turns(self) -> Iterator[tuple[int, str, str]]:
        """Long trials come last, where a run that is cut off loses least."""
        order = list(WORKLOADS)
        entries = sorted(self.entries, key=lambda e: (e[0] in LONG_WORKLOADS, order.index(e[0])))
        for repeat in range(1, self.repeats + 1):
            for name, contender in entries:
                is_long = name in LONG_WORKLOADS or contender.startswith("flower")
                if not is_long or repeat > self.repeats - self.long_repeats:
                    yield repeat, name, contender

    def _measure(self, name: str, contender: str, done: Results) -> Iterator[Measurement]:
        if contender == "pfl":
            # The first repeat tries every layout, and the later ones its fastest.
            layouts = run_pfl.layouts(WORKLOADS[name])
            if earlier := done.of(name, contender):
                best = min(earlier, key=Measurement.steady_seconds).variant
                layouts = [layout for layout in layouts if str(layout) == best]
            runners = [partial(run_pfl.run, layout=layout) for layout in layouts]
        else:
            runners = [
                {
                    "fedpace": partial(run_fedpace.run, also_scored_round=self.flower_rounds),
                    "flower-rebuilt": partial(run_flower.simulate, client="rebuilt"),
                    "flower-warm": partial(run_flower.simulate, client="warm"),
                    "flower-deployment": run_flower.deploy,
                    "sgemm": limit.measure,
                    "card": limit.measure_card,
                    "study": run_study.run,
                    "commands": light_commands.measure,
                }[contender]
            ]
        workload = WORKLOADS[name]
        rounds = self.flower_rounds if contender.startswith("flower") else self.rounds
        workload = replace(workload, rounds=rounds or workload.rounds)
        for runner in runners:
            # Accuracy is the same each time, so once is enough.
            scored = workload.scored and (name == "evaluation" or not done.of(name, contender))
            # Not in the system's temporary folder, where a checkpoint may never meet a disk.
            with tempfile.TemporaryDirectory(prefix="trial-", dir=BUILD) as folder:
                yield runner(Trial(workload, self.datasets[workload.data], Path(folder), scored))


def _machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    software = f"{platform.system()}, Python {platform.python_version()}"
    return f"{cpu()}, {cores()} cores, {memory:.0f} GiB, {software}"
