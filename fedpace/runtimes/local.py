"""Server and node in one process, with a thread for each core. Nothing needs encoding."""

import itertools
import threading
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from fedpace.client.node import Node
from fedpace.client.trips import grouped
from fedpace.common.config import Config
from fedpace.common.environment import cores
from fedpace.common.errors import FedpaceError, InputError, RunError, summarize_error
from fedpace.common.model.backends import load_backend
from fedpace.common.protocol.handshake import InfoRequest, SetupRequest
from fedpace.common.protocol.messages import Request, Response, RpcFailure
from fedpace.runtimes.nodes import make_node
from fedpace.server.nodes.transport import POLL_SECONDS, Delivery
from fedpace.server.storage.run_record import Runtime


class LocalTransport:
    """A `Transport` to nodes in this process. There is one, except in a replay of several sites."""

    def __init__(self, nodes: Sequence[Node], threads: ThreadPoolExecutor) -> None:
        self._nodes, self._threads, self._ids = nodes, threads, map(str, itertools.count())
        self._arrived: dict[str, Delivery] = {}
        self._arrival = threading.Condition()
        self._failures: dict[str, Exception] = {}

    def connected(self) -> set[int]:
        """Return all the nodes."""
        return set(range(len(self._nodes)))

    def send(self, requests: Sequence[tuple[int, Request]]) -> list[str]:
        """Give the requests to the node's threads, in groups that can share a call."""
        request_ids = [next(self._ids) for _ in requests]
        for node, pairs in itertools.groupby(
            zip(request_ids, requests, strict=True), lambda pair: pair[1][0]
        ):
            numbered = [(request_id, request) for request_id, (_, request) in pairs]
            for group in grouped([request for _, request in numbered]):
                self._threads.submit(self._handle, node, dict(numbered[group.start : group.stop]))
        return request_ids

    def receive(self, request_ids: Collection[str]) -> list[Delivery]:
        """Return the replies that are ready, and raise if the node failed on one."""

        def ready() -> list[str]:
            return [request_id for request_id in self._arrived if request_id in request_ids]

        with self._arrival:
            found = list(map(self._arrived.pop, self._arrival.wait_for(ready, POLL_SECONDS)))
        for error in filter(None, (self._failures.get(each.request_id) for each in found)):
            raise RunError(_with_traceback(error)) from error
        return found

    def _handle(self, node: int, asked: dict[str, Request]) -> None:
        bodies: Sequence[Response | RpcFailure]
        try:
            bodies = self._nodes[node].handle_batch(list(asked.values()))
        except Exception as error:
            # No device can fail here, so in a round it is a fault that would skew the result.
            if not any(isinstance(q.content, InfoRequest | SetupRequest) for q in asked.values()):
                self._failures |= dict.fromkeys(asked, error)
            bodies = [RpcFailure.because_of(error)] * len(asked)
        # All at once, so that the server fills a whole call again.
        with self._arrival:
            for index, request_id in enumerate(asked):
                self._arrived[request_id] = Delivery(request_id, bodies[index], time.monotonic())
            self._arrival.notify_all()


def _with_traceback(error: Exception) -> str:
    """Return an error's message, after the frames of whatever was raised outside fedpace."""
    cause = error.__cause__ if isinstance(error, FedpaceError) else error
    if isinstance(error, InputError) or cause is None:
        return str(error)
    summary = str(error) if isinstance(error, FedpaceError) else f"{summarize_error(error)}."
    return f"Training stopped.\n{''.join(traceback.format_exception(cause))[-8000:]}\n{summary}"


@contextmanager
def open_transport(config: Config, runtime: Runtime) -> Iterator[LocalTransport]:
    """Yield a transport to new nodes that hold the run's data."""
    load_backend(config.train.engine, gpu := config.train.device == "gpu")
    # One call already fills the card.
    workers = runtime.threads or (1 if gpu and config.train.engine == "jax" else cores())
    code = config.model.name, config.train.objective, config.train.part
    datasets: Sequence[tuple[str, str | None]] = runtime.data or [("local", config.data.path)]
    nodes = [make_node(name, path, *code, workers=workers) for name, path in datasets]
    threads = ThreadPoolExecutor(workers)
    try:
        yield LocalTransport(nodes, threads)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
