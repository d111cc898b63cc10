"""Arguments and options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

import typer

from fedpace.runtimes.credentials import FOLDER_VARIABLE


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a number above 0.")
    return value


def positive(help_text: str) -> object:
    """Return an option that takes a finite number above 0."""
    return typer.Option(help=help_text, callback=_positive)


def overrides(help_text: str) -> object:
    """Return an argument that takes any number of KEY=VALUE words."""
    return typer.Argument(metavar="[KEY=VALUE]...", help=help_text, show_default=False)


Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.toml] [KEY=VALUE]...",
        help="A config file, then keys that override it, such as algorithm.mu=0.1.",
        show_default=False,
    ),
]
Out = Annotated[Path, typer.Option("--out", "-o", help="The folder to write.", show_default=False)]
Run = Annotated[Path, typer.Argument(help="A run folder.", show_default=False)]
StepRate = Annotated[
    float | None, positive("The most training steps a second that a slow node takes.")
]
SlowNodes = Annotated[
    int, typer.Option(min=0, help="How many of the nodes are limited to --step-rate.")
]
Server = Annotated[str, typer.Option(help="The server's HOST:PORT.")]
CredentialsFolder = Annotated[
    Path | None,
    typer.Option(
        "--credentials",
        envvar=FOLDER_VARIABLE,
        help="This side's folder from `fedpace credentials`. Turns on mutual TLS.",
    ),
]
Insecure = Annotated[
    bool, typer.Option("--insecure", help="Allow an address beyond this machine without TLS.")
]
Listen = Annotated[str, typer.Option(envvar="FEDPACE_LISTEN", help="The HOST:PORT to listen on.")]
Proxy = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="FEDPACE_PROXY", help="An HTTP proxy, as http://HOST:PORT."),
]
StatusPage = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT|off",
        help="Where to serve the status page. Default: a free port of loopback.",
    ),
]
CsvOut = Annotated[Path, typer.Option("--out", "-o", help="The CSV file to write.")]
MovedData = Annotated[Path | None, typer.Option(help="The run's dataset, if it has moved.")]
Jobs = Annotated[
    int | None, typer.Option(min=1, max=1024, help="How many cores to use. Default: all.")
]
RayAddress = Annotated[
    str | None, typer.Option(help="The HOST:PORT of an existing Ray cluster, to train there.")
]
