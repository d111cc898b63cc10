"""Parsing and checking HOST:PORT addresses."""

import ipaddress
import socket
from urllib.parse import urlsplit

from fedpace.common.errors import InputError

DEFAULT = "127.0.0.1:8080"


def split(address: str) -> tuple[str, int]:
    """Return the host and the port of an address."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"{address!r} is no address. Write HOST:PORT, such as {DEFAULT}.")


def is_loopback(address: str) -> bool:
    """Return whether only this machine can reach the address."""
    host, _ = split(address)
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def proxy_url(proxy: str) -> str:
    """Return an HTTP proxy's address as the URL that gRPC takes."""
    scheme, _, rest = proxy.rstrip("/").rpartition("://")
    try:
        if scheme.lower() in ("", "http") and split(rest.rpartition("@")[2]):
            return f"http://{rest}"
    except InputError:
        pass
    # The value is not quoted, since it may hold a password.
    raise InputError("--proxy takes http://HOST:PORT, or http://USER:PASSWORD@HOST:PORT.")


def require_listener(address: str, what: str) -> None:
    """Fail at once if nothing listens at the address. Ray's client would retry for minutes."""
    try:
        socket.create_connection(split(address), timeout=10).close()
    except OSError as error:
        raise InputError(f"No {what} answers at {address}: {error}. Check the address.") from error
