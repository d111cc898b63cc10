"""Proposing candidates with Optuna's tree-structured Parzen estimator (Bergstra et al. 2011)."""

from collections.abc import Mapping

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from fedpace.advice.space import SERVER_CHOICES, Candidate, Space

# Optuna often proposes a point again, since the space is discrete.
ATTEMPTS_EACH = 8


def propose(
    space: Space,
    ranges: Mapping[str, range],
    merits: Mapping[Candidate, float],
    methods: list[str],
    count: int,
    seed: int,
) -> list[Candidate]:
    """Return up to `count` untried candidates of those methods, given the tried ones' merits."""
    distributions: dict[str, BaseDistribution] = {
        "method": CategoricalDistribution(methods),
        "server": CategoricalDistribution(SERVER_CHOICES),
    }
    distributions |= {axis: IntDistribution(steps[0], steps[-1]) for axis, steps in ranges.items()}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        sampler = optuna.samplers.TPESampler(seed=seed % 2**32, n_startup_trials=0)
        study = optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
    for candidate, merit in merits.items():
        if candidate.method in methods:
            names = ["method", "server", *space.open_axes(candidate)]
            values = {name: getattr(candidate, name) for name in names}
            used = {name: distributions[name] for name in names}
            study.add_trial(optuna.create_trial(params=values, distributions=used, value=merit))
    found: list[Candidate] = []
    for _ in range(ATTEMPTS_EACH * count):
        # The sampler steers away from trials that were asked for and never told.
        candidate = space.normalised(Candidate(**study.ask(distributions).params))
        if candidate not in merits and candidate not in found and space.is_affordable(candidate):
            found.append(candidate)
        if len(found) == count:
            break
    return found
