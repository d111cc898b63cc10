"""The methods among which advice chooses, each as the settings that define it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from fedpace.advice.problem import Problem
from fedpace.common.config import Config
from fedpace.common.config.settings import Settings
from fedpace.common.plugins import short_name
from fedpace.report.wording import listing

PLAIN = "plain"
# The share of the users at once whose updates over-selection waits for.
ACCEPTED = 0.8
# SCAFFOLD's state of a user goes stale unless the user returns within about this many rounds.
SCAFFOLD_RETURN = 10
_TITLES = "FedAvg FedProx FedSGD FedAvgM FedAdam FedYogi FedAdagrad FedNova SCAFFOLD FedBuff"
_TITLES += " FedAsync HeteroFL FedRolex FedPer FedBN Ditto"
_BY_NAME = {title.lower(): title for title in _TITLES.split()}


class Method(NamedTuple):
    """One way to train. The search tunes its rates, its local work and any deadline or buffer."""

    name: str
    settings: Settings
    """What it sets. The user's own keys override these."""
    has_deadline: bool = False


def methods(problem: Problem) -> Iterator[Method]:
    """Yield the methods that suit the budget, the plainest first. Some may not fit the user's
    settings, or may come to the same under them."""
    at_once, given = problem.users_at_once, problem.given
    yield Method(PLAIN, {})
    yield Method("partial work", {"algorithm.name": "fedprox"}, has_deadline=bool(problem.times))
    if problem.profile.users <= SCAFFOLD_RETURN * at_once:
        yield Method("SCAFFOLD", {"algorithm.name": "scaffold"}, has_deadline=bool(problem.times))
    if not problem.times:
        return
    if "train.clients_per_round" not in given and (accepted := round(ACCEPTED * at_once)) < at_once:
        share = math.floor(1e4 * (at_once - accepted) / accepted) / 1e4
        over = {"train.clients_per_round": accepted, "fleet.over_selection": share}
        if "fleet.over_selection" not in given:
            yield Method("over-selection", over)
            # Oort has nothing to choose if everybody trains.
            if at_once < problem.profile.users:
                yield Method("Oort", over | {"selection.name": "oort"})
    yield Method("buffer", {"algorithm.name": "fedbuff"})
    narrow = {"algorithm.name": "fedprox", "submodel.width": "auto"}
    yield Method("sub-models", narrow, has_deadline=True)


def title_of(config: Config) -> str:
    """Return the name of a config's method, such as "FedProx with a deadline and server Adam"."""
    algorithm, selector = config.algorithm, config.selection.name
    has_own_server = algorithm.name in ("fedavgm", "fedadam", "fedyogi", "fedadagrad")
    server = "momentum" if algorithm.server == "momentum" else algorithm.server.capitalize()
    features = {
        short_name(selector).replace("oort", "Oort"): selector != "uniform",
        "over-selection": config.fleet.over_selection and selector != "oort",
        "a deadline": config.stragglers.deadline and not config.submodel.is_on,
        "sub-models": config.submodel.is_on,
        f"server {server}": algorithm.server != "sgd" and not has_own_server,
        "a server rate": algorithm.server == "sgd"
        and algorithm.server_lr != 1
        and not algorithm.is_asynchronous,
    }
    name = _BY_NAME.get(algorithm.name) or short_name(algorithm.name)
    used = [text for text, is_used in features.items() if is_used]
    return f"{name} with {listing(used)}" if used else name
