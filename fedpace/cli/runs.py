"""The commands that train on this machine."""

import itertools
import os
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from fedpace.cli.options import Arguments, Out, Run, SlowNodes, StepRate
from fedpace.common.config import settings
from fedpace.common.console import err
from fedpace.common.console import out as console
from fedpace.common.errors import InputError, RunError
from fedpace.runs import summary
from fedpace.runs.resuming import adopt, with_changes
from fedpace.runtimes.credentials import FOLDER_VARIABLE
from fedpace.runtimes.limits import NODE_LIMIT
from fedpace.runtimes.protection import check_no_weaker, server_runtime
from fedpace.server.storage.events import log_finished
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime

DEFAULT_NODES = 4


class On(StrEnum):
    local = "local"
    cluster = "cluster"
    simulation = "simulation"


def demo(
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Default: a new folder runs/demo-N.")
    ] = None,
) -> None:
    """Compare FedAvg and FedProx on four real nodes, two of them slow."""
    from fedpace.runs.demo import run_demo

    numbered = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    run_demo(out or next(path for path in numbered if not path.exists()))


def run(
    out: Out,
    arguments: Arguments = None,
    on: Annotated[
        On,
        typer.Option(
            metavar="RUNTIME", help="What carries the messages: local, cluster or simulation."
        ),
    ] = On.local,
    nodes: Annotated[
        int | None,
        typer.Option(min=1, max=NODE_LIMIT, help="For cluster and simulation. Default: 4."),
    ] = None,
    slow_nodes: SlowNodes = 0,
    step_rate: StepRate = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="For local. Default: one for each core.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="For simulation: an existing Ray cluster's HOST:PORT.")
    ] = None,
) -> None:
    """Train one experiment."""
    config = settings.to_config(settings.from_arguments(arguments or []))
    for flag, given, places in (
        ("--nodes", nodes, [On.cluster, On.simulation]),
        ("--slow-nodes", slow_nodes, [On.cluster]),
        ("--step-rate", step_rate, [On.cluster]),
        ("--threads", threads, [On.local]),
        ("--ray-address", ray_address, [On.simulation]),
    ):
        if given and on not in places:
            raise InputError(f"{flag} needs --on {' or '.join(places)}.")
    nodes = nodes or (1 if on == On.local else DEFAULT_NODES)
    if bool(slow_nodes) != bool(step_rate):
        raise InputError("--slow-nodes and --step-rate go together. Give both or neither.")
    if slow_nodes > nodes:
        raise InputError(f"--slow-nodes {slow_nodes} is more than the {nodes} nodes.")
    if on == On.simulation:
        ray_address = ray_address or os.environ.get("RAY_ADDRESS")
    runtime = Runtime(
        on=on.value,
        nodes=nodes,
        threads=threads,
        slow_nodes=slow_nodes,
        step_rate=step_rate,
        ray_address=ray_address,
    )
    finish(RunFolder(out, RunRecord(config=config, runtime=runtime)))


def resume(
    run: Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as rounds=500, to take it further."),
    ] = None,
    data: Annotated[Path | None, typer.Option(help="The run's dataset, if it has moved.")] = None,
    credentials: Annotated[
        Path | None, typer.Option(help="For a server's run: other credentials than it had.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="For a server's run: go on without its protection.")
    ] = False,
) -> None:
    """Continue a run from its last checkpoint, or take a finished one further."""
    changes = settings.from_words(overrides or [])
    changes |= {"data.path": str(data.resolve())} if data else {}
    folder = RunFolder(run)
    record = folder.record
    if changes:
        adopt(record, with_changes(record, changes))
    if record.finished:
        if record.config.log.tensorboard:
            log_finished(run, record)
        console.print(f"The run is {record.status}, so there is nothing to resume.")
        summary.announce(run)
        return
    before = record.runtime
    if before.on == "server" and before.listen:
        given = credentials or os.environ.get(FOLDER_VARIABLE)
        secrets = str(Path(given).resolve()) if given else None if insecure else before.credentials
        is_open = insecure or (before.insecure and not secrets)
        record.runtime = server_runtime(before.nodes, before.listen, secrets, is_open)
        check_no_weaker(before, record.runtime, insecure)
    elif credentials or insecure:
        raise InputError("--credentials and --insecure are for a run of `fedpace server`.")
    elif before.on == "flower":
        record.runtime = Runtime()
    finish(folder)


def replay(
    run: Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as algorithm.partial_work=drop."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help="The run's dataset, if it is elsewhere.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="Keep the replay in this folder.")
    ] = None,
) -> None:
    """Run a ledger again in one process: exactly, or with another algorithm."""
    err.print(f"Replaying {run}. Loading the libraries takes a few seconds.")
    from fedpace.runs import launch
    from fedpace.runs.replay import prepare_replay

    changes = settings.from_words(overrides or [])
    changes |= {"data.path": str(data.resolve())} if data else {}
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        again = prepare_replay(run, changes, out or Path(scratch))
        launch.finish(again.run)
        rounds, differs = again.run.record.rounds_done, again.first_difference()
        summary.show({"run": summary.facts(run, rounds), "replay": summary.facts(again.run.path)})
    if differs is None:
        console.print(
            f"The replay is exact: all {rounds} rounds match, with model_sha256 "
            f"{again.run.record.model_sha256}."
        )
    elif again.changes:
        console.print(
            f"With the same stragglers and another {', '.join(again.changes)}, the model first "
            f"differs in round {differs}."
        )
    else:
        raise RunError(
            f"The replay first differs in round {differs}. Exact replay needs the CPU type and "
            "the library versions that run.json names, and an unedited ledger."
        )


def finish(folder: RunFolder) -> None:
    from fedpace.runs import launch

    launch.finish(folder, f"Starting in {folder.path}. Loading the libraries takes a few seconds.")
    summary.announce(folder.path)
