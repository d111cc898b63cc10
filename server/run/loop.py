"""A run from its last checkpoint, or its start, to its end."""

from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from fedpace.common.data.schema_file import write_schema
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.global_model import ModelMaker
from fedpace.common.model.weights import layout, sha256
from fedpace.server import accounting, guarantee
from fedpace.server.algorithms.pipeline import parts_for
from fedpace.server.federation import Federation
from fedpace.server.local_training import settled
from fedpace.server.nodes.enrolment import enrol
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.nodes.transport import Transport
from fedpace.server.own_parts import check_own_parts
from fedpace.server.run.checks import pin_initial_weights, pin_own_code, register
from fedpace.server.run.divergence import diagnose
from fedpace.server.run.progress import progress
from fedpace.server.run.remarks import announce, left_out
from fedpace.server.schedules.choice import rounds_from
from fedpace.server.schedules.interface import is_over
from fedpace.server.state import ServerState
from fedpace.server.storage.events import check_available
from fedpace.server.storage.history import History
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.user_table import UserColumns


def run_to_end(run: RunFolder, transport: Transport, make_model: ModelMaker) -> None:
    federation, roster = _set_up(run, transport, make_model)
    model = federation.population.model
    state, divergence = _play(run, federation, roster, _first_state(run, federation))
    run.save_checkpoint(last=True)
    roster.post.settle()
    run.notes.add(*left_out(run, federation, state))
    run.save_model(model, state.weights)
    run.save_progress(
        state,
        status="diverged" if divergence else "complete",
        stopped=state.watch.stopped,
        privacy=accounting.spent(
            federation.config, len(federation.population.trainable), state.round
        ),
        model_sha256=sha256(model.frozen.whole(state.weights)),
        error=divergence,
    )
    if divergence:
        raise RunError(divergence)


def _set_up(
    run: RunFolder, transport: Transport, make_model: ModelMaker
) -> tuple[Federation, NodeRegistry]:
    """Writes nothing, so that a refusal leaves the folder as it was."""
    record, config = run.record, run.record.config
    pin_own_code(record)
    check_available(config)
    rules = record.wanted_rules
    parts = parts_for(config, rules.algorithm)
    replayed = History.read(Path(record.replay_of), config.rounds) if record.replay_of else None
    only = replayed.users if replayed else None
    engine, nodes = record.wanted_engine, record.runtime.nodes
    population, roster = enrol(
        transport, config, make_model, engine, run.notes, nodes, only, record.lanes
    )
    users = len(population.trainable)
    register(run, population)
    config = settled(config, population.model)
    run.notes.add(*guarantee.check(config, population, began_unchecked=rules.privacy < 2))
    run.notes.add(*guarantee.check_delta(config, users, has_begun=bool(record.rounds_done)))
    config = guarantee.with_noise(config, users, record.noise_multiplier)
    run.notes.add(*guarantee.forecast(config, users))
    run.record.privacy_rules, run.record.algorithm_rules = rules.privacy, rules.algorithm
    run.record.noise_multiplier = config.privacy.epsilon and config.privacy.noise_multiplier
    pin_initial_weights(run, population, make_model)
    federation = Federation.assemble(config, population, parts, run.user_states, replayed, rules)
    run.record.draws_by_trial = bool(federation.rules.draws_by_trial)
    run.notes.add(*check_own_parts(federation, parts, bool(record.rounds_done or replayed)))
    return federation, roster


def _first_state(run: RunFolder, federation: Federation) -> ServerState:
    model = federation.population.model
    start = ServerState(0, model.initial_weights())
    state = run.rewind(start, model.frozen, partial(_users_drawn, federation))
    if layout(state.weights) != layout(start.weights):
        raise InputError(f"The checkpoint in {run.path} does not fit the run's model.")
    write_schema(run.path, federation.population.schema)
    if not state.round:
        run.write_users(_user_table(federation, {}))
    return state


def _play(
    run: RunFolder, federation: Federation, roster: NodeRegistry, state: ServerState
) -> tuple[ServerState, str | None]:
    """Gives the last state, and why the run diverged if it did."""
    config, divergence = federation.config, None
    announce(run.record, federation)
    rounds = rounds_from(federation, state, roster, run.notes)
    with progress(config, state, federation.metric) as show:
        for state, outcome, digest, is_whole in rounds:
            row, ledger = outcome.row(state.round, digest), outcome.training.ledger
            run.notes.add(*outcome.warnings)
            if found := outcome.evaluation:
                run.record.guess, run.record.resolution = found.guess, found.resolution
            divergence = diagnose(federation, state, outcome, run.notes)
            if divergence or is_over(federation, state):
                run.write_users(_user_table(federation, found.users if found else {}))
            # A resumed run must meet the divergence again, so that round is no checkpoint.
            run.commit(ledger, row, state if is_whole and not divergence else None)
            show(row, ledger, state.clock)
            if divergence:
                break
    return state, divergence


def _users_drawn(federation: Federation, rounds: int) -> int:
    cohort, numbers = federation.config.cohort, range(1, rounds + 1)
    return sum(federation.crowd(number, 0).at_most(cohort) for number in numbers)


def _user_table(federation: Federation, scores: dict[str, dict[str, Any]]) -> UserColumns:
    population, fleet = federation.population, federation.fleet
    nodes = population.slot_of.column(lambda slot: slot.name)
    devices = fleet.devices.column(lambda device: device.name) if fleet else repeat("")
    slow = fleet.devices.column(lambda d: d.step_rate <= fleet.slow_rate) if fleet else repeat(None)
    train, test = population.census.sizes.T.tolist()
    return UserColumns(population.users, nodes, train, test, devices, slow, scores)
