"""The commands that train one run on this machine."""

import itertools
import os
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedpace.cli.options import (
    Arguments,
    MovedData,
    Out,
    Run,
    SlowNodes,
    StatusPage,
    StepRate,
    overrides,
)
from fedpace.common.console import err, one_line
from fedpace.common.console import out as console
from fedpace.common.errors import InputError, RunError
from fedpace.runtimes.credentials import FOLDER_VARIABLE
from fedpace.runtimes.limits import DEFAULT_NODES, NODE_LIMIT

if TYPE_CHECKING:
    from fedpace.common.config.settings import Settings
    from fedpace.server.storage.run_folder import RunFolder


class On(StrEnum):
    """The values of --on."""

    local = "local"
    cluster = "cluster"
    simulation = "simulation"


def demo(
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", help="The folder to write. Default: a new runs/demo-N."),
    ] = None,
) -> None:
    """Compare FedAvg and FedProx on four node processes, two of them slow."""
    from fedpace.demo import run_demo

    numbered = (Path("runs", f"demo-{n}") for n in itertools.count(1))
    run_demo(out or next(path for path in numbered if not path.exists()))


def run(
    out: Out,
    arguments: Arguments = None,
    on: Annotated[
        On,
        typer.Option(
            metavar="RUNTIME",
            help="Where to train: local (this process), cluster (a process for each node) or "
            "simulation (Flower on Ray).",
        ),
    ] = On.local,
    nodes: Annotated[
        int | None,
        typer.Option(
            min=1, max=NODE_LIMIT, help="How many nodes, on cluster or simulation. Default: 4."
        ),
    ] = None,
    slow_nodes: SlowNodes = 0,
    step_rate: StepRate = None,
    threads: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, help="How many threads, on local. Default: one for each core."
        ),
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(help="The HOST:PORT of an existing Ray cluster, on simulation.")
    ] = None,
) -> None:
    """Train one experiment, and write its model and tables to a run folder."""
    from fedpace.common.config import settings
    from fedpace.server.storage.run_folder import RunFolder
    from fedpace.server.storage.run_record import RunRecord, Runtime

    config = settings.to_config(settings.from_arguments(arguments or []))
    for flag, given, runtimes in (
        ("--nodes", nodes, [On.cluster, On.simulation]),
        ("--slow-nodes", slow_nodes, [On.cluster]),
        ("--step-rate", step_rate, [On.cluster]),
        ("--threads", threads, [On.local]),
        ("--ray-address", ray_address, [On.simulation]),
    ):
        if given and on not in runtimes:
            raise InputError(f"{flag} needs --on {' or '.join(runtimes)}.")
    nodes = nodes or (1 if on == On.local else DEFAULT_NODES)
    if bool(slow_nodes) != bool(step_rate):
        raise InputError("--slow-nodes and --step-rate go together. Give both or neither.")
    if slow_nodes > nodes:
        raise InputError(f"--slow-nodes {slow_nodes} is more than the {nodes} nodes. Lower it.")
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
    words: Annotated[list[str] | None, overrides("Settings to change, such as rounds=500.")] = None,
    data: MovedData = None,
    credentials: Annotated[
        Path | None, typer.Option(help="For a server's run: a new credentials folder.")
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option("--insecure", help="For a server's run: allow it to lose TLS or its token."),
    ] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="For a server's run: a site to go on without. Repeat for several."
        ),
    ] = None,
    status_page: StatusPage = None,
) -> None:
    """Continue a run from its last checkpoint, or extend a finished one to more rounds."""
    from fedpace.runs import summary
    from fedpace.runtimes.protection import check_no_weaker, server_runtime
    from fedpace.server.run.resuming import adopt, with_changes
    from fedpace.server.storage.events import log_finished
    from fedpace.server.storage.run_folder import RunFolder
    from fedpace.server.storage.run_record import Runtime

    changes = _changes(words, data)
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
        from fedpace.server.run.starting import go_on_without

        given = credentials or os.environ.get(FOLDER_VARIABLE)
        secrets = given or (None if insecure else before.credentials)
        is_open = insecure or (before.insecure and not secrets)
        record.runtime = server_runtime(
            before.nodes, before.listen, secrets, is_open, status_page or before.status_page
        )
        check_no_weaker(before, record.runtime, insecure)
        go_on_without(folder, without or [])
    elif credentials or insecure or without or status_page:
        raise InputError(
            "--credentials, --insecure, --without and --status-page are for a server's run."
        )
    elif before.on == "flower":
        record.runtime = Runtime()
    finish(folder)


