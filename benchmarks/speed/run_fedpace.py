"""Timing the `fedpace` command from outside, by watching rounds.csv grow."""

import csv
import json
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.speed import limit
from benchmarks.speed.processes import Memory, ProcessTree, TrialError
from benchmarks.speed.results import Measurement
from benchmarks.speed.trial import Trial

FEDPACE = sys.executable, "-m", "fedpace"


def run(trial: Trial, also_scored_round: int) -> Measurement:
    """`also_scored_round` is the last of the peers that stop sooner."""
    workload, out = trial.workload, trial.folder / "run"
    settings = workload.settings() | {
        "data.path": trial.data_for_fedpace(),
        "eval.every": also_scored_round if trial.scored else workload.rounds,
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    runtime = ["--on", "cluster", "--nodes", workload.nodes] if workload.nodes else []
    written: dict[int, float] = {}

    def note_growth_until_exit() -> bool:
        ended = process.poll() == 0
        with suppress(FileNotFoundError):
            # The file's own time, which does not depend on when the watcher wakes.
            stat = (out / "rounds.csv").stat()
            written.setdefault(stat.st_size, stat.st_mtime)
        return ended

    with ProcessTree(trial.folder) as tree:
        process = tree.start(*FEDPACE, "run", *words, *runtime, "-o", out)
        tree.watch(note_growth_until_exit)

    _check_ledger(trial, _table(out / "ledger.csv"))
    rows, record = _table(out / "rounds.csv"), json.loads((out / "run.json").read_text())
    times = _line_times(out / "rounds.csv", written)
    evaluating = [float(row["eval_seconds"] or 0) for row in rows]
    facts = {"users": trial.users(), "cohort": len(trial.cohorts()[0])}
    facts |= limit.arithmetic(trial, int(rows[-1]["test_samples"] or 0))
    facts["lanes"] = record.get("lanes")
    if trial.scored:
        facts["evaluation_seconds"] = evaluating[-1]
    if workload.nodes:
        facts["server_peak_bytes"] = max(sample.first_peak for sample in tree.memory)
        facts["server_bytes"] = _server_bytes_by_round(tree.memory, times)
        facts["server_round_seconds"] = _server_seconds_a_round(tree.memory, times)
        facts["round_bytes"] = int(rows[-1]["bytes_down"]) + int(rows[-1]["bytes_up"])
    evaluated = [row for row in rows[1:] or rows if trial.scored and row["test_accuracy"]]
    return Measurement(
        versions={"keras": record["versions"]["keras"], "on": record["nodes"][0]["platform"]},
        startup_seconds=times[1] - tree.launched - evaluating[0],
        round_seconds=list(np.diff(times) - evaluating),
        peak_bytes=tree.peak_memory(until=times[-1]),
        accuracy={int(row["round"]): float(row["test_accuracy"]) for row in evaluated},
        facts=facts,
    )


def _table(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def _line_times(path: Path, written: dict[int, float]) -> list[float]:
    """When each line was written. The header comes just before the first round."""
    line_ends = np.cumsum([len(line) for line in path.read_bytes().splitlines(keepends=True)])
    sizes = sorted(written)
    if sizes[0] > line_ends[0] and len(line_ends) == 2:
        raise TrialError("Its only round was too short to time.")
    # Lines that came between two looks share that time.
    return np.interp(line_ends, sizes, [written[size] for size in sizes]).tolist()


def _check_ledger(trial: Trial, ledger: list[dict[str, str]]) -> None:
    done = {
        (int(row["round"]), row["user"].removeprefix("'"), int(row["steps_done"]), row["status"])
        for row in ledger
    }
    planned = {
        (number, job.user, job.steps_planned, "complete")
        for number, cohort in enumerate(trial.cohorts(), start=1)
        for job in cohort
    }
    if done != planned:
        raise TrialError(f"The ledger is not the work that peers get: {min(done ^ planned)}.")
    nodes = len({row["node"] for row in ledger})
    if trial.workload.nodes not in (None, nodes):
        raise TrialError(f"Only {nodes} of {trial.workload.nodes} nodes trained.")


def _server_bytes_by_round(memory: list[Memory], times: list[float]) -> list[int | None]:
    return [
        max((sample.first for sample in memory if start < sample.time <= end), default=None)
        for start, end in pairwise(times)
    ]


def _server_seconds_a_round(memory: list[Memory], times: list[float]) -> float:
    """Of the processor, and without the last round, after which the whole model is saved."""
    clock, busy = zip(*((each.time, each.first_cpu_seconds) for each in memory), strict=True)
    start, end = np.interp([times[1], times[-2]], clock, busy)
    return float(end - start) / max(1, len(times) - 3)
