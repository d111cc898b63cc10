"""The winner of a search, the runner-up and the tuned FedAvg, as config files and as a study."""

from pathlib import Path
from typing import NamedTuple

import tomli_w

from fedpace.advice.methods import PLAIN, title_of
from fedpace.advice.search import Search, is_baseline
from fedpace.advice.space import Candidate, repeatable
from fedpace.common.config import Config
from fedpace.common.config.settings import Settings, flatten, nested
from fedpace.common.files import write_atomically
from fedpace.studies.design import Design
from fedpace.studies.points import checked

BEST, RUNNER_UP, BASELINE = FILES = ("best.toml", "runner-up.toml", "fedavg.toml")


class Finalist(NamedTuple):
    """A candidate that is run again at fresh seeds."""

    title: str
    candidate: Candidate
    settings: Settings
    """Its settings, with the types that a TOML file gives them."""
    config: Config
    share: float
    """The share of the budget in its longest trial."""


def finalists(search: Search) -> dict[str, Finalist]:
    """Return the finalists by the names of their files. If FedAvg has won, it has two files."""
    space, found = search.space, dict[str, Finalist]()

    def add(name: str, best: tuple[Candidate, int] | None) -> None:
        if best:
            candidate, stage = best
            config = checked(settings := space.final_settings(candidate))
            title = title_of(config)
            if any(other.title == title and other.config != config for other in found.values()):
                title += " (baseline)" if name == BASELINE else " (runner-up)"
            typed = _typed(settings, config)
            found[name] = Finalist(title, candidate, typed, config, space.problem.shares[stage])

    if not (winner := search.best(space.can_win)):
        return {}
    add(BEST, winner)
    add(BASELINE, search.best(is_baseline))
    taken, (best, stage) = [each.config for each in found.values()], winner
    rivals = search.ranked(search.is_rival, stage)
    rivals = [each for each in rivals if checked(space.final_settings(each)) not in taken]
    # Another method tells the user more than the winner's at another rate would.
    for rival in sorted(rivals, key=lambda each: each.method == best.method or _is_fedavg(each))[
        :1
    ]:
        add(RUNNER_UP, (rival, stage))
    return {name: found[name] for name in FILES if name in found}


def _is_fedavg(candidate: Candidate) -> bool:
    """Return whether at most its server's rate sets it apart from the baseline."""
    return (candidate.method, candidate.server) == (PLAIN, "sgd")


def write_configs(folder: Path, chosen: dict[str, Finalist]) -> None:
    """Write each finalist's file, and delete those of an earlier call that have no successor."""
    for name in FILES:
        if name not in chosen:
            (folder / name).unlink(missing_ok=True)
            continue
        tables = nested(dict(sorted(chosen[name].settings.items())))
        write_atomically(folder / name, tomli_w.dumps(tables).encode())


def design_of(chosen: dict[str, Finalist], seeds: int) -> Design:
    """Return the study that compares the finalists, at seeds that no trial has used."""
    best = chosen[BEST]
    shared: Settings = {"seed": best.config.seed, "study.seeds": seeds}
    shared |= {"study.baseline": chosen.get(BASELINE, best).title}
    arms = {
        each.title: repeatable(each.config)
        | {k: v for k, v in each.settings.items() if k != "seed"}
        for each in chosen.values()
    }
    return Design("The finalists at fresh seeds", shared, {}, {}, arms)


def _typed(settings: Settings, config: Config) -> Settings:
    values = flatten(config.model_dump(mode="json"))
    scalars = {k: v for k, v in values.items() if isinstance(v, bool | int | float | str)}
    return {key: scalars.get(key, value) for key, value in settings.items()}
