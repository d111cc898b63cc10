"""Choosing the parts that a config asks for, and refusing those that conflict."""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedpace.common.config import Config
from fedpace.common.config.fleet_csv import read_trace
from fedpace.common.errors import InputError
from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import Layout, layout
from fedpace.common.objective import CUSTOM_OBJECTIVE
from fedpace.common.parts import CUSTOM_CLIENT_PART, ClientPart, Need, Part, initial_state
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.compression import RESIDUAL
from fedpace.common.protocol.training import VARIATE
from fedpace.common.tasks.registry import metric_for, task_of
from fedpace.server import replay
from fedpace.server.aggregation import base as wrappers
from fedpace.server.aggregation.base import Aggregator
from fedpace.server.aggregation.codecs import Codec, CompressedCodec, DeltaCodec, MaskedCodec
from fedpace.server.aggregation.means import TrimmedMean, WeightedMean
from fedpace.server.aggregation.secure import SecureAggregator
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM, AlgorithmPart
from fedpace.server.algorithms.drift import AdaptiveMu, FedNova, Scaffold, SecureScaffold
from fedpace.server.algorithms.optimisers import AdaptiveServer, ServerMomentum, ServerSGD
from fedpace.server.algorithms.pipeline import CUSTOM_PART, overrides
from fedpace.server.federation import Federation
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.population import Population
from fedpace.server.privacy.cohorts import PoissonSelection, SeparatedSelection
from fedpace.server.privacy.guarantees import Guarantee
from fedpace.server.privacy.noisy_sum import Clipping, NoisySum, Voters, clip_after
from fedpace.server.privacy.sites import SiteBudgets
from fedpace.server.replay import History
from fedpace.server.rounds.probes import BackgroundProber, Prober
from fedpace.server.rounds.round import Parts, Round
from fedpace.server.rounds.selection import SelectionContext
from fedpace.server.schedules.base import Schedule
from fedpace.server.schedules.live import LiveArrivals
from fedpace.server.schedules.simulated import SimulatedArrivals
from fedpace.server.schedules.synchronous import Central, Synchronous
from fedpace.server.selection.base import CUSTOM_SELECTOR, Selector
from fedpace.server.selection.oort import Oort
from fedpace.server.selection.sampling import PowerOfChoice, Uniform
from fedpace.server.state import ServerState
from fedpace.server.storage.client_states import StateHome
from fedpace.server.timing import models as timings
from fedpace.server.timing.availability import Availability
from fedpace.server.timing.base import Timing
from fedpace.server.timing.fleet import FleetModel, assign_devices

SELECTORS = {"uniform": Uniform, "oort": Oort, "power-of-choice": PowerOfChoice}
BUFFERS = {"fedbuff": wrappers.BufferedAggregator, "fedasync": wrappers.MixingAggregator}


class Plugins(NamedTuple):
    """The parts that can be made before any node has joined, custom ones among them."""

    algorithm: dict[str, AlgorithmPart]
    selector: Selector
    client_part: ClientPart | None


def load(config: Config, is_replay: bool = False) -> Plugins:
    """Make the config's parts, and refuse any that conflict. A replay needs neither the run's
    selector nor its trace."""
    selection, client_part = config.selection, None
    if is_replay:
        selector: Selector = Uniform(config)
    elif selection.is_custom:
        selector = CUSTOM_SELECTOR.load(selection.name)
    else:
        selector = SELECTORS[selection.name](config)
    if not is_replay and (file := config.fleet.trace_file):
        read_trace(file, config.fleet.trace_period)
    if config.train.part:
        client_part = CUSTOM_CLIENT_PART.load(config.train.part)
        client_part.options = dict(config.train.part_options)
    plugins = Plugins(_algorithm_parts(config), selector, client_part)
    _check_needs(config, plugins)
    return plugins


def check_built_in(config: Config) -> None:
    """Refuse built-in parts that conflict, without running any custom code."""
    algorithm = _algorithm_parts(config.with_values(algorithm={"name": "fedavg"}))
    selector = SELECTORS.get(config.selection.name, Uniform)(config)
    _check_needs(config, Plugins(algorithm, selector, None))


