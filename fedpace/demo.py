"""FedAvg and FedProx on one throttled cluster, under one deadline."""

from contextlib import ExitStack
from pathlib import Path

from common.console import err, out
from common.settings import to_config
from fedpace import summary
from fedpace.launch import open_grid, play
from server.record import RunRecord, Runtime
from server.run_folder import RunFolder

RUNTIME = Runtime(on="cluster", nodes=4, slow_nodes=2, step_rate=500)
SETTINGS = {
    "rounds": 40,
    "train.steps": 100,
    "train.batch_size": 10,
    "train.lr": 0.01,
    "stragglers.deadline": 0.1,
}
ALGORITHMS = {"FedAvg": {"algorithm.name": "fedavg"}, "FedProx": {"algorithm.name": "fedprox"}}


def run_demo(folder: Path) -> None:
    with ExitStack() as stack:
        runs = {
            title: stack.enter_context(
                RunFolder(
                    folder / title.lower(),
                    RunRecord(config=to_config(SETTINGS | algorithm), runtime=RUNTIME),
                )
            )
            for title, algorithm in ALGORITHMS.items()
        }
        err.print("Starting 4 nodes. Two are too slow to finish before the deadline.")
        with open_grid(runs["FedAvg"].record.config, RUNTIME) as grid:
            for run in runs.values():
                play(run, grid)
    summary.show({title: summary.facts(run.path) for title, run in runs.items()})
    out.print(f"FedAvg drops the slow nodes' work and FedProx keeps it. Both runs are in {folder}.")
