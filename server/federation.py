"""All that is fixed for a run, and which selector and timing a config asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from fedpace.common.config import Config
from fedpace.common.config.fleet_csv import read_trace
from fedpace.common.data.user_lists import MANY_USERS
from fedpace.common.errors import InputError
from fedpace.common.tasks.base import Task
from fedpace.common.tasks.metrics import Metric, column
from fedpace.common.tasks.registry import metric_for, task_of
from fedpace.server.algorithms.base import AlgorithmPart
from fedpace.server.algorithms.pipeline import ServerAlgorithm
from fedpace.server.panel import loss_panel, panel
from fedpace.server.population import Population, Shard
from fedpace.server.selection.base import Selector
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.selection.choice import selector_for
from fedpace.server.selection.sampling import Uniform
from fedpace.server.state import ServerState
from fedpace.server.storage.history import History
from fedpace.server.storage.run_record import NEWEST_RULES, Rules
from fedpace.server.timing.availability import Availability
from fedpace.server.timing.base import Timing
from fedpace.server.timing.device_owners import assign
from fedpace.server.timing.drawn import Drawn, DrawnById, DrawnSingly
from fedpace.server.timing.fleet import FleetModel
from fedpace.server.timing.measured import Enforced, Measured, is_measured
from fedpace.server.timing.modelled import Modelled
from fedpace.server.timing.recorded import Recorded, RecordedSingly
from fedpace.server.timing.untimed import Untimed


@dataclass(frozen=True)
class Federation:
    config: Config
    population: Population
    task: Task
    metric: Metric
    fleet: FleetModel | None
    selector: Selector
    timing: Timing
    algorithm: ServerAlgorithm
    replayed: History | None
    rules: Rules

    @classmethod
    def assemble(
        cls,
        config: Config,
        population: Population,
        parts: dict[str, AlgorithmPart],
        user_states: Path,
        replayed: History | None = None,
        rules: Rules = NEWEST_RULES,
    ) -> Self:
        """A replay needs neither the run's selector nor its trace."""
        if config.rounds and not population.trainable:
            raise InputError("No user has any training data.")
        if rules.draws_by_trial is None:
            rules = rules._replace(draws_by_trial=len(population.users) > MANY_USERS)
        fleet = _fleet(config, population, with_trace=not replayed)
        return cls(
            config,
            population,
            task_of(population.schema),
            metric_for(config.eval, population.schema, population.model.metrics),
            fleet,
            Uniform(config) if replayed else selector_for(config, rules.algorithm),
            _timing(config, population, fleet, replayed, rules.privacy),
            ServerAlgorithm(config, parts, population.sharing, population.sizes, user_states),
            replayed,
            rules,
        )

    @property
    def is_measured(self) -> bool:
        return not self.replayed and is_measured(self.config, self.population)

    @property
    def has_clock(self) -> bool:
        is_central = self.config.algorithm.baseline == "central"
        return (self.is_measured or self.config.fleet.is_virtual) and not is_central

    @property
    def watched(self) -> str:
        """The column that early stopping goes by."""
        return column(self.metric.validation, self.config.has_personal_models)

    @cached_property
    def panel(self) -> dict[Shard, list[str]]:
        return panel(self.config, self.population)

    @cached_property
    def loss_panel(self) -> list[str]:
        """Whose training loss an adaptive mu follows. Empty for any other mu."""
        follows = self.config.algorithm.mu_rule == "adaptive" and self.rules.algorithm > 1
        return loss_panel(self.config, self.population) if follows else []

    def crowd(
        self, number: int, clock: float, is_free: Callable[[str], bool] | None = None
    ) -> CandidatePool:
        """Those who can be asked to train then. Of the fleet, only a trace can leave nobody."""
        presence = self.fleet.presence(number, clock) if self.fleet else None
        return CandidatePool(
            self.population.trainable, presence, is_free, bool(self.rules.draws_by_trial)
        )

    def evaluates(self, state: ServerState) -> bool:
        if state.watch.stopped or state.round == self.config.rounds:
            return True
        skipped = self.replayed and self.replayed.left_unscored(state.round)
        return self.config.evaluates(state.round) and not skipped


def check_selection(config: Config) -> None:
    """As far as that can be done without the users."""
    selector_for(config)
    if file := config.fleet.trace_file:
        read_trace(file, config.fleet.trace_period)


def _fleet(config: Config, population: Population, with_trace: bool) -> FleetModel | None:
    if not (config.fleet.members and population.users):
        return None
    devices, trains = assign(config.fleet.members, population, config.seed), population.trains
    is_traced = with_trace and config.fleet.trace and trains.any()
    return FleetModel(
        config, devices, trains, Availability.of(config, devices, trains) if is_traced else None
    )


def _timing(
    config: Config,
    population: Population,
    fleet: FleetModel | None,
    replayed: History | None,
    privacy_rules: int,
) -> Timing:
    modelled = Modelled(config, fleet) if fleet and config.fleet.is_virtual else None
    singly = config.algorithm.is_asynchronous
    if replayed:
        return (RecordedSingly if singly else Recorded)(
            config, replayed, modelled, population.model_bytes
        )
    if config.algorithm.baseline == "central":
        return Untimed()
    if modelled:
        return modelled
    if fleet:
        return Enforced(config, population, fleet)
    if config.stragglers.share:
        cohorts = DrawnById if config.privacy.clip and privacy_rules > 1 else Drawn
        return (DrawnSingly if singly else cohorts)(config, population)
    return Measured(config, population)
