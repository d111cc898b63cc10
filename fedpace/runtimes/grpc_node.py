"""A ClientApp at the far end of Flower's gRPC stream, reconnecting until the run ends."""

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
from fedpace.runtimes.channel import open_channel
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.heartbeat import with_pulse
from fedpace.runtimes.mailbox import empty_context

RETRY_SECONDS = 0.5
HEARTBEAT_SECONDS = 2
TLS_MISMATCH = re.compile("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|Hostname Verif", re.I)


class _Goodbye(Exception):
    """The run has ended. The server may say so in the middle of a message."""


class GrpcNode:
    def __init__(
        self, app: ClientApp, server: str, credentials: Credentials, health_file: Path | None = None
    ) -> None:
        self._app, self._server, self._credentials = app, server, credentials
        self._health_file = health_file
        self._connected = False

    def serve(self, wait: float) -> None:
        """Returns when the server is done; raises after `wait` seconds without one."""
        give_up, announce = time.monotonic() + wait, True
        while True:
            try:
                self._join()
            except _Goodbye:
                return
            except grpc.RpcError as error:
                self._check_refusal(error)
            if self._connected:
                self._connected, give_up, announce = False, time.monotonic() + wait, True
            if time.monotonic() > give_up:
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
        replies = with_pulse(outbox, ClientMessage())
        token = [(wire.TOKEN_KEY, self._credentials.token)] if self._credentials.token else []
        # The channel closes first, which ends the reader.
        with ThreadPoolExecutor(1) as reader, open_channel(self._server, self._credentials) as line:
            stream: Any = FlowerServiceStub(line).Join(replies, metadata=token)
            try:
                if "fedpace" in dict(stream.initial_metadata() or ()):
                    self._connected = True
                    err.print(f"Connected to {self._server}.")
                    threading.Thread(target=self._beat, args=[stream], daemon=True).start()
                reading = reader.submit(_read, stream, inbox)
                for request in iter(inbox.get, None):
                    reply = frames.cut(self._answer(request))
                    outbox.put(
                        ClientMessage(fit_res=ClientMessage.FitRes(parameters=frame))
                        for frame in reply
                    )
                reading.result()
            except frames.FramingError as error:
                raise RunError(f"Cannot read the server at {self._server}: {error}.") from error
            finally:
                outbox.put(None)

    def _answer(self, request: list[bytes]) -> list[bytes]:
        try:
            message_type, content = wire.decode(request)
            if not isinstance(content, RecordDict):
                raise ValueError("an error is no request")
            reply = self._app(_message(message_type, content), empty_context())
            parts = wire.encode(reply)
        except ValueError as error:
            reply = _message("query", Error(APP_RAISED, f"cannot handle the message: {error}"))
            parts = wire.encode(reply)
        if reply.has_error():
            warn(reason_for(reply))
        return parts

    def _beat(self, stream: Any) -> None:
        while self._health_file and stream.is_active():
            self._health_file.touch()
            time.sleep(HEARTBEAT_SECONDS)

    def _check_refusal(self, error: Any) -> None:
        """Trying again mends none of these."""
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
    """Beside the work, so that the server need not wait for that to have its goodbye heard."""
    try:
        while parts := frames.gather(_requests(stream)):
            inbox.put(parts)
    finally:
        stream.cancel()
        inbox.put(None)


def _requests(stream: Any) -> Iterator[Parameters]:
    for each in stream:
        if each.HasField("reconnect_ins"):
            raise _Goodbye
        if each.HasField("fit_ins"):
            yield each.fit_ins.parameters


def _message(message_type: str, body: RecordDict | Error) -> Message:
    metadata = Metadata(1, "", 1, 2, "", "", time.time(), 10**9, message_type)
    return Message(body, metadata=metadata)  # type: ignore[call-overload,no-any-return]
