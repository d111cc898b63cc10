"""Refusing a connection that others could read or join, unless that is asked for."""

import os

from fedpace.common.errors import InputError
from fedpace.runtimes import address
from fedpace.runtimes.credentials import TOKEN_VARIABLE
from fedpace.server.storage.run_record import Runtime


def require_tls(where: str, has_credentials: bool, insecure: bool) -> None:
    """For a server's or a client's address."""
    if has_credentials and insecure:
        raise InputError(
            "--credentials turns TLS on, and --insecure is for doing without. Give one."
        )
    if not (address.is_loopback(where) or has_credentials or insecure):
        raise InputError(
            f"{where} is beyond this machine, and without TLS anybody on the way could read or "
            "poison the model. Give --credentials, from `fedpace credentials`, or --insecure on a "
            "network that you trust."
        )


def server_runtime(
    nodes: int | None, listen: str, credentials: str | None, insecure: bool
) -> Runtime:
    require_tls(listen, bool(credentials), insecure)
    has_token = bool(os.environ.get(TOKEN_VARIABLE))
    return Runtime(
        on="server",
        nodes=nodes,
        listen=listen,
        credentials=credentials,
        has_token=has_token,
        insecure=insecure,
    )


def check_no_weaker(before: Runtime, now: Runtime, is_waived: bool) -> None:
    """A resumed run must not admit nodes that it would have refused."""
    if before.on != "server" or now.credentials or is_waived:
        return
    if before.credentials:
        raise InputError("The run had TLS. Give --credentials, or --insecure to go on without.")
    if before.has_token is not False and not now.has_token:
        had = "had" if before.has_token else "may have had"
        raise InputError(
            f"The run {had} a token. Set {TOKEN_VARIABLE} again, or give --insecure to admit "
            "any node."
        )
