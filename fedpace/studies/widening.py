"""Widening a sweep whose best value lies on its edge, so that no arm is judged there."""

from collections.abc import Iterator
from dataclasses import replace

from fedpace.common.config.settings import Settings
from fedpace.common.errors import InputError
from fedpace.studies.analysis import Arm
from fedpace.studies.points import Point

# Rates and strengths, which span orders of magnitude. More of any other number, such as epochs,
# may simply be more training.
KEYS = (
    *("train.lr", "train.clip", "train.weight_decay", "eval.finetune_lr", "privacy.clip"),
    *("algorithm.server_lr", "algorithm.mu", "algorithm.ditto_lambda", "algorithm.tau"),
)
DEADLINE = "stragglers.deadline"
MOST_ADDED = 5


def can_widen(key: str, settings: Settings) -> bool:
    """Return whether a sweep of the key widens. A longer deadline is free without a time budget."""
    return key in KEYS or (key == DEADLINE and bool(settings.get("stop.fleet_seconds")))


def next_values(arm: Arm, point: Point) -> Iterator[tuple[str, float]]:
    """Yield a value past each edge on which the arm's choice lies, at the ratio of the last two.

    `point` is one of the choice's runs.
    """
    chosen, *others = arm.ranking
    scores = [variant.mean(chosen.metric.validation) for variant in arm.ranking]
    # A tie is no sign that the scores go on rising. If all diverged, a lower rate may not.
    if not others or (chosen.included and scores[0] == scores[1]):
        return
    for key, best in chosen.sweep.items():
        values = {variant.sweep.get(key) for variant in arm.variants}
        numbers = sorted(v for v in values if isinstance(v, int | float))
        if not (can_widen(key, point.settings) and len(numbers) == len(values) > 1 and best):
            continue
        if best == numbers[0] or not chosen.included:
            value = numbers[0] ** 2 / numbers[1]
        elif best == numbers[-1]:
            value = numbers[-1] * (numbers[-1] / numbers[-2] if numbers[-2] else 2)
        else:
            continue
        value = float(f"{value:.2g}")
        if value not in values and _is_valid(
            replace(point, settings=point.settings | {key: value})
        ):
            yield key, value


def _is_valid(point: Point) -> bool:
    try:
        point.config()
    except InputError:
        return False
    return True
