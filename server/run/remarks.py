"""What a run tells of itself: how it has read its settings, and what is odd about them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedpace.common import environment
from fedpace.common.config import Config
from fedpace.common.config.fleet import GENERATED_TRACE, PHONE_BATCH_SIZE, PHONE_MODEL
from fedpace.common.console import err, note
from fedpace.common.data.user_lists import MANY_USERS
from fedpace.common.protocol.training import FEWEST_FOR_BATCHNORM
from fedpace.server.federation import Federation
from fedpace.server.local_training import uses_own_optimizer
from fedpace.server.population import Population
from fedpace.server.state import ServerState
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import NodeRecord, RunRecord
from fedpace.server.storage.tables import read_ledger
from fedpace.server.timing.base import LEFT
from fedpace.server.timing.measured import is_measured


def announce(record: RunRecord, federation: Federation) -> None:
    config, population = federation.config, federation.population
    name, users, nodes = Path(population.model_name).name, population.users, population.slots
    err.print(f"{config.algorithm}: {name}, {len(users):,} users, {len(nodes)} node(s)")
    if federation.fleet and federation.fleet.trace:
        err.print(str(federation.fleet.trace))
    if noise := record.noise_multiplier:
        privacy = config.privacy
        err.print(f"Epsilon {privacy.epsilon:g} takes secret noise of {noise:g} clips.")
    if record.personal_layers:
        err.print(f"Each user has its own {', '.join(record.personal_layers)}.")
    for text in _facts(config, population):
        note(text)


def _facts(config: Config, population: Population) -> Iterator[str]:
    if (own := population.model.optimizer) and uses_own_optimizer(config, population.model):
        yield f"Users train with the model's compiled {own.name} at a rate of {config.train.lr:g}."
    users = len(population.trainable)
    if 0 < users < config.train.clients_per_round and not config.algorithm.is_asynchronous:
        yield f"Only {users} users have training data, so each round takes them all."
    if config.privacy.noise == "secret":
        yield "The noise and the cohorts are secret, so this run cannot be replayed or repeated."
    sizes = population.sizes.values() if population.model.needs_large_batches else ()
    if small := sum(size < FEWEST_FOR_BATCHNORM for size in sizes):
        yield (
            f"{small:,} users have under {FEWEST_FOR_BATCHNORM} samples, so for them BatchNorm "
            "uses its moving statistics."
        )


def left_out(run: RunFolder, federation: Federation, state: ServerState) -> Iterator[str]:
    """Warnings about work that never came, which no score shows."""
    is_live = federation.config.algorithm.is_asynchronous and federation.is_measured
    if not (state.round and (is_live or federation.config.fleet.trace)):
        return
    ledger = read_ledger(run.path, state.round, state.ledger_rows)
    if 2 * sum(row.note == LEFT.note for row in ledger) > len(ledger):
        yield (
            "Most trips were lost, as their devices left before they were done. Plain numbers in "
            "a trace are seconds."
        )
    heard = {row.node for row in ledger}
    for slot in federation.population.slots if is_live else []:
        if slot.name not in heard:
            yield f"The node {slot.name} finished no trip, so its users taught the model nothing."


def oddities(record: RunRecord, population: Population, nodes: list[NodeRecord]) -> Iterator[str]:
    config = record.config
    if not all(slot.survey.repeatable for slot in population.slots):
        subject = "The model or the objective" if config.train.objective else "The model"
        yield (
            f"{subject} draws unseeded random numbers, so this run cannot be repeated. "
            "Give its layers a keras.random.SeedGenerator."
        )
    else:
        reference = (record.nodes or nodes)[0]
        for node in nodes:
            if node.arithmetic != reference.arithmetic:
                yield (
                    f"The arithmetic of the node {node.name} ({node.platform}) differs from that "
                    f"of {reference.name} ({reference.platform}), so replay will not be exact."
                )
    if (own := population.model.optimizer) and not uses_own_optimizer(config, population.model):
        yield (
            f"The run's keys choose {config.train.optimizer}, in place of the model's compiled "
            f"{own.name}. Add train.optimizer=compiled to keep that at another rate."
        )
    if (config.train.lanes or 1) > population.lanes:
        yield "Padding a batch would change what this model learns, so users train one at a time."
    if record.has_superseded_algorithm:
        yield "The run keeps to an earlier release's adaptive mu or FedNova, unlike a new one."
    if record.versions != environment.versions():
        yield (f"The run was continued with other versions: {environment.versions()}.")
    if not record.replay_of:
        yield from _schedule_oddities(config, population)
    yield from _evaluation_oddities(record, population)
    privacy = config.privacy
    if privacy.noise == "seeded" and (privacy.noise_multiplier or privacy.epsilon):
        yield "The noise follows from the seed in run.json, so this run has no privacy guarantee."
    if config.stragglers.share and config.stragglers.unit == "epoch" and config.train.epochs == 1:
        yield ('With one epoch and stragglers.unit = "epoch", stragglers do no work at all.')


def _evaluation_oddities(record: RunRecord, population: Population) -> Iterator[str]:
    tested, wanted = np.count_nonzero(population.census.sizes[:, 1]), record.config.eval.users
    if wanted and wanted > tested:
        yield f"Only {tested:,} users have test data, so eval.users is in effect that."
    if not (wanted or record.replay_of) and tested > MANY_USERS:
        yield f"Each evaluation scores all {tested:,} users. eval.users=1000 would take a sample."


def _schedule_oddities(config: Config, population: Population) -> Iterator[str]:
    train, users = config.train, len(population.trainable)
    if config.algorithm.baseline == "central":
        if config.fleet.members or config.stragglers.share or config.stragglers.deadline:
            yield "central trains in one place, so no fleet, straggler or deadline slows it."
        return
    workers = sum(slot.hello.workers for slot in population.slots)
    if is_measured(config, population) and workers < min(users, train.concurrency or 0):
        yield f"The nodes can train only {workers} at once, so train.concurrency is in effect that."
    elif 0 < users < (train.concurrency or 0):
        yield f"Only {users} users have training data, so train.concurrency is in effect that."
    if config.algorithm.schedule == "fedasync" and train.clients_per_round > 1:
        yield (
            f"FedAsync here steps once for every {train.clients_per_round} arrivals. For the "
            "paper's, set train.clients_per_round=1."
        )
    measured_on = PHONE_MODEL, PHONE_BATCH_SIZE
    if config.fleet.name and (population.model_name, train.batch_size) != measured_on:
        yield (
            f"The phones' speeds were measured on {PHONE_MODEL} at batch size "
            f"{PHONE_BATCH_SIZE}, and a step here is given the same time."
        )
    if config.fleet.trace == GENERATED_TRACE:
        yield "The day-and-night trace is generated. It was not measured on any devices."
    if config.selection.name == "oort" and population.model.has_custom_loss:
        yield "Oort needs each sample's loss, so it goes by the task's usual loss, not the model's."