def assemble(
    config: Config,
    plugins: Plugins,
    population: Population,
    nodes: NodeRegistry,
    home: StateHome,
    guarantee: Guarantee | None,
    history: History | None = None,
) -> tuple[Parts, Schedule]:
    """Return a run's parts and the schedule that runs them. With a `history`, it is a replay."""
    if config.rounds and not population.trainable:
        raise InputError("No user has any training data. Prepare the data again, with some.")
    # The model has settled the optimiser by now.
    _check_needs(config, plugins)
    fleet = _fleet(config, population, with_trace=not history)
    federation = Federation(
        config,
        population,
        nodes,
        task_of(population.schema),
        metric_for(config.eval, population.schema, population.model.metrics),
        fleet,
        _recorded(config, population, fleet, history)
        if history
        else _timing(config, population, fleet),
        home,
        _client_state(config, population, plugins.client_part),
    )
    is_live = (
        config.algorithm.is_asynchronous and has_wall_clock(config, population) and not history
    )
    parts = Parts(
        federation,
        plugins.selector,
        _selection(config, guarantee, history),
        plugins.algorithm,
        _codec(config, plugins),
        partial(_aggregator, plugins, guarantee, history),
        BackgroundProber(federation) if is_live else _prober(federation, history),
    )
    return parts, LiveArrivals(parts) if is_live else _schedule(parts, history)


def has_wall_clock(config: Config, population: Population) -> bool:
    """Return whether the nodes' own times say how long devices take."""
    if config.algorithm.baseline == "central":
        return False
    if config.fleet.members:
        return not config.fleet.is_virtual
    is_real = config.stragglers.deadline or population.on_real_devices
    return bool(is_real and not config.stragglers.share)


def check_custom_code(parts: Parts, plugins: Plugins, has_started: bool) -> Iterator[str]:
    """Refuse methods and options of custom code that would go unused, or yield warnings."""
    config = parts.federation.config
    algorithm, selection, train = config.algorithm, config.selection, config.train
    if part := plugins.algorithm.get(CUSTOM_PART):
        if overrides(part, "observe") and not overrides(part, "probes"):
            raise InputError(
                f"{algorithm.title} has `observe`, which is called only for the users that "
                "`probes` returns. Add that hook."
            )
        yield from CUSTOM_ALGORITHM.check_use(part, algorithm.name, algorithm.options, has_started)
    if selection.is_custom and not isinstance(selector := plugins.selector, Uniform):
        yield from CUSTOM_SELECTOR.check_use(
            selector, selection.name, selection.options, has_started
        )
    if train.objective and (objective := parts.federation.population.model.objective):
        yield from CUSTOM_OBJECTIVE.check_use(
            objective, train.objective, train.options, has_started
        )
    if train.part and (client := plugins.client_part):
        yield from CUSTOM_CLIENT_PART.check_use(client, train.part, train.part_options, has_started)


def _algorithm_parts(config: Config) -> dict[str, AlgorithmPart]:
    """Return the parts in the order of their calls, by their names in checkpoints."""
    algorithm = config.algorithm
    scaffold = SecureScaffold if config.privacy.secure_aggregation else Scaffold
    wanted: dict[str, tuple[object, Callable[[], AlgorithmPart]]] = {
        "adaptive-mu": (algorithm.mu_rule == "adaptive", AdaptiveMu),
        "scaffold": (algorithm.correction == "scaffold", scaffold),
        "fednova": (algorithm.normalize, FedNova),
        CUSTOM_PART: (algorithm.is_custom, lambda: CUSTOM_ALGORITHM.load(algorithm.name)),
        "sgd": (algorithm.server == "sgd" and algorithm.server_lr != 1, ServerSGD),
        "momentum": (algorithm.server == "momentum", ServerMomentum),
        "adaptive": (algorithm.server not in ("sgd", "momentum"), AdaptiveServer),
    }
    return {name: make() for name, (is_wanted, make) in wanted.items() if is_wanted}


def _codec(config: Config, plugins: Plugins) -> type[Codec]:
    if config.compression.method != "none":
        return CompressedCodec
    if config.privacy.secure_aggregation:
        return MaskedCodec
    privacy, algorithm = config.privacy, config.algorithm
    needs_deltas = plugins.algorithm or privacy.protects_users or algorithm.is_asynchronous
    return DeltaCodec if needs_deltas else Codec


