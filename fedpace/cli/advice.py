"""The command that says how to train."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fedpace.cli.options import Arguments, Jobs, Out, RayAddress, positive
from fedpace.common.console import err
from fedpace.common.console import out as console
from fedpace.common.errors import InputError


def advise(
    data: Annotated[Path, typer.Argument(help="A prepared dataset.", show_default=False)],
    out: Out,
    arguments: Arguments = None,
    minutes: Annotated[
        float | None, positive("Stop after this long, with the best advice so far.")
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=2, max=1000, help="How many fresh seeds the verdict rests on.")
    ] = 4,
    cohort: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="How many users train at once. Default: 10."),
    ] = None,
    public_data: Annotated[
        bool,
        typer.Option("--public-data", help="Declare DATA public, to search under privacy.clip."),
    ] = False,
    jobs: Jobs = None,
    ray_address: RayAddress = None,
) -> None:
    """Find the settings that train best, and write them to best.toml. Given keys stay fixed."""
    from fedpace.advice import adviser, page
    from fedpace.advice.finalists import BEST
    from fedpace.common.config import settings
    from fedpace.report.files import PAGE
    from fedpace.runs.pools import pool_for

    if "=" in str(data) and not data.exists():
        raise InputError(f"The dataset comes first, and {data} is a setting. Give DATA before it.")
    if any(word.partition("=")[0].strip() == "data.path" for word in arguments or []):
        raise InputError("DATA and data.path both name the dataset. Leave out data.path.")
    given = settings.from_arguments(arguments or []) | {"data.path": str(data.resolve())}
    options = adviser.Options(minutes, seeds, cohort, public_data)
    try:
        with pool_for(jobs, ray_address) as pool:
            conclusion = adviser.advise(given, out, pool, options)
    except KeyboardInterrupt:
        err.print("Interrupted. The same command continues the search.")
        raise
    page.show(conclusion)
    console.print(f"The report is {out / PAGE}")
    console.print(f"To train: fedpace run {shlex.quote(str(out / BEST))} -o RUN")
