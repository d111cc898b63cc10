"""Choosing the parts that a config asks for, and refusing those that conflict."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from fedpace.common.config import Config
from fedpace.common.config.fleet_csv import read_trace
from fedpace.common.errors import InputError
from fedpace.common.model.partition import PERSONAL_WEIGHTS
from fedpace.common.model.weights import Layout, layout
from fedpace.common.objective import CUSTOM_OBJECTIVE, PREVIOUS_MODEL
from fedpace.common.parts import CUSTOM_CLIENT_PART, ClientPart, initial_state
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.compression import RESIDUAL
from fedpace.common.protocol.training import VARIATE
from fedpace.common.tasks.registry import metric_for, task_of
from fedpace.server import replay
from fedpace.server.aggregation import base as wrappers
from fedpace.server.aggregation.base import Aggregator
from fedpace.server.aggregation.codecs import Codec, CompressedCodec, DeltaCodec, MaskedCodec
from fedpace.server.aggregation.means import CoveredMean, WeightedMean
from fedpace.server.aggregation.robust import Krum, TrimmedMean
from fedpace.server.aggregation.secure import SecureAggregator
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM, AlgorithmPart
from fedpace.server.algorithms.drift import AdaptiveMu, FedNova, Scaffold, SecureScaffold
from fedpace.server.algorithms.optimisers import AdaptiveServer, ServerMomentum, ServerSGD
from fedpace.server.algorithms.pipeline import CUSTOM_PART, overrides
from fedpace.server.federation import Federation
from fedpace.server.needs import Plugins, check_needs
from fedpace.server.nodes.registry import NodeRegistry
from fedpace.server.planning.automatic import AutoDeadline, AutoWidth
from fedpace.server.planning.base import CUSTOM_PLANNER, Planner
from fedpace.server.population import Population
from fedpace.server.privacy.cohorts import PoissonSelection, SeparatedSelection
from fedpace.server.privacy.guarantees import Guarantee
from fedpace.server.privacy.noisy_sum import Clipping, NoisySum, Voters, clip_after
from fedpace.server.privacy.sites import SiteBudgets
from fedpace.server.replay import History
from fedpace.server.rounds.planning import CUSTOM_NAME, Planning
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
from fedpace.server.submodels import RULES, Submodels, choices
from fedpace.server.timing import models as timings
from fedpace.server.timing.availability import Availability
from fedpace.server.timing.base import Timing
from fedpace.server.timing.fleet import FleetModel, assign_devices

SELECTORS = {"uniform": Uniform, "oort": Oort, "power-of-choice": PowerOfChoice}
BUFFERS = {"fedbuff": wrappers.BufferedAggregator, "fedasync": wrappers.MixingAggregator}


def load(config: Config, is_replay: bool = False) -> Plugins:
    """Make the config's parts, and refuse any that conflict. A replay needs neither the run's
    selector nor its trace, and its planner only if that chooses channels."""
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
    is_needed = not is_replay or config.submodel.rule == "planner"
    planner = _planner(config, config.train.planner) if config.train.planner and is_needed else None
    plugins = Plugins(_algorithm_parts(config), selector, client_part, planner)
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
    # The model has settled the optimiser and loaded the objective by now.
    _check_needs(config, plugins, population)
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
        _submodels(config, population),
        history.unscored_in if history else None,
    )
    is_live = (
        config.algorithm.is_asynchronous and has_wall_clock(config, population) and not history
    )
    parts = Parts(
        federation,
        plugins.selector,
        _selection(config, guarantee, history),
        partial(replay.RecordedPlanning, history)
        if history
        else partial(Planning, _planners(federation, plugins)),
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
    if train.planner and (planner := plugins.planner):
        yield from CUSTOM_PLANNER.check_use(
            planner, train.planner, train.planner_options, has_started
        )


def _planner(config: Config, name: str) -> Planner:
    """Load a custom planner, and refuse a hook that the config would leave without effect."""
    planner, submodel = CUSTOM_PLANNER.load(name), config.submodel
    planner.options = dict(config.train.planner_options)
    settings = {
        "deadline": (config.stragglers.deadline, "stragglers.deadline, to a number or auto"),
        "width": (submodel.widths, "submodel.widths, such as 1,0.5,0.25"),
        "channels": (submodel.rule == "planner", "submodel.rule=planner"),
    }
    for hook, (is_set, remedy) in settings.items():
        if overrides(planner, hook, Planner) and not is_set:
            raise InputError(f"{Path(name).name} has the hook `{hook}`. Set {remedy}.")
    unused = {
        "channels": submodel.rule == "planner",
        "width": submodel.widths and submodel.width != "auto",
    }
    for hook in (
        h for h, is_set in unused.items() if is_set and not overrides(planner, h, Planner)
    ):
        key = "submodel.rule = planner" if hook == "channels" else "submodel.widths"
        raise InputError(f"{key} needs the hook `{hook}`, which {Path(name).name} lacks. Add it.")
    return planner


def _planners(federation: Federation, plugins: Plugins) -> dict[str, Planner]:
    """Return the planners in the order of their calls, by their names in checkpoints."""
    config, population, fleet = federation.config, federation.population, federation.fleet
    is_auto = federation.submodels and config.submodel.width == "auto"
    costs = federation.submodels.costs if federation.submodels and is_auto else {}
    found: dict[str, Planner] = {}
    if config.stragglers.deadline == "auto" and config.algorithm.schedule != "central":
        found["auto-deadline"] = AutoDeadline(config.algorithm.partial_work == "keep", costs)
    if costs:
        nodes = [shard.name for shard in population.shards]
        device_of = fleet.devices.__getitem__ if fleet else None
        found["auto-width"] = AutoWidth(
            choices(config, population.model), population.model.structure.cost, device_of, nodes
        )
    return found | ({CUSTOM_NAME: plugins.planner} if plugins.planner else {})


def _submodels(config: Config, population: Population) -> Submodels | None:
    if not population.widths:
        return None
    rule = RULES.get(config.submodel.rule)
    # A planner of its own, which has no state that a replay would lack.
    rule = rule or _planner(config, str(config.train.planner)).channels
    return Submodels(config, population.model, population.widths, rule)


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
        found = _combining(round_)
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


def _combining(round_: Round) -> Aggregator:
    algorithm = round_.config.algorithm
    if submodels := round_.federation.submodels:
        return CoveredMean(round_.codec, round_.pipeline, submodels.trained(round_.state))
    if algorithm.krum_keep:
        return Krum(algorithm.trim, algorithm.krum_keep, round_.spill)
    is_mean = algorithm.aggregate == "mean"
    return WeightedMean() if is_mean else TrimmedMean(algorithm.trim, round_.spill)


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
    if (objective := population.model.objective) and objective.wants_previous:
        values = sum(array.size for array in population.model.initial_weights())
        layouts[PREVIOUS_MODEL] = [((values,), np.dtype(np.float32).str)]
    if part and (name := config.train.part):
        with wrap_user_errors(f"The client part {name} fails", name):
            layouts |= {key: layout([array]) for key, array in initial_state(part, size).items()}
    return layouts


def _check_needs(config: Config, plugins: Plugins, population: Population | None = None) -> None:
    objective = population.model.objective if population else None
    buffer = BUFFERS.get(config.algorithm.schedule)
    check_needs(config, plugins, _codec(config, plugins), buffer, objective)