def _selection(
    config: Config, guarantee: Guarantee | None, history: History | None
) -> Callable[[Federation, Selector, ServerState], SelectionContext]:
    if history:
        return partial(replay.RecordedSelection, history)
    if guarantee and (separation := guarantee.calibration.separation):
        return partial(SeparatedSelection, separation)
    return PoissonSelection if config.privacy.sampling == "poisson" else SelectionContext


def _aggregator(
    plugins: Plugins, guarantee: Guarantee | None, history: History | None, round_: Round
) -> Aggregator:
    """Return a round's aggregator, built from the inside out."""
    config, codec, pipeline = round_.config, round_.codec, round_.pipeline
    algorithm, privacy = config.algorithm, config.privacy
    clip = clip_after(config, round_.state) if privacy.protects_users else None
    found: Aggregator
    clipping: Voters | None = None
    if privacy.secure_aggregation:
        kind = partial(replay.UnmaskedSum, history) if history else SecureAggregator
        found = clipping = kind(round_.federation, round_.number, codec, pipeline, clip)
    else:
        is_mean = algorithm.aggregate == "mean"
        found = WeightedMean() if is_mean else TrimmedMean(algorithm.trim, round_.spill)
        if buffer := BUFFERS.get(algorithm.schedule):
            found = buffer(found, config, codec)
        if clip:
            found = clipping = Clipping(found, clip)
        if plugins.algorithm:
            found = wrappers.Contributions(found, pipeline)
        if buffer and any(overrides(part, "correction") for part in plugins.algorithm.values()):
            found = wrappers.Deferred(found, config, pipeline, round_.spill)
    if guarantee and clip and clipping:
        return NoisySum(found, clipping, guarantee, round_)
    return SiteBudgets(found, guarantee, round_) if guarantee else found


def _fleet(config: Config, population: Population, with_trace: bool) -> FleetModel | None:
    if not (config.fleet.members and population.users):
        return None
    devices, trains = (
        assign_devices(config.fleet.members, population, config.seed),
        population.trains,
    )
    is_traced = with_trace and config.fleet.trace and trains.any()
    trace = Availability.of(config, devices, trains) if is_traced else None
    return FleetModel(config, devices, trains, trace)


def _timing(config: Config, population: Population, fleet: FleetModel | None) -> Timing:
    timing: Timing = timings.Untimed(config, population)
    if config.algorithm.baseline == "central":
        return timing
    if fleet and config.fleet.is_virtual:
        timing = timings.Simulated(config, fleet)
    elif fleet:
        timing = timings.Emulated(config, population, fleet)
    elif has_wall_clock(config, population):
        timing = timings.WallClock(config, population)
    if not config.stragglers.share:
        return timing
    # A share of a Poisson cohort would let one user's presence decide who else straggles.
    if config.algorithm.is_asynchronous or config.privacy.sampling == "poisson":
        return timings.RandomStragglers(config, timing, timings.chance_for_each)
    stragglers = timings.share_by_id if config.privacy.protects_users else timings.share_of_cohort
    return timings.RandomStragglers(config, timing, stragglers)


def _recorded(
    config: Config, population: Population, fleet: FleetModel | None, history: History
) -> Timing:
    if config.algorithm.is_asynchronous:
        return replay.RecordedTrips(config, history)
    simulated = timings.Simulated(config, fleet) if fleet and config.fleet.is_virtual else None
    return replay.RecordedCohorts(config, history, simulated, population.model_bytes)


def _prober(federation: Federation, history: History | None) -> Prober:
    if history and history.decides_probes(federation.config):
        return replay.RecordedProber(federation, history)
    return Prober(federation)


def _schedule(parts: Parts, history: History | None) -> Schedule:
    algorithm = parts.federation.config.algorithm
    if not algorithm.is_asynchronous:
        return (Central if algorithm.schedule == "central" else Synchronous)(parts)
    return replay.RecordedArrivals(parts, history) if history else SimulatedArrivals(parts)


