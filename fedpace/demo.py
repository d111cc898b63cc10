"""The demo: FedAvg and FedProx on the same throttled cluster, with the same deadline."""

from contextlib import ExitStack
from pathlib import Path

from fedpace.common.config.settings import to_config
from fedpace.common.console import err, out
from fedpace.report import verdict, wording
from fedpace.report.files import write_report
from fedpace.runs import summary
from fedpace.runs.launch import connect, train
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from fedpace.studies.analysis import Analysis
from fedpace.studies.record import Entry, StudyRecord
from fedpace.studies.runner import check_unused
from fedpace.studies.trial import Trial

RUNTIME = Runtime(on="cluster", nodes=4, slow_nodes=2, step_rate=500)
SETTINGS = {
    "rounds": 40,
    "train.steps": 100,
    "train.batch_size": 10,
    "train.lr": 0.01,
    "stragglers.deadline": 0.1,
    "eval.every": 2,
}
ALGORITHMS = {"FedAvg": {"algorithm.name": "fedavg"}, "FedProx": {"algorithm.name": "fedprox"}}
STUDY = StudyRecord(
    title="FedAvg and FedProx on four nodes, two of them slow",
    last=5,
    baseline="FedAvg",
    runs=[Entry(folder=title.lower(), arm=title, seed=0, target=0.5) for title in ALGORITHMS],
)


def run_demo(folder: Path) -> None:
    """Train both algorithms in `folder`, print their results and write the report."""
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
        check_unused(folder)
        err.print("Starting 4 nodes. Two are too slow to finish before the deadline.")
        with connect(runs["FedAvg"].record, runs["FedAvg"].path) as transport:
            for run in runs.values():
                train(run, transport)
    STUDY.write(folder)
    analysis = Analysis.read(folder)
    summary.show({trial.entry.arm: _facts(trial) for trial in analysis.trials})
    out.print("FedAvg drops the slow nodes' work and FedProx keeps it.")
    out.print(verdict.of_study(analysis).headline)
    out.print(f"The report is {write_report(analysis)}")


def _facts(trial: Trial) -> dict[str, str]:
    """Return a run's summary with the report's scores, which average the last few evaluations."""
    return summary.facts(trial.folder) | {
        "test accuracy": trial.metric.show(trial.measures["test_accuracy"]),
        "test loss": wording.number(trial.measures["test_loss"]),
    }
