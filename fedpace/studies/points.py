"""Expanding a design into a point for each scenario, arm, swept value and seed."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from fedpace.common.config import Config
from fedpace.common.config.experiment import FEDSGD
from fedpace.common.config.settings import Settings, override, to_config
from fedpace.common.errors import InputError
from fedpace.common.plugins import short_name
from fedpace.server import assembly
from fedpace.studies.design import RUN_LIMIT, Design, Options, is_sweep
from fedpace.studies.labels import Choices, by_label, label, union

Axes = dict[str, list[Any]]
Added = Mapping[tuple[str, str], Axes]
"""Further values of sweeps, by the labels of their scenario and arm."""


@dataclass(frozen=True)
class Point:
    """The settings of one run, and its position in the study."""

    scenario: Choices
    arm: str
    arm_choices: Choices
    sweep: Choices
    seed: int
    settings: Settings
    is_tuning: bool = False

    @property
    def group(self) -> tuple[str, str]:
        """The labels of its scenario and arm, within which a swept value is chosen."""
        return label(self.scenario), self.arm

    @property
    def key(self) -> tuple[str, str, str, int]:
        """The labels and the seed that identify it within the study."""
        return *self.group, label(self.sweep), self.seed

    def config(self) -> Config:
        """Return the checked config of its run."""
        skipped = ("study.", "prepare.")
        return checked({k: v for k, v in self.settings.items() if not k.startswith(skipped)})


def checked(settings: Settings) -> Config:
    """Return the config of those settings, if its parts fit together."""
    assembly.check_built_in(config := to_config(settings))
    return config


def points(design: Design, added: Added | None = None) -> list[Point]:
    """Return all points, seed by seed, so that an interrupted study has complete seeds."""
    grid = ({"dataset": list(design.datasets)} if design.datasets else {}) | design.grid
    arm_axes = _arm_axes(design, grid)
    scenario_axes = {key: values for key, values in grid.items() if key not in arm_axes}
    tuning, seeds = _seeds(design)
    arms = list(itertools.islice(_arms(design, arm_axes, {}), RUN_LIMIT + 1))
    if len(tuning + seeds) * len(arms) * math.prod(map(len, scenario_axes.values())) > RUN_LIMIT:
        raise InputError(f"The study has more than {RUN_LIMIT:,} runs. Narrow its grid.")
    found, variants = [], Counter(arm for arm, *_ in arms)
    for seed, (scenario, values) in itertools.product(tuning + seeds, _combinations(scenario_axes)):
        here = {
            arm: axes for (title, arm), axes in (added or {}).items() if title == label(scenario)
        }
        for arm, arm_choices, sweep, arm_settings in (
            _arms(design, arm_axes, here) if here else arms
        ):
            if (is_tuning := seed in tuning) and variants[arm] == 1:
                continue
            varied = override(values, arm_settings)
            dataset = design.datasets[str(varied.pop("dataset"))] if design.datasets else {}
            shared = override(design.shared, dataset)
            if str(varied.get("algorithm.name")).lower() == "fedsgd":
                # The name fedsgd fixes these keys, and an arm's settings override the shared ones.
                shared = {k: v for k, v in shared.items() if k.removeprefix("train.") not in FEDSGD}
            settings = reduce(override, [shared, varied, {"seed": seed}])
            found.append(Point(scenario, arm, arm_choices, sweep, seed, settings, is_tuning))
    return found


def _seeds(design: Design) -> tuple[list[int], list[int]]:
    """Return the tuning seeds and the reported seeds. Adding to the latter keeps the former."""
    options, first = Options.of(design.shared), to_config({"seed": design.shared.get("seed")}).seed
    tuning, seeds = (
        list(range(start, start + given)) if isinstance(given, int) else given
        for given, start in ((options.tuning_seeds or 0, first + RUN_LIMIT), (options.seeds, first))
    )
    for seed in set(tuning) & set(seeds):
        raise InputError(
            f"The seed {seed} is among both study.seeds and study.tuning_seeds. Remove it from one."
        )
    return tuning, seeds


def _arm_axes(design: Design, grid: Axes) -> Axes:
    """Return the axes of the grid that make arms and not scenarios."""
    prefixes = ["algorithm.", "selection.", "train.concurrency", "eval.finetune"]
    prefixes += ["train.objective", "train.part"]
    prefixes += [] if design.arms else ["train.lr", "compression.", "privacy."]
    axes = {key: values for key, values in grid.items() if key.startswith(tuple(prefixes))}
    return axes if axes or design.arms else grid


def _arms(
    design: Design, axes: Axes, added: dict[str, Axes]
) -> Iterator[tuple[str, Choices, Choices, Settings]]:
    for name, arm_settings in (design.arms or {"": {}}).items():
        sweeps = {key: value for key, value in arm_settings.items() if is_sweep(key, value)}
        free_axes = {key: axes[key] for key in axes if key not in arm_settings}
        for choices, values in _combinations(free_axes):
            title = ", ".join(filter(None, [name, label(choices)]))
            title = title or short_name(str(design.shared.get("algorithm.name") or "fedavg"))
            more = added.get(title, {})
            widened = {key: union(given, more.get(key, [])) for key, given in sweeps.items()}
            for sweep, swept in _combinations(widened):
                yield title, choices, sweep, override(values, arm_settings | swept)


def _combinations(axes: Axes) -> Iterator[tuple[Choices, Settings]]:
    """Yield every combination of the axes' values, as labels and as settings."""
    for pairs in itertools.product(*(by_label(key, axes[key]).items() for key in axes)):
        chosen = dict(zip(axes, pairs, strict=True))
        yield {k: pair[0] for k, pair in chosen.items()}, {k: pair[1] for k, pair in chosen.items()}
