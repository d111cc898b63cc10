"""A Grid over Flower's gRPC stream.

The service and its messages are Flower's. The server around them is ours, because Flower's takes
no token check, turns Ctrl-C into success and needs minutes to notice a silent node.
"""

import hmac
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

from fedpace.common.config import Config
from fedpace.common.console import err, warn
from fedpace.common.environment import share_one_heap
from fedpace.common.errors import InputError
from fedpace.common.protocol.flower_records import APP_RAISED, NODE_UNAVAILABLE
from fedpace.runtimes import address, frames, wire
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.heartbeat import with_pulse
from fedpace.runtimes.limits import CHANNEL_OPTIONS, GOODBYE_SECONDS, NODE_LIMIT
from fedpace.runtimes.mailbox import MailboxGrid
from fedpace.runtimes.protection import require_tls
from fedpace.server.storage.run_record import Runtime

GOODBYE = ServerMessage(reconnect_ins=ServerMessage.ReconnectIns())


@dataclass
class _Stream:
    outbox: SimpleQueue[Iterable[ServerMessage] | None] = field(default_factory=SimpleQueue)
    unanswered: deque[Message] = field(default_factory=deque)
    """Only the first is on its way, so the next reply is to that one."""


class GrpcGrid(MailboxGrid):
    def __init__(self, token: str | None) -> None:
        super().__init__()
        self.address = ""
        self.watch: Callable[[], None] = lambda: None
        """Called whenever the server looks for nodes. It may raise to end the wait."""
        self.joined = 0
        self._token = token
        self._node_ids = itertools.count(2)
        self._lock = threading.Condition()
        self._streams: dict[int, _Stream] = {}
        self._has_ended = False

    def get_node_ids(self) -> list[int]:
        self.watch()
        with self._lock:
            return list(self._streams)

    def send(self, message: Message) -> None:
        with self._lock:
            if stream := self._streams.get(message.metadata.dst_node_id):
                if not stream.unanswered:
                    stream.outbox.put(self._request(stream, message))
                stream.unanswered.append(message)
                return
        self._deliver_loss(message)

    def say_goodbye(self) -> None:
        """And wait for the nodes to hang up, as closing first would lose what is under way."""
        with self._lock:
            self._has_ended = True
            for stream in self._streams.values():
                stream.outbox.put([GOODBYE])
            if not self._lock.wait_for(lambda: not self._streams, 2):
                err.print(f"Waiting up to {GOODBYE_SECONDS} s for the nodes to hang up.")
                self._lock.wait_for(lambda: not self._streams, GOODBYE_SECONDS)

    def Join(self, requests: Iterator[ClientMessage], context: Any) -> Iterator[ServerMessage]:
        """One node's stream. Nothing is read from it before its token is checked."""
        offered = dict(context.invocation_metadata()).get(wire.TOKEN_KEY, "")
        if self._token and not hmac.compare_digest(offered.encode(), self._token.encode()):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing token")
        stream = _Stream()
        with self._lock:
            node = next(self._node_ids)
            self._streams[node] = stream
            if self._has_ended:
                stream.outbox.put([GOODBYE])
        if not context.add_callback(lambda: self._detach(node)):
            # gRPC hands us even the calls that it has already refused or seen cancelled.
            self._detach(node)
            return
        with self._lock:
            self.joined += 1
        context.send_initial_metadata([("fedpace", "welcome")])
        threading.Thread(target=self._read, args=[stream, requests], daemon=True).start()
        yield from with_pulse(stream.outbox, ServerMessage())

    def _request(self, stream: _Stream, message: Message) -> Iterator[ServerMessage]:
        try:
            parts = wire.encode(message)
        except ValueError as error:
            self._answer(stream, Error(APP_RAISED, f"cannot send the message: {error}"))
            return
        for frame in frames.cut(parts):
            if self._has_ended:
                return
            yield ServerMessage(fit_ins=ServerMessage.FitIns(parameters=frame))

    def _read(self, stream: _Stream, requests: Iterator[ClientMessage]) -> None:
        try:
            while (body := _receive(requests)) is not None:
                self._answer(stream, body)
                del body  # Or each idle node's thread would keep a model in memory.
        finally:
            stream.outbox.put(None)

    def _answer(self, stream: _Stream, body: RecordDict | Error) -> None:
        with self._lock:
            if not stream.unanswered:
                return
            message = stream.unanswered.popleft()
            if stream.unanswered:
                stream.outbox.put(self._request(stream, stream.unanswered[0]))
        self.deliver(Message(body, reply_to=message))

    def _detach(self, node: int) -> None:
        with self._lock:
            stream = self._streams.pop(node)
            stream.outbox.put(None)
            while stream.unanswered:
                self._deliver_loss(stream.unanswered.popleft())
            self._lock.notify_all()

    def _deliver_loss(self, message: Message) -> None:
        self.deliver(Message(Error(NODE_UNAVAILABLE, "the connection was lost"), reply_to=message))


def _receive(requests: Iterator[ClientMessage]) -> RecordDict | Error | None:
    """None once the stream has ended. A malformed reply is an empty one, which gets rejected."""
    try:
        parts = frames.gather(
            each.fit_res.parameters for each in requests if each.HasField("fit_res")
        )
        return None if parts is None else wire.decode(parts)[1]
    except (frames.FramingError, grpc.RpcError):
        return None
    except wire.DamageError:
        warn("A node's reply was damaged on the way, so its connection is closed.")
        return None
    except ValueError:
        return RecordDict()


@contextmanager
def listen(where: str, credentials: Credentials) -> Iterator[GrpcGrid]:
    address.split(where)
    share_one_heap()
    grid = GrpcGrid(credentials.token)
    # A node holds a thread for as long as it stays. The spare ones answer health checks.
    threads = NODE_LIMIT + 24
    server = grpc.server(
        ThreadPoolExecutor(threads), options=CHANNEL_OPTIONS, maximum_concurrent_rpcs=threads
    )
    add_FlowerServiceServicer_to_server(grid, server)  # type: ignore[arg-type]
    add_HealthServicer_to_server(HealthServicer(), server)
    try:
        if credentials.key:
            tls = grpc.ssl_server_credentials([(credentials.key, credentials.certificate)])
            port = server.add_secure_port(where, tls)
        else:
            port = server.add_insecure_port(where)
    except RuntimeError as error:
        raise InputError(
            f"Cannot listen on {where}: the port is in use, or the address is not this machine's. "
            "Choose another with --listen."
        ) from error
    grid.address = f"{where.rpartition(':')[0]}:{port}"
    server.start()
    try:
        yield grid
    except Exception:
        grid.say_goodbye()
        raise
    else:
        grid.say_goodbye()
    finally:
        # After Ctrl-C there is no goodbye, so the nodes stay, ready for the run to be resumed.
        server.stop(0).wait(1)


@contextmanager
def open_grid(_: Config, runtime: Runtime) -> Iterator[GrpcGrid]:
    """For nodes that others start."""
    assert runtime.listen
    require_tls(runtime.listen, bool(runtime.credentials), runtime.insecure)
    with listen(runtime.listen, Credentials.read(runtime.credentials, with_key=True)) as grid:
        err.print(f"Listening on {grid.address} for {runtime.nodes} node(s).")
        yield grid
