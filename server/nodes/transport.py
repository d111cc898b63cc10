"""What the server needs of whatever carries its messages."""

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from fedpace.common.protocol.messages import Request, Response, RpcFailure

POLL_SECONDS = 0.05


class Delivery(NamedTuple):
    """A reply that has reached the server."""

    request_id: str
    body: Response | RpcFailure
    arrived: float
    """When it did, by `time.monotonic`, which may be well before it is read."""


class Transport(Protocol):
    """A carrier of requests to numbered nodes. A node that reconnects gets a new number."""

    def connected(self) -> set[int]:
        """Return the nodes that are connected now."""

    def send(self, requests: Sequence[tuple[int, Request]]) -> list[str]:
        """Send each request to its node, and return an id for each."""

    def receive(self, request_ids: Collection[str]) -> list[Delivery]:
        """Return the replies to those requests that have come. If none has, wait about POLL_SECONDS
        for one."""


@runtime_checkable
class Certifying(Protocol):
    """A transport that knows its nodes by their certificates."""

    def site_of(self, node: int) -> str | None:
        """Return the site whose certificate a node has, if any."""

    def site_names(self) -> set[str]:
        """Return the names that belong to sites."""

    def barred(self) -> dict[str, str]:
        """Return the sites that may no longer connect, each with the reason."""


class Uncertified:
    """Stands in for a transport whose nodes have no certificates."""

    def site_of(self, node: int) -> str | None:
        """Return None."""
        return None

    def site_names(self) -> set[str]:
        """Return no names."""
        return set()

    def barred(self) -> dict[str, str]:
        """Return no sites."""
        return {}
