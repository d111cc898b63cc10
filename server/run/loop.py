"""A run from its last checkpoint, or its start, to its end."""

from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from fedpace.common.data.schema_file import write_schema
from fedpace.common.errors import RunError
from fedpace.common.model.global_model import BuildOptions, GlobalModel, ModelMaker
from fedpace.common.model.weights import Weights, sha256
from fedpace.server import assembly
from fedpace.server.federation import Federation
from fedpace.server.needs import Plugins
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.nodes.transport import Transport
from fedpace.server.population import Population
from fedpace.server.privacy.checks import check_leaks, public_schema
from fedpace.server.privacy.guarantees import Guarantee, guarantee_for
from fedpace.server.privacy.noisy_sum import without_buffers
from fedpace.server.replay import History
from fedpace.server.rounds.statistics import model_at, statistics_users
from fedpace.server.run import diagnostics, membership
from fedpace.server.run.checks import (
    allow_corrections,
    pin_custom_code,
    pin_initial_weights,
    register,
)
from fedpace.server.run.handover import Handover
from fedpace.server.run.progress import progress
from fedpace.server.run.starting import enrol
from fedpace.server.schedules.base import Schedule
from fedpace.server.state import ServerState
from fedpace.server.storage import publishing, roster
from fedpace.server.storage.events import check_available
from fedpace.server.storage.roster import Roster
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.user_table import UserColumns
from fedpace.server.timing.fleet import FleetModel


class Assembled(NamedTuple):
    """A run's parts, for the users that it has in some rounds."""

    federation: Federation
    schedule: Schedule
    guarantee: Guarantee | None


def run_to_end(run: RunFolder, transport: Transport, make_model: ModelMaker) -> None:
    """Run the rounds that are left, and save the model and how the run ended."""
    has_trained, replay_of = run.record.has_trained, run.record.replay_of

    def make(options: BuildOptions) -> GlobalModel:
        return make_model(replace(options, has_trained=has_trained))

    # Nothing is written until all is checked, so that a refusal leaves the folder as it was.
    allow_corrections(run)
    pin_custom_code(run.record)
    check_available(run.record.config)
    plugins = assembly.load(run.record.config, is_replay=bool(replay_of))
    history = History.read(Path(replay_of), run.record.config.rounds) if replay_of else None
    everyone, nodes = enrol(run, transport, make, history)
    run.warnings.add(*check_leaks(run.record.config, everyone, run.record.privacy_unverified))
    pin_initial_weights(run, everyone, make)
    assembled = _assemble(run, everyone, nodes, history, plugins)
    diagnostics.announce(run.record, assembled.federation)
    while True:
        state = _begin(run, everyone, assembled.federation)
        before, members = (everyone.in_round(number) for number in (state.round, state.round + 1))
        if members is not assembled.federation.population:
            assembled = _assemble(run, members, nodes, history)
        if everyone.is_remote:
            nodes.gate = partial(membership.why_closed, run.record.config, everyone)
        state = membership.carried_over(state, run.record.config, before, members)
        state, divergence = _run_rounds(run, everyone, assembled, state)
        run.save_checkpoint(last=True)
        if divergence or assembled.schedule.is_over(state):
            return _end(run, assembled, state, divergence)
        # The users change, and the run goes on from its checkpoint as a resumed one would.
        nodes.drain()
        everyone = everyone.with_shards(nodes.admit_arrivals(state.round + 1))
        register(run, everyone, is_known=True)


def _assemble(
    run: RunFolder,
    population: Population,
    nodes: NodeRegistry,
    history: History | None,
    plugins: Plugins | None = None,
) -> Assembled:
    record, config = run.record, run.record.config
    plugins = plugins or assembly.load(config, is_replay=bool(history))
    if guarantee := guarantee_for(config, population.sizes, record.calibration):
        run.warnings.add(*guarantee.warnings(has_started=bool(record.rounds_done)))
        record.calibration = guarantee.calibration
        if config.privacy.epsilon and config.privacy.protects_users:
            record.noise_multiplier = guarantee.calibration.noise_multiplier
    parts, schedule = assembly.assemble(
        config, plugins, population, nodes, run.home, guarantee, history
    )
    has_started = bool(record.rounds_done or history)
    run.warnings.add(*assembly.check_custom_code(parts, plugins, has_started))
    return Assembled(parts.federation, schedule, guarantee)


