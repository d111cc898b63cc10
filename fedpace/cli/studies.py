"""The commands that run a study and write a report."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from click.core import ParameterSource

from fedpace.cli.options import (
    CredentialsFolder,
    Insecure,
    Jobs,
    Listen,
    Out,
    RayAddress,
    overrides,
)
from fedpace.common.console import err
from fedpace.common.console import out as console
from fedpace.common.errors import InputError, RunError
from fedpace.runtimes import address
from fedpace.runtimes.limits import NODE_LIMIT


def study(
    context: typer.Context,
    file: Annotated[
        str,
        typer.Argument(metavar="STUDY.toml|NAME", help="A study file, or a shipped study's name."),
    ],
    out: Out,
    words: Annotated[
        list[str] | None,
        overrides("Settings that override the file's. KEY=A,B sets a grid axis or a sweep."),
    ] = None,
    jobs: Jobs = None,
    ray_address: RayAddress = None,
    nodes: Annotated[
        int | None,
        typer.Option(
            min=1, max=NODE_LIMIT, help="Train at so many sites, as `fedpace server` does."
        ),
    ] = None,
    listen: Listen = address.DEFAULT,
    credentials: CredentialsFolder = None,
    insecure: Insecure = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the study and list its runs, without training.")
    ] = False,
) -> None:
    """Run a grid of experiments over several seeds, and report which arm is best."""
    from fedpace.runs.pools import pool_for
    from fedpace.runs.starts import InitialWeights
    from fedpace.runtimes.protection import server_runtime
    from fedpace.studies import runner
    from fedpace.studies.design import Design
    from fedpace.studies.overrides import from_words
    from fedpace.studies.plan import Plan

    flags = ("listen", "credentials", "insecure") if nodes is None else ("jobs", "ray_address")
    for name in flags:
        if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            cause = "needs" if nodes is None else "cannot go with"
            raise InputError(f"--{name.replace('_', '-')} {cause} --nodes.")
    at_sites = server_runtime(nodes, listen, credentials, insecure) if nodes else None
    with pool_for(jobs, ray_address, at_sites) as pool:
        changes = from_words(words or [])
        make_plan = partial(Plan, Design.read(file), changes, out, InitialWeights(pool))
        if dry_run:
            plan = make_plan()
            runner.check_data(plan, list(plan.configs), pool)
            for run in plan.record.runs:
                console.print(f"{plan.status(run.folder):<12}{run.title}  ({run.folder})")
            console.print(" ".join([runner.work_left(plan), *plan.left_out]))
            return
        try:
            plan = runner.run_study(make_plan, pool)
        except KeyboardInterrupt:
            err.print("Interrupted. The same command continues the study.")
            raise
    report(out)
    for text in plan.left_out:
        console.print(text)
    if failed := plan.unfinished():
        raise RunError(f"{len(failed)} run(s) failed. The same command tries them again.")


def report(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a study's.")],
) -> None:
    """Write report.html, summary.csv, tables and figures into a run's or a study's folder."""
    from fedpace.advice import record as advice_record
    from fedpace.report import terminal
    from fedpace.report.files import PAGE, write_report
    from fedpace.studies.analysis import Analysis

    if (folder / advice_record.FILE_NAME).exists():
        raise InputError(
            f"{folder} holds advice, whose report `fedpace advise` writes as {folder / PAGE}."
        )
    analysis = Analysis.read(folder)
    terminal.show(analysis)
    console.print(f"The report is {write_report(analysis)}")
