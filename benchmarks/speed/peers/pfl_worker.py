"""One of pfl's processes, running its FedAvg on the cohorts that it is handed."""

# ruff: noqa: E402

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

# pfl asks for NCCL wherever there is a GPU, and NCCL refuses several processes on one card.
_join = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **rest: _join("gloo", **rest)

from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDatasetBase
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.internal.ops.pytorch_ops import distributed, get_default_device
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

from benchmarks.speed.peers import torch_models
from benchmarks.speed.peers.task import TEST, Task, report, samples


class GivenCohorts(FederatedDatasetBase):
    """Shared among the processes as pfl does it: the largest user goes to the least loaded."""

    def __init__(self, cohorts: list[list[str]]) -> None:
        super().__init__()
        users = {name: _preloaded(name) for name in set().union(*cohorts)}
        self._cohorts = ([users[name] for name in cohort] for cohort in cohorts)

    def __next__(self) -> Any:
        raise TypeError("These users come only in cohorts.")

    def get_cohort(self, cohort_size: int) -> Iterator[tuple[Dataset, int]]:
        loads = [0] * distributed.world_size
        for user in next(self._cohorts):
            rank = loads.index(min(loads))
            loads[rank] += len(user)
            if rank == distributed.global_rank:
                yield user, 0


class TrainingOnly(FederatedAveraging):
    """No setting stops pfl from evaluating each user of the first round."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self._task = task

    def simulate_one_user(self, model: Any, user_dataset: Any, central_context: Any) -> Any:
        context = replace(central_context, do_evaluation=False)
        before = model.pytorch_model.steps
        result = super().simulate_one_user(model, user_dataset, context)
        self._task.check_steps(user_dataset.user_id, model.pytorch_model.steps - before)
        return result


class Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.times = [time.time()]

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.time())
        return False, Metrics()


def _preloaded(name: str) -> Dataset:
    x, y = (torch.from_numpy(part).to(get_default_device()) for part in samples(name))
    return Dataset((x, y.long()), user_id=name)


def main() -> None:
    task = Task.read()
    torch.manual_seed(task.seed)
    # As TensorFlow does. Arithmetic on denormal numbers is slow.
    torch.set_flush_denormal(True)
    # JAX too multiplies in TensorFloat-32 where a card has it.
    torch.backends.cuda.matmul.allow_tf32 = True
    network = torch_models.build(task.model, task.schema).to(get_default_device())
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), lr=1.0))
    users, rounds = GivenCohorts(task.cohorts), len(task.cohorts)
    stopwatch = Stopwatch()
    TrainingOnly(task).run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds,
            train_cohort_size=len(task.cohorts[0]),
            val_cohort_size=None,
        ),
        SimulatedBackend(users, users, postprocessors=[WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_batch_size=task.batch_size,
            local_num_epochs=task.epochs,
            local_learning_rate=task.lr,
        ),
        callbacks=[stopwatch],
        send_metrics_to_platform=False,
    )
    if distributed.global_rank == 0:
        accuracy = None
        if task.scored:
            scores = model.evaluate(_preloaded(TEST), eval_params=NNEvalHyperParams(128))
            accuracy = scores.to_simple_dict()["Accuracy"]
        report(stopwatch.times, accuracy, ["pfl", "torch"])


if __name__ == "__main__":
    main()
