"""Starting pfl, as one process or as several that share each cohort."""

import sys
from typing import NamedTuple

from benchmarks.speed.environments import program
from benchmarks.speed.handover import await_outcome, hand_over
from benchmarks.speed.processes import ProcessTree, free_port
from benchmarks.speed.results import Measurement
from benchmarks.speed.trial import Trial
from benchmarks.speed.workloads import DENSE_MODEL, Workload
from fedpace.common.environment import cores


class Layout(NamedTuple):
    processes: int
    threads: int

    def __str__(self) -> str:
        return f"{self.processes} process(es) of {self.threads} thread(s)"


def layouts(workload: Workload) -> list[Layout]:
    if workload.gpu:
        return [Layout(processes, 1) for processes in (1, 4)]
    most = min(cores(), workload.cohort)
    if workload.model in ("softmax", DENSE_MODEL):
        # Its steps are so small that threads cost more than they give.
        return [Layout(most, 1)]
    return list(dict.fromkeys([Layout(most, cores() // most), Layout(1, cores())]))


def run(trial: Trial, layout: Layout) -> Measurement:
    # On a GPU it runs in this environment, which must have PyTorch's build for the card.
    python, device = (sys.executable, "cuda") if trial.workload.gpu else (program("pfl"), "cpu")
    variables = hand_over(trial) | {"PFL_PYTORCH_DEVICE": device, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(layout.threads))
    if layout.processes > 1:
        addresses = (f"127.0.0.1:{free_port()}" for _ in range(layout.processes))
        variables["PFL_WORKER_ADDRESSES"] = ",".join(addresses)
    with ProcessTree(trial.folder, variables) as tree:
        command = python, "-m", "benchmarks.speed.peers.pfl_worker"
        ranks = map(str, range(layout.processes))
        workers = [tree.start(*command, PFL_WORKER_RANK=rank) for rank in ranks]
        return await_outcome(trial, tree, workers[0]).model_copy(update={"variant": str(layout)})
