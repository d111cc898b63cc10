"""Giving a peer fedpace's cohorts and samples, and taking its timings back."""

import json
from contextlib import closing
from subprocess import Popen

import numpy as np

from benchmarks.speed.peers.task import FOLDER_VARIABLE, OUTCOME_FILE, TEST, Task
from benchmarks.speed.processes import ProcessTree
from benchmarks.speed.results import Measurement
from benchmarks.speed.trial import Trial
from benchmarks.speed.workloads import DENSE_MODEL
from fedpace.common.data.dataset import Dataset
from fedpace.common.protocol.training import examples_seen
from fedpace.common.seeding import stream


def hand_over(trial: Trial) -> dict[str, str]:
    """Write the task and its samples, scaled and shuffled; give the variables that lead there."""
    workload, cohorts, seed = trial.workload, trial.cohorts(), trial.workload.config().seed
    jobs = {job.user: job for cohort in cohorts for job in cohort}
    names = {user: f"user-{index}" for index, user in enumerate(jobs)}
    with closing(Dataset.open(trial.data)) as dataset:
        for user, job in jobs.items():
            x, y = dataset.read(user, "train")
            order = stream(seed, "handover", user=user).permutation(job.samples)
            if workload.steps:
                order = np.resize(order, examples_seen(workload.steps, job.samples, job.batch_size))
            np.savez(trial.folder / names[user], x=x[order], y=y[order])
        if trial.scored:
            x, y = zip(*(dataset.read(user, "test") for user in dataset.users), strict=True)
            np.savez(trial.folder / TEST, x=np.concatenate(x), y=np.concatenate(y))
    Task(
        model="dense" if workload.model == DENSE_MODEL else workload.model,
        schema=trial.schema().model_dump(),
        seed=seed,
        cohorts=[[names[job.user] for job in cohort] for cohort in cohorts],
        steps={names[user]: job.steps_planned for user, job in jobs.items()},
        epochs=workload.epochs or 1,
        batch_size=workload.batch_size,
        lr=workload.lr,
        scored=trial.scored,
    ).write(trial.folder)
    return {FOLDER_VARIABLE: str(trial.folder)}


def await_outcome(trial: Trial, tree: ProcessTree, last: Popen[bytes]) -> Measurement:
    """`last` is a process whose end means that no outcome is still to come."""
    path = trial.folder / OUTCOME_FILE
    tree.watch(lambda: last.poll() is not None or path.exists())
    if not path.exists():
        raise tree.failure("It ended without a result.")
    outcome = json.loads(path.read_text())
    times = outcome["times"]
    return Measurement(
        versions=outcome["versions"],
        startup_seconds=times[1] - tree.launched,
        round_seconds=list(np.diff(times)),
        peak_bytes=tree.peak_memory(until=times[-1]),
        accuracy={len(times) - 1: outcome["accuracy"]} if trial.scored else {},
    )
