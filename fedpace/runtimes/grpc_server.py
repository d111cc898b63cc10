"""The server's end of Flower's gRPC stream, as a Flower Grid.

The service and its messages are Flower's. The server is fedpace's, because Flower's cannot tell one
site from another, reports Ctrl-C as success and takes minutes to notice a silent node.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import grpc
from flwr.app import Error, Message, RecordDict
from flwr.proto.transport_pb2 import ClientMessage, ServerMessage
from flwr.proto.transport_pb2_grpc import add_FlowerServiceServicer_to_server
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server
from typing_extensions import override

from fedpace.common.console import err, warn
from fedpace.common.environment import share_one_heap
from fedpace.common.errors import InputError
from fedpace.common.protocol.flower_records import APP_RAISED, NODE_UNAVAILABLE
from fedpace.runtimes import address, frames, wire
from fedpace.runtimes.admission import Admission
from fedpace.runtimes.certificates import Subject
from fedpace.runtimes.channel import with_heartbeat
from fedpace.runtimes.credentials import SHARED, Credentials, require_tls
from fedpace.runtimes.limits import CHANNEL_OPTIONS, NODE_LIMIT, SHUTDOWN_SECONDS
from fedpace.runtimes.mailbox import MailboxGrid
from fedpace.server.flower.transport import GridTransport
from fedpace.server.storage.run_record import Runtime

SHUTDOWN = ServerMessage(reconnect_ins=ServerMessage.ReconnectIns())


@dataclass
class _Stream:
    """The state of one node's connection."""

    subject: Subject | None
    outbox: SimpleQueue[Iterable[ServerMessage] | None] = field(default_factory=SimpleQueue)
    pending: deque[Message] = field(default_factory=deque)
    """The requests without a reply. Only the first has been sent, so the next reply is to it."""


class GrpcGrid(MailboxGrid):
    """A grid whose nodes each hold one stream open, and get one request at a time."""

    def __init__(self, admission: Admission) -> None:
        super().__init__()
        self.address = ""
        self.check_nodes: Callable[[], None] = lambda: None
        """A hook that runs whenever the server lists its nodes. It may raise to end the wait."""
        self.joined = 0
        self.admission = admission
        self._node_ids = itertools.count(2)
        self._lock = threading.Condition()
        self._streams: dict[int, _Stream] = {}
        self._has_ended = False

    @override
    def get_node_ids(self) -> list[int]:
        self.check_nodes()
        self.admission.report_failed_handshakes()
        with self._lock:
            return list(self._streams)

    def subject_of(self, node: int) -> Subject | None:
        """Return what a connected node's certificate says."""
        with self._lock:
            return self._streams[node].subject if node in self._streams else None

    @override
    def send(self, message: Message) -> None:
        with self._lock:
            if stream := self._streams.get(message.metadata.dst_node_id):
                if not stream.pending:
                    stream.outbox.put(self._frames(stream, message))
                stream.pending.append(message)
                return
        self._deliver_loss(message)

    def end_run(self) -> None:
        """Tell the nodes that the run has ended, and wait for them to disconnect.

        Closing the server first would lose the message while it is still in transit.
        """
        with self._lock:
            self._has_ended = True
            for stream in self._streams.values():
                stream.outbox.put([SHUTDOWN])
            if not self._lock.wait_for(lambda: not self._streams, 2):
                err.print(f"Waiting up to {SHUTDOWN_SECONDS} s for the nodes to disconnect.")
                self._lock.wait_for(lambda: not self._streams, SHUTDOWN_SECONDS)

    def Join(self, requests: Iterator[ClientMessage], context: Any) -> Iterator[ServerMessage]:
        """Serve one node's stream. Nothing is read from it before it is admitted."""
        stream = _Stream(self.admission.subject_of(context))
        self._abort_if_refused(stream, context)
        with self._lock:
            node = next(self._node_ids)
            self._streams[node] = stream
            if self._has_ended:
                stream.outbox.put([SHUTDOWN])
        if not context.add_callback(lambda: self._detach(node)):
            # gRPC hands us even the calls that it has already refused or seen cancelled.
            self._detach(node)
            return
        with self._lock:
            self.joined += 1
        context.send_initial_metadata([("fedpace", "welcome")])
        threading.Thread(target=self._read, args=[stream, requests], daemon=True).start()
        for frame in with_heartbeat(stream.outbox, ServerMessage()):
            self._abort_if_refused(stream, context)
            yield frame
        self._abort_if_refused(stream, context)

    def _abort_if_refused(self, stream: _Stream, context: Any) -> None:
        if reason := self.admission.refusal(stream.subject):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, reason)

    def _frames(self, stream: _Stream, message: Message) -> Iterator[ServerMessage]:
        try:
            parts = wire.encode(message, bool(stream.subject))
        except ValueError as error:
            self._resolve(stream, Error(APP_RAISED, f"cannot send the message: {error}"))
            return
        for frame in frames.split(parts):
            if self._has_ended:
                return
            yield ServerMessage(fit_ins=ServerMessage.FitIns(parameters=frame))

    def _read(self, stream: _Stream, requests: Iterator[ClientMessage]) -> None:
        try:
            while (body := _receive(requests, bool(stream.subject))) is not None:
                if self.admission.refusal(stream.subject):
                    return
                self._resolve(stream, body)
                del body  # Or each idle node's thread would keep a model in memory.
        finally:
            stream.outbox.put(None)

    def _resolve(self, stream: _Stream, body: RecordDict | Error) -> None:
        with self._lock:
            if not stream.pending:
                return
            message = stream.pending.popleft()
            if stream.pending:
                stream.outbox.put(self._frames(stream, stream.pending[0]))
        self.deliver(Message(body, reply_to=message))

    def _detach(self, node: int) -> None:
        with self._lock:
            stream = self._streams.pop(node)
            stream.outbox.put(None)
            while stream.pending:
                self._deliver_loss(stream.pending.popleft())
            self._lock.notify_all()

    def _deliver_loss(self, message: Message) -> None:
        self.deliver(Message(Error(NODE_UNAVAILABLE, "the connection was lost"), reply_to=message))


