"""The commands that set up a federation over a network or in containers."""

import math
import os
import shlex
import socket
import sys
import threading
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedpace.cli.options import (
    Arguments,
    CredentialsFolder,
    Insecure,
    Listen,
    Proxy,
    Server,
    StatusPage,
    StepRate,
    positive,
)
from fedpace.cli.runs import finish
from fedpace.common.console import out as console
from fedpace.common.environment import STATE_VARIABLE, SYSTEM_ALLOCATOR, share_one_heap
from fedpace.common.errors import InputError, RunError
from fedpace.runtimes import address
from fedpace.runtimes.credentials import SERVER, Credentials, require_tls
from fedpace.runtimes.limits import NODE_LIMIT

WAIT_SECONDS = 3600


class Engine(StrEnum):
    """The values of --engine."""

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
        typer.Option(
            help="Instead of -o: a folder in which to resume a matching run or start run-N."
        ),
    ] = None,
    listen: Listen = address.DEFAULT,
    credentials: CredentialsFolder = None,
    insecure: Insecure = False,
    status_page: StatusPage = None,
) -> None:
    """Run a server that trains with nodes started by `fedpace client`, on any machine."""
    from fedpace.common.config import settings
    from fedpace.report.status_page import serving
    from fedpace.runs import summary
    from fedpace.runtimes.protection import server_runtime
    from fedpace.server.storage.run_folder import RunFolder
    from fedpace.server.storage.run_record import RunRecord

    config = settings.to_config(settings.from_arguments(arguments or []))
    runtime = server_runtime(nodes, listen, credentials, insecure, status_page)
    record = RunRecord(config=config, runtime=runtime)
    if out and not runs:
        finish(RunFolder(out, record))
    elif runs and not out:
        from fedpace.runs.numbered import resume_or_start

        with serving(status_page, runs):
            run = resume_or_start(runs, record)
        summary.announce(run.path)
    else:
        raise InputError("Give either -o RUN or --runs FOLDER.")


def client(
    server: Server = address.DEFAULT,
    data: Annotated[
        Path | None, typer.Option(help="The dataset. Default: the built-in one.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The FILE.py:build or FILE.keras that the run may use.")
    ] = None,
    objective: Annotated[
        str | None, typer.Option(help="The FILE.py:Class that the run may use as train.objective.")
    ] = None,
    part: Annotated[
        str | None, typer.Option(help="The FILE.py:Class that the run may use as train.part.")
    ] = None,
    step_rate: StepRate = None,
    width: Annotated[
        str | None,
        typer.Option(metavar="W", help="The widest sub-model that the node trains, such as 0.25."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="The node's name in the ledger. Default: its certificate's site, or the host name."
        ),
    ] = None,
    credentials: CredentialsFolder = None,
    insecure: Insecure = False,
    proxy: Proxy = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A TOML file with the site's rules.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out",
            "-o",
            metavar="DIR",
            help="A folder for the final model and its scores at this site.",
        ),
    ] = None,
    keep_running: Annotated[
        bool, typer.Option("--keep-running", help="Wait for the next run when one has ended.")
    ] = False,
    wait: Annotated[
        float | None,
        positive(
            "Seconds to keep trying while no server answers. Default: 3600, or no limit with "
            "--keep-running."
        ),
    ] = None,
    health_file: Annotated[
        Path | None,
        typer.Option(
            envvar="FEDPACE_HEALTH_FILE", help="A file to touch every 2 s while connected."
        ),
    ] = None,
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Train on a GPU, for a run with train.device=gpu.")
    ] = False,
    engine: Annotated[
        Engine, typer.Option(help="The engine to load. It must match the run's train.engine.")
    ] = Engine.tensorflow,
    state: Annotated[
        Path | None,
        typer.Option(
            envvar=STATE_VARIABLE,
            help="The folder for personal weights and all else that stays on the node. "
            "Default: ~/.local/state/fedpace.",
        ),
    ] = None,
    reset_lost_state: Annotated[
        bool,
        typer.Option("--reset-lost-state", help="Let a user whose state is missing start afresh."),
    ] = False,
    in_cluster: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run a node that trains a dataset's users for a server, until the run ends."""
    from fedpace.common import node_folder
    from fedpace.common.config.submodel import parse_width
    from fedpace.common.model.pretrained.files import is_pretrained

    require_tls(server, bool(credentials), insecure)
    if in_cluster:
        threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    from fedpace.client.app import create_app
    from fedpace.client.site import Site
    from fedpace.common.model.backends import load_backend
    from fedpace.common.model.identity import ModelId
    from fedpace.common.protocol.messages import PluginId
    from fedpace.runtimes.grpc_node import GrpcNode
    from fedpace.runtimes.nodes import make_node

    secrets = Credentials.read(credentials)
    if secrets.tls and secrets.tls.subject.name == SERVER:
        raise InputError(f"{credentials} is the server's folder. Give this site's own.")
    certified = secrets.tls and secrets.tls.site
    if certified and name not in (None, certified):
        raise InputError(
            f"--name is {name!r}, and the certificate is that of {certified!r}. Leave --name out."
        )
    name = certified or name or socket.gethostname()
    if proxy:
        address.proxy_url(proxy)
    if not name.isprintable() or len(name) > 200:
        raise InputError("--name takes up to 200 printable characters.")
    if model:
        ModelId.of(model)
    if objective:
        PluginId.of(objective, {})
    if part:
        PluginId.of(part, {}, "client part")
    path, widest = (
        str(data) if data else None,
        None if width is None else parse_width(width, "--width"),
    )
    site = Site(state or node_folder.default_root(), reset_lost_state, shares_data=in_cluster)
    node = make_node(
        name,
        path,
        model,
        objective,
        part,
        step_rate=step_rate,
        site=site,
        width=widest,
        policy=policy,
        results=out,
    )
    if not in_cluster:
        site.tag()  # A folder that cannot be written is refused now, and not in the run.
    # The threads that read, train and connect again would each keep a freed model.
    share_one_heap()
    if is_pretrained(model):
        os.environ.update(SYSTEM_ALLOCATOR)
    # Loading before joining keeps a restarted node from delaying the run.
    load_backend(engine.value, gpu)
    link = GrpcNode(create_app(lambda _: node), server, secrets, health_file, proxy)
    if keep_running:
        link.serve_runs(wait or math.inf)
    link.serve(wait or WAIT_SECONDS)
    console.print("The server has ended the run.")
    if node.results and not node.results.latest:
        raise RunError(f"The run has sent no model to keep in {out}. See the server's output.")