def _client_state(
    config: Config, population: Population, part: ClientPart | None
) -> dict[str, Layout]:
    """Return the layouts of what the client parts keep for each user."""
    size, layouts = population.view.trainable.size, dict[str, Layout]()
    if config.compression.error_feedback:
        layouts[RESIDUAL] = [((size,), np.dtype(np.float32).str)]
    if config.algorithm.correction != "none" and config.privacy.secure_aggregation:
        layouts[VARIATE] = [((size,), np.dtype(np.float32).str)]
    if personal := population.spec.personal:
        weights = population.model.initial_weights()
        layouts[PERSONAL_WEIGHTS] = layout([weights[position] for position in personal.positions])
    if part and (name := config.train.part):
        with wrap_user_errors(f"The client part {name} fails", name):
            layouts |= {key: layout([array]) for key, array in initial_state(part, size).items()}
    return layouts


class _Declaration(NamedTuple):
    needs: Set[Need] = frozenset()
    withholds: Mapping[Need, str] = {}


def _declared(part: Part, need: Need, is_implied: bool) -> _Declaration:
    """Return a part's declaration, with a need that its hooks may imply."""
    return _Declaration({*part.needs, need} if is_implied else part.needs, part.withholds)


def _check_needs(config: Config, plugins: Plugins) -> None:
    declared = dict(_declarations(config, plugins))
    for (first, needing), (second, withholding) in permutations(declared.items(), 2):
        for need, reason in withholding.withholds.items():
            if need in needing.needs:
                raise InputError(
                    f"{first} needs {need.value}, and under {second} {reason}. Change one of them."
                )


def _declarations(
    config: Config, plugins: Plugins
) -> Iterator[tuple[str, Part | type[Part] | _Declaration]]:
    """Yield what each chosen part declares, under the setting that chose it."""
    algorithm, train, individual = config.algorithm, config.train, {Need.INDIVIDUAL_UPDATES}
    titles = {
        "scaffold": "SCAFFOLD (algorithm.correction)",
        "fednova": "FedNova (algorithm.normalize)",
    }
    for name, part in plugins.algorithm.items():
        title = (
            f"algorithm.name = {algorithm.title}" if name == CUSTOM_PART else titles.get(name, name)
        )
        # A user's own variate would take in a custom correction, which the server's would not.
        hooks = ["contribution"] + ["correction"] * ("scaffold" in plugins.algorithm)
        sees_users = name == CUSTOM_PART and any(overrides(part, hook) for hook in hooks)
        yield title, _declared(part, Need.INDIVIDUAL_UPDATES, sees_users)
        if name == CUSTOM_PART and overrides(part, "probes"):
            yield f"{title}, with its `probes`,", _Declaration({Need.INDIVIDUAL_LOSSES})
    selector = plugins.selector
    title = f"selection.name = {Path(config.selection.name).name}"
    yield title, _declared(selector, Need.INDIVIDUAL_LOSSES, selector.wants_loss_rms)
    if client := plugins.client_part:
        has_state = type(client).init_state is not ClientPart.init_state
        title = f"train.part = {Path(str(train.part)).name}"
        yield title, _declared(client, Need.CLIENT_STATE, has_state)
    yield f"compression.method = {config.compression.method}", _codec(config, plugins)
    if algorithm.aggregate != "mean":
        yield f"algorithm.aggregate = {algorithm.aggregate}", TrimmedMean
    if buffer := BUFFERS.get(algorithm.schedule):
        yield f"algorithm.schedule = {algorithm.schedule}", buffer
    if config.privacy.secure_aggregation:
        yield "privacy.secure_aggregation", SecureAggregator
    if config.privacy.protects_users:
        yield "privacy.clip", NoisySum
    elif config.privacy.method:
        yield "privacy.unit = sample", SiteBudgets
    for key in (key for key, is_set in config.measure if is_set):
        yield f"measure.{key}", _Declaration(individual)
    # Without a rate, the model has yet to say which optimiser it has.
    if train.optimizer != "sgd" and train.lr:
        reason = "users do not train with train.optimizer=sgd"
        yield (
            f"train.optimizer = {train.optimizer}",
            _Declaration(withholds={Need.PLAIN_SGD: reason}),
        )
