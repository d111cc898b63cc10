"""What a run tells its user: how it read its settings, what is odd about them, and divergence."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedpace.common import environment
from fedpace.common.config import Config
from fedpace.common.config.fleet import GENERATED_TRACE, PHONE_BATCH_SIZE, PHONE_MODEL
from fedpace.common.console import WarningLog, err, note
from fedpace.common.data.user_lists import MANY_USERS
from fedpace.common.errors import RunError
from fedpace.common.model.weights import all_finite
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.training import FEWEST_FOR_BATCHNORM
from fedpace.server.aggregation.codecs import NOT_FINITE
from fedpace.server.assembly import has_wall_clock
from fedpace.server.federation import Federation
from fedpace.server.ledger import RoundResult
from fedpace.server.local_training import uses_compiled_optimizer
from fedpace.server.population import Population
from fedpace.server.state import ServerState
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import NodeRecord, RunRecord
from fedpace.server.storage.tables import read_ledger
from fedpace.server.trips import LEFT

# A test loss this many times the baseline's is worth a warning.
SUSPECT_LOSS = 100


def announce(record: RunRecord, federation: Federation) -> None:
    """Print what is about to run."""
    config, population = federation.config, federation.population
    name, users, nodes = Path(population.model_name).name, population.users, population.shards
    err.print(f"{config.algorithm}: {name}, {len(users):,} users, {len(nodes)} node(s)")
    if federation.fleet and federation.fleet.trace:
        err.print(str(federation.fleet.trace))
    if noise := record.noise_multiplier:
        privacy = config.privacy
        err.print(f"Epsilon {privacy.epsilon:g} needs a noise multiplier of {noise:g}.")
    if config.privacy.epsilon and record.calibration and (sites := record.calibration.sites):
        low, high = (pick(s.noise_multiplier for s in sites.values()) for pick in (min, max))
        span = f"{low:g}" + f" to {high:g}" * (low < high)
        err.print(f"Epsilon {config.privacy.epsilon:g} needs noise multipliers of {span}.")
    if config.train.part:
        err.print(f"Each trip passes through the client part {Path(config.train.part).name}.")
    if submodels := federation.submodels:
        size = submodels.structure.size
        shares = ", ".join(f"{w:g} ({size(w) / size(1):.1%})" for w in submodels.costs)
        err.print(
            f"The sub-model rule is {config.submodel.rule}. Widths and shares of the weights: "
            f"{shares}."
        )
        if whole := submodels.structure.whole_layers:
            names = ", ".join(whole[:5]) + f" and {len(whole) - 5} more" * (len(whole) > 5)
            note(f"These layers stay whole, with the channels that they take: {names}.")
    if record.personal_layers:
        err.print(f"Each user has its own {', '.join(record.personal_layers)}.")
    for text in _notes(config, population):
        note(text)


def _notes(config: Config, population: Population) -> Iterator[str]:
    if (compiled := population.model.optimizer) and uses_compiled_optimizer(
        config, population.model
    ):
        yield (
            f"Users train with the model's compiled {compiled.name} at a rate of "
            f"{config.train.lr:g}."
        )
    users = len(population.trainable)
    if 0 < users < config.train.clients_per_round and not config.algorithm.is_asynchronous:
        yield f"Only {users} users have training data, so each round takes them all."
    if config.submodel.is_on and not (population.widths or config.submodel.width):
        yield "No device has a width below 1, so all train the whole model. See submodel.width."
    if any(device.width < 1 for device in config.fleet.devices) and not config.submodel.is_on:
        yield (
            "The devices' widths apply under algorithm.name=heterofl. Here all train the whole "
            "model."
        )
    if config.privacy.noise == "secret":
        yield "The noise is secret, so this run cannot be replayed or repeated."
    sizes = population.sizes.values() if population.model.needs_large_batches else ()
    if small := sum(size < FEWEST_FOR_BATCHNORM for size in sizes):
        yield (
            f"{small:,} users have under {FEWEST_FOR_BATCHNORM} samples, so for them BatchNorm "
            "uses its moving statistics."
        )


def missing_updates(run: RunFolder, federation: Federation, state: ServerState) -> Iterator[str]:
    """Yield warnings about updates that never came, which no score shows."""
    is_live = federation.config.algorithm.is_asynchronous and not run.record.replay_of
    is_live = is_live and has_wall_clock(federation.config, federation.population)
    if not (state.round and (is_live or federation.config.fleet.trace)):
        return
    ledger = read_ledger(run.path, state.round, state.ledger_rows)
    if 2 * sum(row.note == LEFT.note for row in ledger) > len(ledger):
        yield (
            "Most trips were lost, as their devices left before they were done. Plain numbers in "
            "a trace are seconds."
        )
    heard = {row.node for row in ledger}
    for shard in federation.population.shards if is_live else []:
        if shard.name not in heard:
            yield (
                f"The node {shard.name} finished no trip, so the model has learnt nothing from its "
                "users."
            )


def setup_warnings(
    record: RunRecord, population: Population, nodes: list[NodeRecord]
) -> Iterator[str]:
    """Yield warnings about the settings, given these nodes and their data."""
    config = record.config
    if not all(shard.setup.repeatable for shard in population.shards):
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
                    f"The numerics of the node {node.name} ({node.platform}) differ from those "
                    f"of {reference.name} ({reference.platform}), so replay will not be exact."
                )
    if (compiled := population.model.optimizer) and not uses_compiled_optimizer(
        config, population.model
    ):
        yield (
            f"The run's keys choose {config.train.optimizer}, in place of the model's compiled "
            f"{compiled.name}. Add train.optimizer=compiled to keep that at another rate."
        )
    if (config.train.lanes or 1) > population.lanes:
        yield "Padding a batch would change what this model learns, so users train one at a time."
    if record.versions != environment.versions():
        yield (f"The run was continued with other versions: {environment.versions()}.")
    if not record.replay_of:
        yield from _schedule_warnings(config, population)
    yield from _evaluation_warnings(record, population)
    privacy = config.privacy
    if privacy.noise == "seeded" and (privacy.noise_multiplier or privacy.epsilon):
        yield "The noise follows from the seed in run.json, so this run has no privacy guarantee."
    sites = population.shards if population.on_real_devices else population.trainable
    if privacy.secure_aggregation and 2 in (len(sites), len(population.trainable)):
        yield (
            "With two sites, each can subtract its own part from the sum, and so learn the "
            "other's. Secure aggregation hides them only from the server."
        )
    if config.stragglers.share and config.stragglers.unit == "epoch" and config.train.epochs == 1:
        yield ('With one epoch and stragglers.unit = "epoch", stragglers do no work at all.')


def _evaluation_warnings(record: RunRecord, population: Population) -> Iterator[str]:
    tested, wanted = np.count_nonzero(population.stats.sizes[:, 1]), record.config.eval.users
    if wanted and wanted > tested:
        yield f"Only {tested:,} users have test data, so eval.users is in effect that."
    if not (wanted or record.replay_of) and tested > MANY_USERS:
        yield f"Each evaluation scores all {tested:,} users. eval.users=1000 would take a sample."


def _schedule_warnings(config: Config, population: Population) -> Iterator[str]:
    train, users = config.train, len(population.trainable)
    if config.algorithm.baseline == "central":
        if config.fleet.members or config.stragglers.share or config.stragglers.deadline:
            yield "central trains in one place, so no fleet, straggler or deadline slows it."
        return
    workers = sum(shard.info.workers for shard in population.shards)
    if has_wall_clock(config, population) and workers < min(users, train.concurrency or 0):
        yield f"The nodes can train only {workers} at once, so train.concurrency is in effect that."
    elif 0 < users < (train.concurrency or 0):
        yield f"Only {users} users have training data, so train.concurrency is in effect that."
    if config.algorithm.schedule == "fedasync" and train.clients_per_round > 1:
        yield (
            f"FedAsync here steps once for every {train.clients_per_round} arrivals. For the "
            "paper's, set train.clients_per_round=1."
        )
    measured_on = PHONE_MODEL, PHONE_BATCH_SIZE
    is_other = (population.model_name, train.batch_size) != measured_on
    if config.fleet.name and is_other and config.fleet.step_cost == 1:
        yield (
            f"The phones' speeds were measured on {PHONE_MODEL} at batch size "
            f"{PHONE_BATCH_SIZE}, and a step here is given the same time. fleet.step_cost changes "
            "that."
        )
    if config.fleet.trace == GENERATED_TRACE:
        yield "The day-and-night trace is generated. It was not measured on any devices."
    if config.selection.name == "oort" and population.model.has_custom_loss:
        yield "Oort needs each sample's loss, so it uses the task's default loss, not the model's."


def divergence(
    federation: Federation, state: ServerState, result: RoundResult, warnings: WarningLog
) -> str | None:
    """Return why the run has diverged, if it has. Raise if its nodes do nothing but fail."""
    is_private, advice = federation.config.privacy.protects_users, _advice(federation.config)
    if result.evaluation and (loss := result.evaluation.metrics.get("test_loss")) is not None:
        # Under privacy, one user's test data must not decide at which round the model comes out.
        if not (math.isfinite(loss) or (is_private and all_finite(state.weights))):
            return f"The run diverged: round {state.round} has no finite test loss. {advice}"
        baseline = (
            None if federation.population.model.has_custom_loss else federation.task.baseline_loss
        )
        if not math.isfinite(loss) or loss > SUSPECT_LOSS * (baseline or math.inf):
            warnings.add(
                f"The run may have diverged: its test loss passed {SUSPECT_LOSS} times that of "
                f"the baseline. {advice}"
            )
    personal = result.evaluation.metrics.get("personal_loss", 0) if result.evaluation else 0
    if not math.isfinite(personal):
        warnings.add(
            "Some users' personal models have diverged, so the personal scores mean little. Try a "
            "lower eval.finetune_lr or train.lr."
        )
    # Enough replies that one bad node among good ones is unlikely to explain them all.
    faults, cohort = result.faults, len(result.ledger)
    limit = min(federation.config.rounds, max(3, math.ceil(10 / max(1, cohort))))
    if state.faulty_rounds < limit or not faults:
        return None
    if NOT_FINITE in faults and not is_private:
        return f"The run diverged: by round {state.round} users send only NaN or inf. {advice}"
    raise RunError(
        f"No reply was usable for {limit} rounds: {faults[0].rstrip('.')}. See the nodes' output."
    )


def _advice(config: Config) -> str:
    advice = "Try a lower train.lr. If the data is not scaled, prepare it with --scale standard."
    names = config.algorithm.name, config.train.part, config.train.objective
    code = [Path(name).name for name in names if name and Plugin.named(name)]
    return f"{advice} Also check what {' and '.join(code)} computes." if code else advice
