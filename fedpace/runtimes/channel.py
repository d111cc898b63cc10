"""Opening a gRPC channel to the server, checking its health and keeping a stream alive."""

import os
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


def open_channel(server: str, credentials: Credentials, proxy: str | None = None) -> Any:
    """Open a channel to the server, with mutual TLS if the credentials have a certificate. It
    passes through the HTTP proxy that is given, and never through one of the environment's."""
    address.split(server)
    options: dict[str, object] = dict(CHANNEL_OPTIONS)
    if proxy:
        # Or gRPC would pass it by for the hosts in $no_proxy.
        os.environ.update(no_grpc_proxy="")
        options |= {"grpc.enable_http_proxy": 1, "grpc.http_proxy": address.proxy_url(proxy)}
    if tls := credentials.tls:
        secrets = grpc.ssl_channel_credentials(tls.authority, tls.key, tls.certificate)
        return grpc.secure_channel(server, secrets, list(options.items()))
    return grpc.insecure_channel(server, list(options.items()))


def check_health(server: str, credentials: Credentials, proxy: str | None = None) -> None:
    """Raise `RunError` unless the server answers a gRPC health check."""
    with open_channel(server, credentials, proxy) as channel:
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
