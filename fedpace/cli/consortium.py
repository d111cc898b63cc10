"""The commands of a consortium's operator: credentials, statistics and status."""

from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Column, Table

from fedpace.cli.options import Arguments, CredentialsFolder, Insecure, Listen
from fedpace.common.console import out as console
from fedpace.common.errors import InputError
from fedpace.runtimes import address
from fedpace.runtimes.credentials import SERVER, SHARED, VALID_DAYS
from fedpace.runtimes.limits import NODE_LIMIT


def _names(flag: str, text: str, metavar: str = "NAME") -> object:
    return typer.Option(flag, metavar=metavar, help=text)


def credentials(
    folder: Annotated[Path, typer.Argument(help="The folder to write, or to change.")],
    host: Annotated[
        list[str] | None,
        _names("--host", "A name or IP address of the server. Repeat for several.", "HOST"),
    ] = None,
    site: Annotated[
        list[str] | None,
        _names(
            "--site",
            "A site to make a certificate for. Repeat for several. Default: one certificate, in "
            "node/, that nodes share.",
        ),
    ] = None,
    revoke: Annotated[
        list[str] | None,
        _names("--revoke", "A site to shut out, also from a server that is running."),
    ] = None,
    request: Annotated[
        str | None,
        _names("--request", "At a site: write only its key, and a signing request for this name."),
    ] = None,
    sign: Annotated[
        Path | None,
        _names("--sign", "The signing request of the one --site, which keeps its own key.", "FILE"),
    ] = None,
    days: Annotated[
        int | None,
        typer.Option(
            min=1, max=3650, help=f"How long new certificates last. Default: {VALID_DAYS}."
        ),
    ] = None,
) -> None:
    """Make certificates for a server and each of its sites, add sites, or revoke them."""
    from fedpace.runtimes import authority
    from fedpace.runtimes.site_list import FILE_NAME

    if request is not None:
        if host or site or revoke or sign or days:
            raise InputError("--request is for a site, and takes no other flag. Remove them.")
        authority.write_request(folder, request)
        console.print(
            f"Send {folder / authority.REQUEST} to the server's operator, and keep the key."
        )
        console.print(f"Put the two files that come back into {folder}.")
        return
    if sign and len(site or []) != 1:
        raise InputError("--sign needs one --site, with the name that you expect in the request.")
    with authority.editing(folder, days or VALID_DAYS) as changes:
        if not (changes.is_new or host or site or revoke):
            raise InputError(
                f"{folder} already holds credentials. Change them with --site, --revoke or --host."
            )
        for name in revoke or []:
            changes.revoke(name)
        if changes.is_new or host:
            changes.certify_server(host or [])
        names = [
            changes.sign(name, sign) if sign else changes.add(name)
            for name in site or [SHARED] * changes.is_new
        ]
    if changes.is_new:
        console.print(f"Start the server with --credentials {folder / SERVER}.")
        console.print(
            f"Keep {folder / authority.AUTHORITY_FOLDER} to yourself. Its key signs certificates."
        )
    elif host:
        console.print(
            f"The server has a new certificate in {folder / SERVER}, from its next start."
        )
    for name in names:
        receiver = "each node" if name == SHARED else "that site"
        console.print(f"Give {folder / name} to {receiver}, for the client's --credentials.")
    if revoke:
        console.print(
            f"Revoked {', '.join(revoke)}. A server that uses a copy of {folder / SERVER} needs "
            f"the new {FILE_NAME}."
        )


def statistics(
    nodes: Annotated[int, typer.Option(min=1, max=NODE_LIMIT, help="How many nodes to wait for.")],
    arguments: Arguments = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A CSV file to write the table to.")
    ] = None,
    listen: Listen = address.DEFAULT,
    credentials: CredentialsFolder = None,
    insecure: Insecure = False,
) -> None:
    """Show the sites' counts, gaps and distributions side by side. Their clients stay for a run."""
    from fedpace.common.config import settings
    from fedpace.common.files import write_atomically
    from fedpace.report import survey as table
    from fedpace.runtimes.grpc_server import open_transport
    from fedpace.runtimes.protection import server_runtime
    from fedpace.server.run import survey

    config = settings.to_config(settings.from_arguments(arguments or []))
    survey.check_allowed(config, nodes)
    if out and out.exists():
        raise InputError(f"{out} already exists. Choose another name.")
    runtime = server_runtime(nodes, listen, credentials, insecure)
    with open_transport(runtime, ends_run=False) as transport:
        found = survey.survey(transport, config, nodes)
    table.show(found)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, table.as_csv(found), replace=False)


def status(
    run: Annotated[Path, typer.Argument(help="A run folder, or a folder of runs for its latest.")],
) -> None:
    """Show a run's round, its scores so far, the time left, and how each node is doing."""
    from fedpace.report.status import RunStatus

    found = RunStatus.read(run)
    console.print(f"{found.folder}: " * (found.folder != run) + found.headline, style="bold")
    for sentence in found.details:
        console.print(sentence)
    for rows in filter(None, (found.nodes, found.scores)):
        table = Table(*(Column(title, overflow="fold") for title in rows[0]), box=box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*row.values())
        console.print(table)
