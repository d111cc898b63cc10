"""A connection to the server, for a node or for a health check."""

from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from fedpace.common.errors import RunError
from fedpace.runtimes import address
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.limits import CHANNEL_OPTIONS


def open_channel(server: str, credentials: Credentials) -> Any:
    address.split(server)
    if credentials.certificate:
        tls = grpc.ssl_channel_credentials(credentials.certificate)
        return grpc.secure_channel(server, tls, CHANNEL_OPTIONS)
    return grpc.insecure_channel(server, CHANNEL_OPTIONS)


def check_health(server: str, credentials: Credentials) -> None:
    with open_channel(server, credentials) as channel:
        try:
            HealthStub(channel).Check(HealthCheckRequest(), timeout=5)
        except grpc.RpcError as error:
            raise RunError(f"No server answers at {server}.") from error