def _receive(requests: Iterator[ClientMessage], over_tls: bool) -> RecordDict | Error | None:
    """Return the next reply, or None at the stream's end. A malformed reply becomes empty."""
    try:
        parts = frames.join(
            each.fit_res.parameters for each in requests if each.HasField("fit_res")
        )
        return None if parts is None else wire.decode(parts, over_tls)[1]
    except (frames.FramingError, grpc.RpcError):
        return None
    except wire.ChecksumError:
        warn("A node's reply was damaged on the way, so its connection is closed.")
        return None
    except ValueError:
        return RecordDict()


@contextmanager
def listen(host_port: str, credentials: Credentials, ends_run: bool = True) -> Iterator[GrpcGrid]:
    """Start a gRPC server at the address, and yield its grid."""
    address.split(host_port)
    share_one_heap()
    grid = GrpcGrid(Admission(credentials))
    # A node holds a thread for as long as it stays. The spare ones answer health checks.
    threads = NODE_LIMIT + 24
    server = grpc.server(
        ThreadPoolExecutor(threads),
        interceptors=[grid.admission],
        options=CHANNEL_OPTIONS,
        maximum_concurrent_rpcs=threads,
    )
    add_FlowerServiceServicer_to_server(grid, server)  # type: ignore[arg-type]
    add_HealthServicer_to_server(HealthServicer(), server)
    try:
        port = grid.admission.bind(server, host_port)
    except RuntimeError as error:
        raise InputError(
            f"Cannot listen on {host_port}: the port is in use, or the address is not this "
            "machine's. Choose another with --listen."
        ) from error
    grid.address = f"{host_port.rpartition(':')[0]}:{port}"
    server.start()
    try:
        yield grid
        if ends_run:
            grid.end_run()
    finally:
        # After an error or Ctrl-C no shutdown message is sent, so the nodes wait for a resume.
        server.stop(0).wait(1)


class ServerTransport(GridTransport):
    """The transport of `fedpace server`, which knows its nodes by their certificates."""

    grid: GrpcGrid

    def site_of(self, node: int) -> str | None:
        """Return the site whose certificate a node has, if any."""
        subject = self.grid.subject_of(node)
        return subject.name if subject and subject.name != SHARED else None

    def site_names(self) -> set[str]:
        """Return the names that belong to sites."""
        return {each.name for each in self.grid.admission.sites.certificates} - {SHARED}

    def barred(self) -> dict[str, str]:
        """Return the sites that may no longer connect, each with the reason."""
        return self.grid.admission.sites.barred()

    def dismiss(self) -> None:
        """Tell the nodes that the run has ended."""
        self.grid.end_run()


@contextmanager
def open_transport(runtime: Runtime, ends_run: bool = True) -> Iterator[ServerTransport]:
    """Yield a transport to nodes that are started separately."""
    assert runtime.listen
    require_tls(runtime.listen, bool(runtime.credentials), runtime.insecure)
    with listen(runtime.listen, Credentials.read(runtime.credentials), ends_run) as grid:
        err.print(f"Listening on {grid.address} for {runtime.nodes} node(s).")
        yield ServerTransport(grid)
