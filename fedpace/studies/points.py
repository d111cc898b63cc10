"""Spelling a design out: a point for each scenario, arm, swept value and seed."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from fedpace.common.config.experiment import FEDSGD
from fedpace.common.config.settings import Settings, override, to_config
from fedpace.common.errors import InputError
from fedpace.common.plugins import short_name
from fedpace.studies.design import RUN_LIMIT, Design, Options, is_sweep
from fedpace.studies.labels import Choices, distinct, label

Axes = dict[str, list[Any]]


@dataclass(frozen=True)
class Point:
    scenario: Choices
    arm: str
    arm_choices: Choices
    sweep: Choices
    seed: int
    settings: Settings
    is_tuning: bool = False


def points(design: Design) -> list[Point]:
    """Seed by seed, so that a study that is stopped early has whole seeds."""
    grid = ({"dataset": list(design.datasets)} if design.datasets else {}) | design.grid
    arm_axes = _arm_axes(design, grid)
    scenario_axes = {key: values for key, values in grid.items() if key not in arm_axes}
    tuning, seeds = _seeds(design)
    arms = list(itertools.islice(_arms(design, arm_axes), RUN_LIMIT + 1))
    if len(tuning + seeds) * len(arms) * math.prod(map(len, scenario_axes.values())) > RUN_LIMIT:
        raise InputError(f"The study has more than {RUN_LIMIT:,} runs. Narrow its grid.")
    found, tries = [], Counter(arm for arm, *_ in arms)
    for seed, (scenario, values) in itertools.product(tuning + seeds, _cross(scenario_axes)):
        for arm, arm_choices, sweep, own in arms:
            if (is_tuning := seed in tuning) and tries[arm] == 1:
                continue
            varied = override(values, own)
            dataset = design.datasets[str(varied.pop("dataset"))] if design.datasets else {}
            shared = override(design.shared, dataset)
            if str(varied.get("algorithm.name")).lower() == "fedsgd":
                # An arm's settings go before the shared ones, and these are what the name means.
                shared = {k: v for k, v in shared.items() if k.removeprefix("train.") not in FEDSGD}
            settings = reduce(override, [shared, varied, {"seed": seed}])
            found.append(Point(scenario, arm, arm_choices, sweep, seed, settings, is_tuning))
    return found


def _seeds(design: Design) -> tuple[list[int], list[int]]:
    """Those that tune, and those that are reported. More of the latter leave the former alone."""
    options, first = Options.of(design.shared), to_config({"seed": design.shared.get("seed")}).seed
    tuning, seeds = (
        list(range(start, start + given)) if isinstance(given, int) else given
        for given, start in ((options.tuning_seeds or 0, first + RUN_LIMIT), (options.seeds, first))
    )
    for seed in set(tuning) & set(seeds):
        raise InputError(f"The seed {seed} is among both study.seeds and study.tuning_seeds.")
    return tuning, seeds


def _arm_axes(design: Design, grid: Axes) -> Axes:
    starts = ["algorithm.", "selection.", "train.concurrency", "train.objective", "eval.finetune"]
    starts += [] if design.arms else ["train.lr", "compression.", "privacy."]
    axes = {key: values for key, values in grid.items() if key.startswith(tuple(starts))}
    return axes if axes or design.arms else grid


def _arms(design: Design, axes: Axes) -> Iterator[tuple[str, Choices, Choices, Settings]]:
    for name, own in (design.arms or {"": {}}).items():
        sweeps = {key: value for key, value in own.items() if is_sweep(key, value)}
        for choices, values in _cross({key: axes[key] for key in axes if key not in own}):
            title = ", ".join(filter(None, [name, label(choices)]))
            title = title or label({"algorithm.name": _algorithm(design)})
            for sweep, swept in _cross(sweeps):
                yield title, choices, sweep, override(values, own | swept)


def _algorithm(design: Design) -> str:
    return short_name(str(design.shared.get("algorithm.name") or "fedavg"))


def _cross(axes: Axes) -> Iterator[tuple[Choices, Settings]]:
    """Every combination, as it is shown and as it is set."""
    for pairs in itertools.product(*(distinct(key, axes[key]).items() for key in axes)):
        chosen = dict(zip(axes, pairs, strict=True))
        yield {k: pair[0] for k, pair in chosen.items()}, {k: pair[1] for k, pair in chosen.items()}
