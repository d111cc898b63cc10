"""A run from its last checkpoint, or its start, to its end."""

from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any

from fedpace.common.data.schema_file import write_schema
from fedpace.common.errors import RunError
from fedpace.common.model.global_model import ModelMaker
from fedpace.common.model.weights import Weights, sha256
from fedpace.server import assembly
from fedpace.server.federation import Federation
from fedpace.server.local_training import settled
from fedpace.server.nodes.enrolment import enrol
from fedpace.server.nodes.transport import Transport
from fedpace.server.privacy.checks import check_leaks
from fedpace.server.privacy.guarantees import Guarantee, guarantee_for
from fedpace.server.privacy.noisy_sum import without_buffers
from fedpace.server.replay import History
from fedpace.server.rounds.round import Parts
from fedpace.server.rounds.statistics import model_at, statistics_users
from fedpace.server.run import diagnostics
from fedpace.server.run.checks import (
    allow_corrections,
    pin_custom_code,
    pin_initial_weights,
    register,
)
from fedpace.server.run.progress import progress
from fedpace.server.schedules.base import Schedule
from fedpace.server.state import ServerState
from fedpace.server.storage import publishing
from fedpace.server.storage.events import check_available
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.user_table import UserColumns


def run_to_end(run: RunFolder, transport: Transport, make_model: ModelMaker) -> None:
    """Run the rounds that are left, and save the model and how the run ended."""
    has_trained = run.record.has_trained
    parts, schedule, guarantee = _set_up(
        run, transport, lambda options: make_model(replace(options, has_trained=has_trained))
    )
    federation, population = parts.federation, parts.federation.population
    state = run.rewind(population.model, population.keeps_state)
    write_schema(run.path, population.schema)
    if not state.round:
        run.write_users(_user_table(federation, {}))
    state, divergence = _run_rounds(run, federation, schedule, state)
    run.save_checkpoint(last=True)
    models = _final_models(run, federation, state)
    federation.nodes.drain()
    run.warnings.add(*diagnostics.missing_updates(run, federation, state))
    run.save_models(population.model, models)
    spent = guarantee.spent(state, run.record.redrawn_rounds or 0) if guarantee else None
    if spent and not divergence:
        publishing.write(run.path, run.record, spent, population.model.file_name)
    run.save_progress(
        state,
        status="diverged" if divergence else "complete",
        stopped=state.stopping.stopped,
        privacy=spent,
        model_sha256=sha256(population.model.frozen.full(models[max(models)])),
        width=max(models),
        error=divergence,
    )
    if divergence:
        raise RunError(divergence)


def _set_up(
    run: RunFolder, transport: Transport, make_model: ModelMaker
) -> tuple[Parts, Schedule, Guarantee | None]:
    """Check everything and write nothing, so that a refusal leaves the folder as it was."""
    record, config, warnings = run.record, run.record.config, run.warnings
    allow_corrections(run)
    pin_custom_code(record)
    check_available(config)
    plugins = assembly.load(config, is_replay=bool(record.replay_of))
    history = History.read(Path(record.replay_of), config.rounds) if record.replay_of else None
    only, expected = history.users if history else None, record.runtime.nodes
    population, nodes = enrol(
        transport, config, make_model, warnings, expected, only, record.lanes, record.widths
    )
    register(run, population)
    config = settled(config, population.model)
    warnings.add(*check_leaks(config, population, record.privacy_unverified))
    if guarantee := guarantee_for(config, population.sizes, record.calibration):
        warnings.add(*guarantee.warnings(has_started=bool(record.rounds_done)))
        run.record.calibration = guarantee.calibration
        if config.privacy.epsilon and config.privacy.protects_users:
            run.record.noise_multiplier = guarantee.calibration.noise_multiplier
    pin_initial_weights(run, population, make_model)
    parts, schedule = assembly.assemble(
        config, plugins, population, nodes, run.home, guarantee, history
    )
    warnings.add(*assembly.check_custom_code(parts, plugins, bool(record.rounds_done or history)))
    return parts, schedule, guarantee


def _run_rounds(
    run: RunFolder, federation: Federation, schedule: Schedule, state: ServerState
) -> tuple[ServerState, str | None]:
    """Return the last state, and why the run diverged if it did."""
    diagnostics.announce(run.record, federation)
    with progress(federation.config, state, federation.metric) as show:
        for state, result, digest, is_checkpoint in schedule.rounds(state, run.journal):  # noqa: B020
            row, scores = result.row(state.round, digest), result.evaluation
            run.warnings.add(*result.warnings, *(scores.warnings if scores else []))
            if scores:
                run.record.guess, run.record.resolution = scores.baseline, scores.resolution
            divergence = diagnostics.divergence(federation, state, result, run.warnings)
            if divergence or schedule.is_over(state):
                run.write_users(_user_table(federation, scores.users if scores else {}))
            # The buffers of correlated noise would reveal it, and no later round needs them.
            kept = without_buffers(state) if schedule.is_over(state) else state
            # A resumed run must meet the divergence again, so that round is no checkpoint.
            run.commit(result.ledger, row, kept if is_checkpoint and not divergence else None)
            show(row, result.ledger, state.clock)
            if divergence:
                return state, divergence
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


def _user_table(federation: Federation, scores: dict[str, dict[str, Any]]) -> UserColumns:
    population, fleet = federation.population, federation.fleet
    nodes = population.shard_of.column(lambda shard: shard.name)
    devices = fleet.devices.column(lambda device: device.name) if fleet else repeat("")
    slow = fleet.devices.column(lambda d: d.step_rate <= fleet.slow_rate) if fleet else repeat(None)
    train, test = population.stats.sizes.T.tolist()
    return UserColumns(population.users, nodes, train, test, devices, slow, scores)