def compose(
    data: Annotated[Path, typer.Argument(help="The dataset to divide among the clients.")],
    clients: Annotated[
        int, typer.Option(min=1, max=NODE_LIMIT, help="How many client containers.")
    ],
    arguments: Arguments = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")] = Path("fleet"),
    users_per_client: Annotated[
        int | None,
        typer.Option(min=1, help="Give each client this many random users. Default: use all."),
    ] = None,
    slow_clients: Annotated[
        int, typer.Option(min=0, help="How many clients are limited by --step-rate or --cpus.")
    ] = 0,
    step_rate: StepRate = None,
    cpus: Annotated[float | None, positive("Docker's CPU limit for each slow client.")] = None,
    widths: Annotated[
        str | None,
        typer.Option(help="The clients' widths, from the first to the last, such as 1,0.5,0.25."),
    ] = None,
) -> None:
    """Write a Docker Compose project in which each client container holds only its own users."""
    from fedpace.common.config import settings
    from fedpace.common.config.submodel import parse_width
    from fedpace.runtimes.compose import ClientContainer, write_project

    config = settings.to_config(settings.from_arguments(arguments or []))
    if bool(slow_clients) != bool(step_rate or cpus):
        raise InputError("--slow-clients goes together with --step-rate or --cpus.")
    if slow_clients > clients:
        raise InputError(
            f"--slow-clients {slow_clients} is more than the {clients} clients. Lower it."
        )
    containers = [ClientContainer(f"client-{index + 1}") for index in range(clients - slow_clients)]
    containers += [
        ClientContainer(f"slow-{index + 1}", step_rate, cpus) for index in range(slow_clients)
    ]
    if widths is not None:
        given = [parse_width(width.strip(), "--widths") for width in widths.split(",")]
        if len(given) != clients or not config.submodel.is_on:
            raise InputError(
                f"--widths needs a width for each of the {clients} clients, and sub-models, as "
                "with algorithm.name=heterofl."
            )
        containers = [replace(c, width=w) for c, w in zip(containers, given, strict=True)]
    write_project(data, config, containers, users_per_client, out)
    console.print("Build the images once, with `docker compose build` in fedpace's checkout. Then:")
    console.print(f"cd {shlex.quote(str(out))} && docker compose up")


def health(
    server: Server = address.DEFAULT, credentials: CredentialsFolder = None, proxy: Proxy = None
) -> None:
    """Check that a server answers, and exit with 0 if it does."""
    from fedpace.runtimes.channel import check_health

    check_health(server, Credentials.read(credentials), proxy)


def _exit_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)
