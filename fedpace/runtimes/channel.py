"""Opening a gRPC channel to the server, checking its health and keeping a stream alive."""

from collections.abc import Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedpace.common.errors import RunError
from fedpace.runtimes import address
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.limits import CHANNEL_OPTIONS, HEARTBEAT_SECONDS

Frame = TypeVar("Frame")


def open_channel(server: str, credentials: Credentials) -> Any:
    """Open a channel to the server, with TLS if the credentials have a certificate."""
    address.split(server)
    if credentials.certificate:
        tls = grpc.ssl_channel_credentials(credentials.certificate)
        return grpc.secure_channel(server, tls, CHANNEL_OPTIONS)
    return grpc.insecure_channel(server, CHANNEL_OPTIONS)


def check_health(server: str, credentials: Credentials) -> None:
    """Raise `RunError` unless the server answers a gRPC health check."""
    with open_channel(server, credentials) as channel:
        try:
            HealthStub(channel).Check(HealthCheckRequest(), timeout=5)
        except grpc.RpcError as error:
            raise RunError(f"No server answers at {server}. Check --server.") from error


def with_heartbeat(
    outbox: SimpleQueue[Iterable[Frame] | None], heartbeat: Frame
) -> Iterator[Frame]:
    """Yield the frames of each message in `outbox` until None, and a heartbeat in every pause.

    gRPC pings a peer that has been silent for a while, and disconnects unless it answers soon. On
    a slow link the ping would queue behind a model and time out, so heartbeats keep the sender
    from pinging at all. Pings still decide who is dead, because gRPC answers them even while a
    long native call blocks every Python thread.
    """
    while True:
        try:
            message = outbox.get(timeout=HEARTBEAT_SECONDS)
        except Empty:
            message = [heartbeat]
        if message is None:
            return
        yield from message
