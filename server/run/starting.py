"""Choosing how a run finds its nodes: as a new run, from its roster, or for a replay."""

from functools import partial
from pathlib import Path

from fedpace.common.data import schema_file
from fedpace.common.errors import InputError, short_list
from fedpace.common.model.global_model import ModelMaker
from fedpace.common.protocol.handshake import Terms
from fedpace.server.nodes.enrolment import Enrolled, Enrolment
from fedpace.server.nodes.lobby import Lobby
from fedpace.server.nodes.monitor import Monitor
from fedpace.server.nodes.restoring import await_sites, from_datasets
from fedpace.server.nodes.transport import Transport
from fedpace.server.replay import History
from fedpace.server.run.checks import register
from fedpace.server.storage import roster, status
from fedpace.server.storage.run_folder import RunFolder

WITH_STATUS = "server", "cluster", "flower"


def enrol(
    run: RunFolder, transport: Transport, make_model: ModelMaker, history: History | None
) -> Enrolled:
    """Return all the run's users and their nodes, and enter them in its record."""
    record, config, runtime = run.record, run.record.config, run.record.runtime
    monitor = Monitor(partial(status.write, run.path) if runtime.on in WITH_STATUS else None)
    lobby = Lobby(transport, config.nodes, Terms.of(config, record.id), monitor)
    enrolment = Enrolment(lobby, config, make_model, run.warnings, record.lanes, record.widths)
    known, is_known = roster.read(Path(record.replay_of or run.path)), False
    if known and not history and (runtime.on == "server" or _are_remote(lobby)):
        enrolled = await_sites(enrolment, known, set(record.departed), set(runtime.without))
        is_known = True
    elif known and not known.is_plain:
        enrolled = from_datasets(enrolment, known, runtime.nodes)
    else:
        # Sites that began a run before it had a roster agreed on nothing, and must not now.
        has_schema = record.rounds_done and (run.path / schema_file.FILE_NAME).exists()
        schema = schema_file.read_schema(run.path) if has_schema else None
        enrolled = enrolment.enrol(runtime.nodes, history.users.keys() if history else None, schema)
    register(run, enrolled[0], is_known)
    return enrolled


def go_on_without(run: RunFolder, names: list[str]) -> None:
    """Enter in a server's run that those nodes have left it."""
    record, known = run.record, roster.read(run.path)
    if names and not known:
        raise InputError(
            "The run has no record of its nodes, since it has not begun or began under fedpace 0.4 "
            "or earlier. Resume it once with all of them, or start a new run."
        )
    members = [shard.name for shard in known.shards] if known else []
    for name in (name for name in names if name not in members):
        raise InputError(f"The run has no node {name!r}. It has {short_list(sorted(members))}.")
    if names and set(names) >= set(members):
        raise InputError("--without names all the run's nodes, and it cannot go on with none.")
    record.runtime.without, record.departed = names, sorted({*record.departed, *names})


def _are_remote(lobby: Lobby) -> bool:
    (first,) = lobby.wait_for(1).values()
    return not first.info.sends_digests
