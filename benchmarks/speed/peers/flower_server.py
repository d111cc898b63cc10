"""A ServerApp with Flower's FedAvg, on the cohorts that it is handed."""

import time
from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.speed.peers.task import TEST, Task, report, samples
from fedpace.common.data.schema import Schema
from fedpace.common.model.keras_model import build_learner
from fedpace.common.protocol.messages import EngineId

WAIT_SECONDS = 600

app = ServerApp()


class GivenCohorts(FedAvg):
    """A message names its user, since Flower's simulation is slower with a node for each."""

    def __init__(self, cohorts: list[list[str]], nodes: list[int]) -> None:
        super().__init__(fraction_evaluate=0.0)
        self._cohorts, self._nodes = cohorts, nodes

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        contents = [
            RecordDict({"arrays": arrays, "config": ConfigRecord({"user": user})})
            for user in self._cohorts[server_round - 1]
        ]
        return [
            Message(content, node, MessageType.TRAIN)
            for content, node in zip(contents, self._nodes, strict=True)
        ]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Any:
        replies = list(replies)
        errors = [reply.error.reason for reply in replies if reply.has_error()]
        # FedAvg would carry on, and look the faster for it.
        if errors or len(replies) < len(self._nodes):
            raise RuntimeError(f"Round {server_round} had {len(replies)} replies. {errors[:1]}")
        return super().aggregate_train(server_round, replies)


@app.main()
def main(grid: Grid, _: Context) -> None:
    task = Task.read()
    model = build_learner(
        task.model, Schema.model_validate(task.schema), task.seed, EngineId()
    ).model
    times: list[float] = []
    result = GivenCohorts(task.cohorts, _await_nodes(grid, len(task.cohorts[0]))).start(
        grid,
        ArrayRecord(model.get_weights()),
        num_rounds=len(task.cohorts),
        timeout=WAIT_SECONDS,
        # Flower calls this before the first round and after each.
        evaluate_fn=lambda *_: times.append(time.time()),
    )
    accuracy = None
    if task.scored:
        model.set_weights(result.arrays.to_numpy_ndarrays())
        x, y = samples(TEST)
        accuracy = float((model.predict(x, batch_size=128, verbose=0).argmax(1) == y).mean())
    report(times, accuracy, ["flwr", "ray", "tensorflow", "keras"])


def _await_nodes(grid: Grid, count: int) -> list[int]:
    end = time.monotonic() + WAIT_SECONDS
    while len(nodes := list(grid.get_node_ids())) < count:
        if time.monotonic() > end:
            raise TimeoutError(f"Only {len(nodes)} of {count} nodes joined.")
        time.sleep(0.1)
    return nodes
