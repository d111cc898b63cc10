"""The protection of a server's run: checking its flags, and keeping it when the run resumes."""

import os
from pathlib import Path

from fedpace.common.errors import InputError
from fedpace.runtimes.credentials import TOKEN_VARIABLE, require_tls
from fedpace.server.storage.run_record import Runtime


def server_runtime(
    nodes: int | None,
    listen: str,
    credentials: str | Path | None,
    insecure: bool,
    status_page: str | None = None,
) -> Runtime:
    """Check a server's security flags, and return the `Runtime` that records them."""
    require_tls(listen, bool(credentials), insecure)
    has_token = bool(os.environ.get(TOKEN_VARIABLE))
    return Runtime(
        on="server",
        nodes=nodes,
        listen=listen,
        credentials=str(Path(credentials).resolve()) if credentials else None,
        status_page=status_page,
        has_token=has_token,
        insecure=insecure,
    )


def check_no_weaker(before: Runtime, after: Runtime, insecure: bool) -> None:
    """Refuse to resume a run without the TLS or the token it had, unless `insecure` allows it."""
    if before.on != "server" or after.credentials or insecure:
        return
    if before.credentials:
        raise InputError("The run had TLS. Give --credentials, or --insecure to resume without it.")
    if before.has_token is not False and not after.has_token:
        had = "had" if before.has_token else "may have had"
        raise InputError(
            f"The run {had} a token. Set {TOKEN_VARIABLE} again, or give --insecure to admit "
            "any node."
        )
