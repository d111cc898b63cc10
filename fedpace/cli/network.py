"""The commands that make up a federation by hand."""

import os
import socket
import sys
import threading
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedpace.cli.options import Arguments, CredentialsFolder, Insecure, Server, StepRate, positive
from fedpace.cli.runs import finish
from fedpace.common.config import settings
from fedpace.common.console import out as console
from fedpace.common.errors import InputError
from fedpace.runs import summary
from fedpace.runtimes import address
from fedpace.runtimes.credentials import Credentials, create
from fedpace.runtimes.limits import NODE_LIMIT
from fedpace.runtimes.protection import require_tls, server_runtime
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord


class Engine(StrEnum):
    tensorflow = "tensorflow"
    jax = "jax"


def server(
    nodes: Annotated[int, typer.Option(min=1, max=NODE_LIMIT, help="How many nodes to wait for.")],
    arguments: Arguments = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The run folder to write.")
    ] = None,
    runs: Annotated[
        Path | None,
        typer.Option(help="Instead of -o: resume a matching run in here, or start the next run-N."),
    ] = None,
    listen: Annotated[
        str, typer.Option(envvar="FEDPACE_LISTEN", help="HOST:PORT to listen on.")
    ] = address.DEFAULT,
    credentials: CredentialsFolder = None,
    insecure: Insecure = False,
) -> None:
    """Train with nodes that `fedpace client` starts, here or elsewhere."""
    config = settings.to_config(settings.from_arguments(arguments or []))
    secrets = str(credentials.resolve()) if credentials else None
    record = RunRecord(config=config, runtime=server_runtime(nodes, listen, secrets, insecure))
    if out and not runs:
        finish(RunFolder(out, record))
    elif runs and not out:
        from fedpace.runs.numbered import resume_or_start

        summary.announce(resume_or_start(runs, record).path)
    else:
        raise InputError("Give either -o RUN or --runs FOLDER.")


def client(
    server: Server = address.DEFAULT,
    data: Annotated[Path | None, typer.Option(help="A dataset. Default: the built-in one.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The FILE.py:build or FILE.keras that it may load, if any.")
    ] = None,
    objective: Annotated[
        str | None, typer.Option(help="The FILE.py:Class that it may load as train.objective.")
    ] = None,
    step_rate: StepRate = None,
    name: Annotated[str | None, typer.Option(help="For the ledger. Default: the host's.")] = None,
    credentials: CredentialsFolder = None,
    insecure: Insecure = False,
    wait: Annotated[float, positive("Seconds to keep trying while no server answers.")] = 3600,
    health_file: Annotated[
        Path | None,
        typer.Option(
            envvar="FEDPACE_HEALTH_FILE", help="A file to touch every 2 s while connected."
        ),
    ] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="For a run with train.device=gpu.")] = False,
    engine: Annotated[Engine, typer.Option(help="The run's train.engine.")] = Engine.tensorflow,
    until_stdin_closes: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Serve a dataset's users to a server, until its run ends."""
    require_tls(server, bool(credentials), insecure)
    if until_stdin_closes:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    from fedpace.client.app import create_app
    from fedpace.common.model.backends import load_backend
    from fedpace.common.model.identity import ModelId
    from fedpace.common.protocol.messages import ObjectiveId
    from fedpace.runtimes.grpc_node import GrpcNode
    from fedpace.runtimes.nodes import make_node

    name = name or socket.gethostname()
    if not name.isprintable() or len(name) > 200:
        raise InputError("--name takes up to 200 printable characters.")
    if model:
        ModelId.of(model)
    if objective:
        ObjectiveId.of(objective, {})
    path = str(data) if data else None
    node = make_node(name, path, model, objective, step_rate=step_rate, is_device=True)
    secrets = Credentials.read(credentials, with_key=False)
    # Before joining, so that a returning node holds up the run as little as it can.
    load_backend(engine.value, gpu)
    GrpcNode(create_app(lambda _: node), server, secrets, health_file).serve(wait)
    console.print("The server has ended the run.")


def credentials(
    folder: Annotated[Path, typer.Argument(help="Where to write server/ and node/.")],
    host: Annotated[
        list[str] | None, typer.Option(help="A name or address by which nodes reach the server.")
    ] = None,
) -> None:
    """Make a TLS certificate and a token for a server and its nodes."""
    create(folder, host or [])
    console.print(f"Start the server with --credentials {folder / 'server'}. Keep it secret.")
    console.print(f"Copy {folder / 'node'} to each node, for the client's --credentials.")


def health(server: Server = address.DEFAULT, credentials: CredentialsFolder = None) -> None:
    """Exit 0 if a server answers."""
    from fedpace.runtimes.channel import check_health

    check_health(server, Credentials.read(credentials, with_key=False))


def _exit_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
