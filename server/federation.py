"""All that is fixed for a run, and which selector and timing a config asks for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from common.config import Config
from common.errors import InputError
from common.tasks.choice import metric_for, task_of
from common.tasks.interface import Task
from common.tasks.metrics import Metric
from server.algorithms.chain import ServerAlgorithm
from server.algorithms.part import AlgorithmPart
from server.population import Population
from server.selection.interface import Selector
from server.selection.uniform import Uniform
from server.storage.history import History
from server.timing.device_owners import assign
from server.timing.drawn import Drawn
from server.timing.fleet import Fleet
from server.timing.interface import Timing
from server.timing.measured import Enforced, Measured
from server.timing.modelled import Modelled
from server.timing.recorded import Recorded


@dataclass(frozen=True)
class Federation:
    config: Config
    population: Population
    task: Task
    metric: Metric
    fleet: Fleet | None
    selector: Selector
    timing: Timing
    algorithm: ServerAlgorithm

    @classmethod
    def assemble(
        cls,
        config: Config,
        population: Population,
        parts: dict[str, AlgorithmPart],
        user_states: Path,
        replayed: History | None = None,
    ) -> Self:
        _check_privacy(config, population)
        fleet = None
        if config.fleet.devices and population.facts:
            classes = population.schema.classes if population.schema.task == "classification" else 0
            fleet = Fleet(
                config, assign(config.fleet.devices, population.facts, classes, config.seed)
            )
        return cls(
            config,
            population,
            task_of(population.schema),
            metric_for(config.eval, population.schema, population.model.metrics),
            fleet,
            Uniform(config),
            _timing(config, population, fleet, replayed),
            ServerAlgorithm(
                config, parts, population.model.trainable, population.sizes, user_states
            ),
        )

    def candidates(self, number: int) -> list[str]:
        """Those who can be asked to train in that round, sorted."""
        if not (users := self.population.trainable):
            raise InputError("No user has any training data.")
        return self.fleet.online(users, number) if self.fleet else users


def _timing(
    config: Config, population: Population, fleet: Fleet | None, replayed: History | None
) -> Timing:
    modelled = Modelled(config, fleet) if fleet and config.fleet.clock == "virtual" else None
    if replayed:
        return Recorded(config, replayed, modelled)
    if modelled:
        return modelled
    if fleet:
        return Enforced(config, population, fleet)
    return Drawn(config, population) if config.stragglers.share else Measured(config, population)


def _check_privacy(config: Config, population: Population) -> None:
    if config.privacy.clip and any(slot.survey.keeps_statistics for slot in population.slots):
        raise InputError(
            "The privacy guarantee would not hold: the model keeps statistics of the data, as "
            "BatchNorm does, which get no noise. Use GroupNormalization instead."
        )
