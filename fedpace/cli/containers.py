"""The command that writes a compose project."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedpace.cli.options import Arguments, StepRate, positive
from fedpace.common.config import settings
from fedpace.common.console import out as console
from fedpace.common.errors import InputError
from fedpace.runtimes.limits import NODE_LIMIT


def compose(
    data: Annotated[Path, typer.Argument(help="The dataset to share out.")],
    clients: Annotated[int, typer.Option(min=1, max=NODE_LIMIT, help="How many containers.")],
    arguments: Arguments = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")] = Path("fleet"),
    users_per_client: Annotated[
        int | None,
        typer.Option(min=1, help="Give each this many drawn users. Default: share out them all."),
    ] = None,
    slow_clients: Annotated[int, typer.Option(min=0, help="How many of them are slowed.")] = 0,
    step_rate: StepRate = None,
    cpus: Annotated[float | None, positive("Docker's CPU limit for each slow client.")] = None,
) -> None:
    """Write a compose project in which each container holds only its own users."""
    from fedpace.runtimes.compose import Device, write_project

    config = settings.to_config(settings.from_arguments(arguments or []))
    if bool(slow_clients) != bool(step_rate or cpus):
        raise InputError("--slow-clients goes together with --step-rate or --cpus.")
    if slow_clients > clients:
        raise InputError(f"--slow-clients {slow_clients} is more than the {clients} clients.")
    devices = [Device(f"client-{index + 1}") for index in range(clients - slow_clients)]
    devices += [Device(f"slow-{index + 1}", step_rate, cpus) for index in range(slow_clients)]
    write_project(data, config, devices, users_per_client, out)
    console.print("Build the images once, with `docker compose build` in fedpace's checkout. Then:")
    console.print(f"cd {shlex.quote(str(out))} && docker compose up")
