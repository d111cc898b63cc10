"""The real server and nodes in one thread, over a `Transport` in memory, on a virtual clock."""

import itertools
import math
import tracemalloc
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from fedpace.client.node import Node
from fedpace.client.policy import SitePolicy
from fedpace.client.sample_cache import stored_samples
from fedpace.client.site import Site
from fedpace.common.config.settings import to_config
from fedpace.common.console import WarningLog
from fedpace.common.protocol.handshake import Terms
from fedpace.common.protocol.messages import RpcFailure
from fedpace.runs.pool import Pool
from fedpace.runs.replay import prepare_replay
from fedpace.runs.worker import execute
from fedpace.runtimes.nodes import open_dataset
from fedpace.server.nodes.enrolment import Enrolment
from fedpace.server.nodes.lobby import Lobby
from fedpace.server.nodes.transport import POLL_SECONDS, Delivery
from fedpace.server.run.loop import run_to_end
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from tests.support.without_keras.numpy_engine import NumpyEngine, NumpyModel

READERS_OF_TIME = [f"fedpace.client.{name}" for name in ("node", "parts", "training", "trips")]
READERS_OF_TIME += [
    f"fedpace.server.nodes.{name}"
    for name in ("dispatcher", "handshake", "lobby", "registry", "restoring")
]
READERS_OF_TIME += ["fedpace.server.schedules.live", "fedpace.server.aggregation.secure_protocol"]
READERS_OF_TIME += ["fedpace.server.run.handover"]
GONE = RpcFailure("gone", "the connection was lost")


class Clock:
    """Stands in for the module `time`. It ticks when read, since no interval may be empty."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        self.now += 1e-9
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    @contextmanager
    def installed(self):
        with ExitStack() as stack:
            for module in READERS_OF_TIME:
                stack.enter_context(patch(f"{module}.time", self))
            yield


class MemoryTransport:
    """Nodes work side by side, each on its requests in turn.

    `meddle(transport, node, request, response)` runs as a part of the node's work. It may sleep on
    the clock, make nodes join or leave, and give another response.
    """

    def __init__(self, nodes, meddle=None):
        self.clock, self.nodes, self._meddle = Clock(), {}, meddle
        self._numbers, self._free_at, self._under_way = itertools.count(), {}, {}
        for node in nodes:
            self.join(node)

    def join(self, node):
        self.nodes[next(self._numbers)] = node

    def leave(self, name):
        self.nodes = {number: node for number, node in self.nodes.items() if node.name != name}

    def connected(self):
        return set(self.nodes)

    def send(self, requests):
        request_ids = [str(next(self._numbers)) for _ in requests]
        for request_id, (number, request) in zip(request_ids, requests, strict=True):
            sent = self.clock.now
            self.clock.now = max(sent, self._free_at.get(number, 0))
            body = self._respond(number, request)
            self._under_way[request_id] = Delivery(request_id, body, self.clock.now)
            self._free_at[number], self.clock.now = self.clock.now, sent
        return request_ids

    def receive(self, request_ids):
        awaited = [self._under_way[request_id] for request_id in request_ids]
        first = min((delivery.arrived for delivery in awaited), default=math.inf)
        self.clock.sleep(min(max(0, first - self.clock.now), POLL_SECONDS))
        return [self._under_way.pop(d.request_id) for d in awaited if d.arrived <= self.clock.now]

    def _respond(self, number, request):
        if not (node := self.nodes.get(number)):
            return GONE
        try:
            body = node.handle(request)
        except Exception as error:
            body = RpcFailure.because_of(error)
        body = (self._meddle and self._meddle(self, node, request, body)) or body
        return body if number in self.nodes else GONE


def node(data, name="local", engine=NumpyEngine, **options):
    code = (options.pop(f"custom_{kind}", None) for kind in ("model", "objective", "part"))
    options = {"policy": SitePolicy(*code)} | options
    return Node(name, open_dataset(data and str(data)), engine, not data, **options)


def devices(data, *step_rates, state=None, **options):
    """Named as a cluster names them. With a `state` folder, each keeps its own files in it."""
    options |= {"site": Site(state)} if state else {}
    return [
        node(data, f"{'slow' if rate else 'node'}-{n}", step_rate=rate, is_device=True, **options)
        for rates in ([r for r in step_rates if not r], [r for r in step_rates if r])
        for n, rate in enumerate(rates, start=1)
    ]


def enrol(transport, config):
    """Return the population and the registry of a transport's one node."""
    lobby = Lobby(transport, config.nodes, Terms.of(config))
    return Enrolment(lobby, config, NumpyModel, WarningLog()).enrol(1)


def finish(run, nodes=None, meddle=None, model=NumpyModel):
    """Take an open run folder to its end, by default on one node that holds the run's data."""
    with run:
        nodes = nodes or [
            node(run.record.config.data.path, custom_part=run.record.config.train.part)
        ]
        run.record.runtime = Runtime(nodes=len(nodes))
        transport = MemoryTransport(nodes, meddle)
        with transport.clock.installed():
            run_to_end(run, transport, model)
    return run.path


def start(folder, settings, *arguments, **options):
    return finish(RunFolder(folder, RunRecord(config=to_config(settings))), *arguments, **options)


def traced_memory(folder, settings):
    """Run, and return the bytes that Python holds at each reply. The cache of samples is left out,
    since it has a limit and a test of its own."""
    held = []
    tracemalloc.start()
    try:
        with patch("fedpace.client.data.stored_samples", stored_samples.__wrapped__):
            start(
                folder, settings, None, lambda *_: held.append(tracemalloc.get_traced_memory()[0])
            )
    finally:
        tracemalloc.stop()
    return held


def replays_exactly(run):
    replay = prepare_replay(run, {}, run.with_name(f"{run.name}-replayed"))
    finish(replay.run)
    return replay.run.record.rounds_done > 0 and replay.first_difference() is None


class MemoryPool(Pool):
    """A pool that trains in this process, on NumPy, and keeps the configs that it was given."""

    def __init__(self, size=1):
        self.configs = []

    def work(self, jobs, watch=lambda _: None):
        for job in jobs:
            watch([job])
            self.configs.append(job.config)
            with patch("fedpace.runs.launch.finish", finish), patch("gc.collect"):
                result = execute(job)
            yield job, result

    def cancel(self):
        pass
