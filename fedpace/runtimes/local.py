"""Server and node in one process, with a thread for each core. Nothing needs encoding."""

import itertools
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from client.node import Node
from common.config import Config
from common.environment import cores
from common.model.tensorflow_setup import load_tensorflow
from common.protocol.envelopes import Answer, NoAnswer, Question
from fedpace.runtimes.nodes import make_node
from server.nodes.transport import POLL_SECONDS, Delivery
from server.storage.run_record import Runtime


class LocalTransport:
    def __init__(self, node: Node, threads: ThreadPoolExecutor) -> None:
        self._node, self._threads, self._tickets = node, threads, map(str, itertools.count())
        self._answered: dict[str, Delivery] = {}
        self._arrival = threading.Condition()

    def connected(self) -> set[int]:
        return {0}

    def send(self, questions: Sequence[tuple[int, Question]]) -> list[str]:
        asked = {next(self._tickets): question for _, question in questions}
        for ticket, question in asked.items():
            self._threads.submit(self._answer, ticket, question)
        return list(asked)

    def receive(self, tickets: Collection[str]) -> list[Delivery]:
        def ready() -> list[str]:
            return [ticket for ticket in self._answered if ticket in tickets]

        with self._arrival:
            return list(map(self._answered.pop, self._arrival.wait_for(ready, POLL_SECONDS)))

    def _answer(self, ticket: str, question: Question) -> None:
        body: Answer | NoAnswer
        try:
            body = self._node.answer(question)
        except Exception as error:  # One user's failure must not end the run.
            body = NoAnswer.because_of(error)
        with self._arrival:
            self._answered[ticket] = Delivery(ticket, body, time.monotonic())
            self._arrival.notify_all()


@contextmanager
def open_transport(config: Config, runtime: Runtime) -> Iterator[LocalTransport]:
    load_tensorflow(gpu=config.train.device == "gpu")
    workers = runtime.threads or cores()
    node = make_node("local", config.data.path, config.model.name, workers=workers)
    threads = ThreadPoolExecutor(workers)
    try:
        yield LocalTransport(node, threads)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