def replay(
    run: Run,
    words: Annotated[
        list[str] | None, overrides("Settings to change, such as algorithm.partial_work=drop.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]PATH",
            help="The run's dataset, if it has moved. For a run at several sites, give each one's.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="A folder in which to keep the replay.")
    ] = None,
) -> None:
    """Repeat a run with the stragglers that its ledger records, exactly or with other settings."""
    from fedpace.runs import summary

    err.print(f"Replaying {run}. Loading the libraries takes a few seconds.")
    from fedpace.runs import launch
    from fedpace.runs.replay import prepare_replay

    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        datasets = list(map(_named_dataset, data or []))
        changes = _changes(words, Path(datasets[0][1]) if datasets else None)
        replayed = prepare_replay(run, changes, out or Path(scratch), datasets)
        launch.finish(replayed.run)
        rounds, first_difference = replayed.run.record.rounds_done, replayed.first_difference()
        summary.show(
            {"run": summary.facts(run, rounds), "replay": summary.facts(replayed.run.path)}
        )
    if first_difference is None:
        console.print(
            f"The replay is exact: all {rounds} rounds match, with model_sha256 "
            f"{replayed.run.record.model_sha256}."
        )
    elif replayed.changes:
        console.print(
            f"With the same stragglers and another {', '.join(replayed.changes)}, the model first "
            f"differs in round {first_difference}."
        )
    elif replayed.began_earlier:
        console.print(
            f"The replay first differs in round {first_difference}. An earlier release began the "
            "run, and a replay follows today's rules and numerics."
        )
    else:
        raise RunError(
            f"The replay first differs in round {first_difference}. Exact replay needs the CPU "
            "type and the library versions that run.json names, and an unedited ledger. A custom "
            "part must also pass `fedpace check`."
        )


def check(
    part: Annotated[str, typer.Argument(help="The part, as FILE.py:Class.")],
    words: Annotated[
        list[str] | None, overrides("Settings for its runs, such as algorithm.options.alpha=0.1.")
    ] = None,
) -> None:
    """Check that a custom part gives runs that repeat, resume and replay to the same bytes."""
    from fedpace.common.config import settings

    err.print(f"Checking {part}. Loading the libraries takes a few seconds.")
    from fedpace.conformance import check_part

    for line in check_part(part, settings.from_words(words or [])):
        console.print(line)


def _named_dataset(word: str) -> tuple[str, str]:
    name, equals, path = word.partition("=")
    if not equals or Path(word).exists():
        name, path = Path(word).resolve().name, word
    return one_line(name)[:200] or "local", str(Path(path).resolve())


def _changes(words: list[str] | None, data: Path | None) -> "Settings":
    from fedpace.common.config import settings

    return settings.from_words(words or []) | ({"data.path": str(data.resolve())} if data else {})


def finish(folder: "RunFolder") -> None:
    """Train a run to its end, and print its summary."""
    from fedpace.report.status_page import OFF, serving
    from fedpace.runs import launch, summary

    runtime = folder.record.runtime
    page = serving(runtime.status_page if runtime.on == "server" else OFF, folder.path)
    greeting = f"Starting in {folder.path}. Loading the libraries takes a few seconds."
    launch.finish(folder, greeting, page)
    summary.announce(folder.path)
