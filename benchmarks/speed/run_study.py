"""Timing a study of many short runs in one worker, by when each run saves its model."""

from benchmarks.speed.processes import ProcessTree
from benchmarks.speed.results import Measurement
from benchmarks.speed.run_fedpace import FEDPACE
from benchmarks.speed.trial import Trial

STUDY = """
rounds = 2
study.seeds = 20
stragglers.share = 0.5
grid.algorithm.name = ["fedavg", "fedprox", "fednova"]
"""


def run(trial: Trial) -> Measurement:
    file, out = trial.folder / "short.toml", trial.folder / "study"
    file.write_text(STUDY)
    with ProcessTree(trial.folder) as tree:
        process = tree.start(*FEDPACE, "study", file, "-o", out, "--jobs", 1)
        tree.watch(lambda: process.poll() == 0)
    ends = sorted(path.stat().st_mtime for path in out.glob("*/model.keras"))
    facts = {"runs": len(ends), "run_seconds": (ends[-1] - ends[0]) / (len(ends) - 1)}
    return Measurement(facts=facts)
