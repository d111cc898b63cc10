"""The node's end of Flower's gRPC stream."""

import math
import re
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn
from urllib.request import getproxies

import grpc
from flwr.app import Error, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp
from flwr.proto.transport_pb2 import ClientMessage, Parameters
from flwr.proto.transport_pb2_grpc import FlowerServiceStub

from fedpace.common.console import err, one_line, warn
from fedpace.common.environment import release_freed_memory
from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.flower_records import APP_RAISED, reason_for
from fedpace.runtimes import address, frames, wire
from fedpace.runtimes.channel import open_channel, with_heartbeat
from fedpace.runtimes.credentials import TOKEN_VARIABLE, Credentials
from fedpace.runtimes.mailbox import empty_context

RETRY_SECONDS = 0.5
HEALTH_FILE_SECONDS = 2
# From this size on, a model's freed copies matter more than the time to fault their pages in again.
LARGE_REQUEST_BYTES = 2**26
TLS_FAILURES = {
    "WRONG_VERSION_NUMBER": "uses no TLS. Give it --credentials too",
    "certificate has expired": "has an expired certificate. Its operator must renew that",
    "Hostname Verif": "has a certificate for other names. Use one of those, or add this --host",
    "CERTIFICATE_VERIFY_FAILED|BAD_SIGNATURE": (
        "has a certificate from another authority. Give both sides folders from one "
        "`fedpace credentials`"
    ),
}


class EndedAfterFailure(RunError):
    """The run has ended just after the node refused a request, or failed on one."""


class _RunEnded(Exception):
    """The server has ended the run, which it may announce in the middle of a message."""


class GrpcNode:
    """A node that serves a ClientApp over the stream, and reconnects until the run ends."""

    def __init__(
        self,
        app: ClientApp,
        server: str,
        credentials: Credentials,
        health_file: Path | None = None,
        proxy: str | None = None,
    ) -> None:
        self._app, self._server, self._credentials = app, server, credentials
        self._health_file, self._proxy = health_file, proxy
        self._connected = False
        self._last_failure: str | None = None
        self._requests = 0

    def serve(self, wait: float) -> None:
        """Handle requests until the run ends. Raise after `wait` seconds without a server."""
        deadline, announce, self._last_failure = time.monotonic() + wait, True, None
        while True:
            try:
                self._join()
            except _RunEnded:
                self._connected = False
                if cause := self._last_failure:
                    raise EndedAfterFailure(
                        f"The run ended after this node had failed: {cause}"
                    ) from None
                return
            except grpc.RpcError as error:
                self._raise_if_permanent(error)
            if self._connected:
                self._connected, deadline, announce = False, time.monotonic() + wait, True
            if time.monotonic() > deadline:
                raise RunError(
                    f"No server answered at {self._server} within {wait:g} s. {self._advice()}"
                )
            if announce:
                limit = f" up to {wait:g} s" * math.isfinite(wait)
                err.print(f"Waiting{limit} for the server at {self._server}.")
                announce = False
            time.sleep(RETRY_SECONDS)

    def serve_runs(self, wait: float) -> NoReturn:
        """Serve one run after another. Only an error that no later run could mend ends it."""
        while True:
            self._requests = 0
            with suppress(EndedAfterFailure):
                self.serve(wait)
            # A server that is shutting down says so to each new connection.
            if self._requests:
                err.print("The server has ended the run.")
            time.sleep(RETRY_SECONDS)

    def _advice(self) -> str:
        advice = "Check --server, and that both sides use --credentials or neither does."
        if self._proxy:
            return f"{advice} Also check --proxy, and that the proxy allows CONNECT to that port."
        has_proxy = "https" in getproxies() and not address.is_loopback(self._server)
        return advice + " This machine has a proxy, which needs --proxy." * has_proxy

    def _join(self) -> None:
        inbox: SimpleQueue[list[bytes] | None] = SimpleQueue()
        outbox: SimpleQueue[Iterable[ClientMessage] | None] = SimpleQueue()
        replies = with_heartbeat(outbox, ClientMessage())
        token = [(wire.TOKEN_KEY, self._credentials.token)] if self._credentials.token else []
        # The channel closes first, which ends the reader.
        with (
            ThreadPoolExecutor(1) as reader,
            open_channel(self._server, self._credentials, self._proxy) as channel,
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
                    # Or it would still be held, here and by the reader, while the next one arrives.
                    request.clear()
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
        self._requests, over_tls = self._requests + 1, bool(self._credentials.tls)
        if sum(map(len, request)) > LARGE_REQUEST_BYTES:
            release_freed_memory()
        try:
            message_type, content = wire.decode(request, over_tls)
            if not isinstance(content, RecordDict):
                raise ValueError("it is an error, not a request")
            reply = self._app(_message(message_type, content), empty_context())
            parts = wire.encode(reply, over_tls)
        except ValueError as error:
            reply = _message("query", Error(APP_RAISED, f"cannot handle the message: {error}"))
            parts = wire.encode(reply, over_tls)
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
        details, tls = one_line(error.details() or ""), self._credentials.tls
        renewal = "Ask the server's operator for new credentials."
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            remedy = renewal if tls else f"Set {TOKEN_VARIABLE} as on the server."
            raise InputError(f"The server at {self._server} refused this node: {details}. {remedy}")
        # The server only hangs up on such a certificate. The node has tried, so that it sees that.
        if tls and (problem := tls.problem()):
            raise InputError(f"TLS cannot succeed: {problem}. {renewal}")
        for sign, cause in TLS_FAILURES.items():
            if re.search(sign, details, re.IGNORECASE):
                raise InputError(f"TLS failed: the server at {self._server} {cause}.")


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
