"""Both apps in one process, with a thread for each core."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from flwr.app import Message
from flwr.clientapp import ClientApp

from client.app import create_app
from common.config import Config
from common.environment import cores
from common.model.tensorflow_setup import load_tensorflow
from fedpace.runtimes.mailbox import MailboxGrid, empty_context
from fedpace.runtimes.nodes import make_node
from server.storage.run_record import Runtime

NODE_ID = 2


class LocalGrid(MailboxGrid):
    def __init__(self, app: ClientApp, threads: ThreadPoolExecutor) -> None:
        super().__init__()
        self._app, self._threads, self._context = app, threads, empty_context(NODE_ID)

    def get_node_ids(self) -> list[int]:
        return [NODE_ID]

    def send(self, message: Message) -> None:
        self._threads.submit(lambda: self.deliver(self._app(message, self._context)))


@contextmanager
def open_grid(config: Config, runtime: Runtime) -> Iterator[LocalGrid]:
    load_tensorflow(gpu=config.train.device == "gpu")
    workers = runtime.threads or cores()
    node = make_node("local", config.data.path, config.model.name, workers=workers)
    threads = ThreadPoolExecutor(workers)
    try:
        yield LocalGrid(create_app(lambda _: node), threads)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