def _begin(run: RunFolder, everyone: Population, federation: Federation) -> ServerState:
    """Return the state from which the run goes on, and write down who takes part."""
    members = Roster(everyone.shards, everyone.schema, everyone.labels)
    if everyone.is_remote or not members.is_plain:
        roster.write(run.path, members)
    state = run.rewind(everyone.model, everyone.keeps_state)
    write_schema(run.path, everyone.schema)
    if not state.round or everyone.shards[-1].first_round > state.round:
        run.write_users(_user_table(everyone, federation.fleet, {}))
    return state


def _end(run: RunFolder, assembled: Assembled, state: ServerState, divergence: str | None) -> None:
    federation, _, guarantee = assembled
    population, models = federation.population, _final_models(run, federation, state)
    weights = models[width := max(models)]
    federation.nodes.drain()
    run.warnings.add(*diagnostics.missing_updates(run, federation, state))
    run.save_models(population.model, models)
    if population.is_remote and not divergence:
        # Before the run counts as complete, so that a crash here can be resumed.
        Handover(run, federation, replace(state, weights=weights), width).run()
    federation.nodes.dispatcher.publish_status()
    spent = guarantee.spent(state, run.record.redrawn_rounds or 0) if guarantee else None
    if spent and not divergence:
        file = population.model.file_name
        publishing.write(run.path, run.record, spent, file, public_schema(population))
    run.save_progress(
        state,
        status="diverged" if divergence else "complete",
        stopped=state.stopping.stopped,
        privacy=spent,
        model_sha256=sha256(population.model.frozen.full(weights)),
        width=width,
        error=divergence,
    )
    if divergence:
        raise RunError(divergence)


def _run_rounds(
    run: RunFolder, everyone: Population, assembled: Assembled, state: ServerState
) -> tuple[ServerState, str | None]:
    """Run until the end or until a site joins. Return the state, and why the run diverged if so."""
    federation, schedule, _ = assembled
    joins = {shard.first_round for shard in everyone.shards}
    with progress(federation.config, state, federation.metric) as show:
        for state, result, digest, is_checkpoint in schedule.rounds(state, run.journal):  # noqa: B020
            row, scores = result.row(state.round, digest), result.evaluation
            run.warnings.add(*result.warnings, *(scores.warnings if scores else []))
            if scores:
                run.record.guess, run.record.resolution = scores.baseline, scores.resolution
            divergence = diagnostics.divergence(federation, state, result, run.warnings)
            if divergence or schedule.is_over(state):
                run.write_users(
                    _user_table(everyone, federation.fleet, scores.users if scores else {})
                )
            # The buffers of correlated noise would reveal it, and no later round needs them.
            kept = without_buffers(state) if schedule.is_over(state) else state
            # A resumed run must meet the divergence again, so that round is no checkpoint.
            run.commit(result.ledger, row, kept if is_checkpoint and not divergence else None)
            show(row, result.ledger, state.clock)
            if divergence:
                return state, divergence
            if is_checkpoint and (federation.nodes.arrivals or state.round + 1 in joins):
                break
    return state, None


def _final_models(
    run: RunFolder, federation: Federation, state: ServerState
) -> dict[float, Weights]:
    """Return the weights to save, by their widths."""
    if not federation.submodels:
        return {1: state.weights}
    record, users = run.record, statistics_users(federation, state)
    # A replay leaves out the users whose nodes were away at the end of its run.
    record.statistics_users = users = (record.replay_of and record.statistics_users) or users
    return {
        width: federation.nodes.run(model_at(federation, state, width, users))
        for width in federation.submodels.scored(state)
    }


def _user_table(
    population: Population, fleet: FleetModel | None, scores: dict[str, dict[str, Any]]
) -> UserColumns:
    nodes = population.shard_of.column(lambda shard: shard.name)
    devices = fleet.devices.column(lambda device: device.name) if fleet else repeat("")
    slow = fleet.devices.column(lambda d: d.step_rate <= fleet.slow_rate) if fleet else repeat(None)
    train, test = population.stats.sizes.T.tolist()
    return UserColumns(population.users, nodes, train, test, devices, slow, scores)
