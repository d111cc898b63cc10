"""The node's end of Flower's gRPC stream."""

import re
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc
from flwr.app import Error, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp
from flwr.proto.transport_pb2 import ClientMessage, Parameters
from flwr.proto.transport_pb2_grpc import FlowerServiceStub

from fedpace.common.console import err, warn
from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.flower_records import APP_RAISED, reason_for
from fedpace.runtimes import frames, wire
from fedpace.runtimes.channel import open_channel, with_heartbeat
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.mailbox import empty_context

RETRY_SECONDS = 0.5
HEALTH_FILE_SECONDS = 2
TLS_MISMATCH = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Hostname Verif", re.I)


class _RunEnded(Exception):
    """The server has ended the run, which it may announce in the middle of a message."""


class GrpcNode:
    """A node that serves a ClientApp over the stream, and reconnects until the run ends."""

    def __init__(
        self, app: ClientApp, server: str, credentials: Credentials, health_file: Path | None = None
    ) -> None:
        self._app, self._server, self._credentials = app, server, credentials
        self._health_file = health_file
        self._connected = False
        self._last_failure: str | None = None

    def serve(self, wait: float) -> None:
        """Handle requests until the run ends. Raise after `wait` seconds without a server."""
        deadline, announce = time.monotonic() + wait, True
        while True:
            try:
                self._join()
            except _RunEnded:
                if cause := self._last_failure:
                    raise RunError(f"The run ended after this node had failed: {cause}") from None
                return
            except grpc.RpcError as error:
                self._raise_if_permanent(error)
            if self._connected:
                self._connected, deadline, announce = False, time.monotonic() + wait, True
            if time.monotonic() > deadline:
                raise RunError(
                    f"No server answered at {self._server} within {wait:g} s. Check --server, and "
                    "that both sides use --credentials or neither does."
                )
            if announce:
                err.print(f"Waiting up to {wait:g} s for the server at {self._server}.")
                announce = False
            time.sleep(RETRY_SECONDS)

    def _join(self) -> None:
        inbox: SimpleQueue[list[bytes] | None] = SimpleQueue()
        outbox: SimpleQueue[Iterable[ClientMessage] | None] = SimpleQueue()
        replies = with_heartbeat(outbox, ClientMessage())
        token = [(wire.TOKEN_KEY, self._credentials.token)] if self._credentials.token else []
        # The channel closes first, which ends the reader.
        with (
            ThreadPoolExecutor(1) as reader,
            open_channel(self._server, self._credentials) as channel,
        ):
            stream: Any = FlowerServiceStub(channel).Join(replies, metadata=token)
            try:
                if "fedpace" in dict(stream.initial_metadata() or ()):
                    self._connected = True
                    err.print(f"Connected to {self._server}.")
                    threading.Thread(
                        target=self._touch_health_file, args=[stream], daemon=True
                    ).start()
                reading = reader.submit(_read, stream, inbox)
                for request in iter(inbox.get, None):
                    reply = frames.split(self._handle(request))
                    outbox.put(
                        ClientMessage(fit_res=ClientMessage.FitRes(parameters=frame))
                        for frame in reply
                    )
                reading.result()
            except frames.FramingError as error:
                raise RunError(f"Cannot read the server at {self._server}: {error}.") from error
            finally:
                outbox.put(None)

    def _handle(self, request: list[bytes]) -> list[bytes]:
        try:
            message_type, content = wire.decode(request)
            if not isinstance(content, RecordDict):
                raise ValueError("it is an error, not a request")
            reply = self._app(_message(message_type, content), empty_context())
            parts = wire.encode(reply)
        except ValueError as error:
            reply = _message("query", Error(APP_RAISED, f"cannot handle the message: {error}"))
            parts = wire.encode(reply)
        self._last_failure = reason_for(reply) if reply.has_error() else None
        if self._last_failure:
            warn(self._last_failure)
        return parts

    def _touch_health_file(self, stream: Any) -> None:
        while self._health_file and stream.is_active():
            self._health_file.touch()
            time.sleep(HEALTH_FILE_SECONDS)

    def _raise_if_permanent(self, error: Any) -> None:
        """Raise for a wrong token or certificate, which retrying cannot fix."""
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise InputError(
                f"The server at {self._server} refused this node: its token is wrong or missing. "
                "Give it the server's with --credentials."
            )
        if TLS_MISMATCH.search(error.details() or ""):
            raise InputError(
                f"TLS failed: the server at {self._server} has no certificate, another one, or "
                "one for another host name. Give both sides the same `fedpace credentials`."
            )


def _read(stream: Any, inbox: SimpleQueue[list[bytes] | None]) -> None:
    """Queue requests on a separate thread, so that a shutdown is noticed during training."""
    try:
        while parts := frames.join(_requests(stream)):
            inbox.put(parts)
    finally:
        stream.cancel()
        inbox.put(None)


def _requests(stream: Any) -> Iterator[Parameters]:
    for each in stream:
        if each.HasField("reconnect_ins"):
            raise _RunEnded
        if each.HasField("fit_ins"):
            yield each.fit_ins.parameters


def _message(message_type: str, body: RecordDict | Error) -> Message:
    metadata = Metadata(1, "", 1, 2, "", "", time.time(), 10**9, message_type)
    return Message(body, metadata=metadata)  # type: ignore[call-overload,no-any-return]
