"""The space that is searched, and the settings of each point in it.

Every number is searched in steps of a factor of two, counted from a value that suits the problem.
"""

import math
from functools import cached_property
from typing import Any, NamedTuple

from fedpace.advice.methods import Method, methods
from fedpace.advice.problem import Problem
from fedpace.common.config import Algorithm, Config
from fedpace.common.config.algorithm import SERVERS
from fedpace.common.config.settings import Settings, override, to_config
from fedpace.common.errors import InputError
from fedpace.studies.points import checked

FEDAVG = "tuned FedAvg"
"""The baseline's method, which has no server optimiser and no deadline of its own."""
SERVER_CHOICES = ("sgd", "momentum", "adam")
# A run is evaluated about this often, so that three evaluations fall in its last quarter.
EVALUATIONS = 12
# A trial on more users scores only this many.
SCORED_USERS = 1000
# Ever shorter trips gain less and less, and cost ever more traffic and computation. So they are
# shortened only until each place in the cohort has this many within the budget.
MOST_TRIPS = 1500


class Candidate(NamedTuple):
    """A point of the space. An axis that does not apply to its method is at 0."""

    method: str
    server: str = "sgd"
    lr: int = 0
    server_lr: int = 0
    work: int = 0
    deadline: int = 0
    buffer: int = 0

    def moved(self, axis: str, steps: int) -> "Candidate":
        """Return the candidate so many steps further along an axis."""
        return self._replace(**{axis: getattr(self, axis) + steps})


class Axis(NamedTuple):
    """The steps that the search of one number starts with, and those that it never passes."""

    title: str
    first: range
    limits: range


class Space:
    """The methods and axes that the user's settings leave open."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self._given = problem, problem.given
        work, at_once = problem.first_work, problem.users_at_once
        # Without a clock, nothing would stop local work from growing.
        most_work = 5 if problem.times else 2
        self.axes = {
            "lr": Axis("train.lr", range(-4, 3), range(-20, 11)),
            "server_lr": Axis("algorithm.server_lr", range(-1, 2), range(-8, 6)),
            "work": Axis(
                "local work",
                range(-1, 2),
                range(max(-4, problem.least_work - work), most_work + 1),
            ),
            "deadline": Axis("stragglers.deadline", range(-1, 2), range(-3, 5)),
            "buffer": Axis(
                "the buffer",
                range(-1, 1),
                range(min(0, 1 - int(math.log2(at_once))), 2),
            ),
        }
        self._methods = {method.name: method for method in methods(problem)}
        self._methods[FEDAVG] = Method(FEDAVG, {})
        self._open: dict[tuple[str, str], list[str]] = {}

    @cached_property
    def methods(self) -> list[str]:
        """The methods that can win, without those that are invalid or the same as another."""
        distinct: list[tuple[str, Config]] = []
        for name in (name for name in self._methods if name != FEDAVG):
            config = self.config(Candidate(name))
            if config and all(config != other for _, other in distinct):
                distinct.append((name, config))
        return [name for name, _ in distinct]

    @cached_property
    def has_baseline(self) -> bool:
        """Whether FedAvg can train under the user's requirements."""
        return bool(self.config(Candidate(FEDAVG)))

    def can_win(self, candidate: Candidate) -> bool:
        """Return whether it keeps all of the user's settings, which the baseline may not."""
        settings = self.settings(candidate)
        # By config, since the baseline leaves out keys that may only have stated its defaults.
        return _valid(override(settings, self._given)) == _valid(settings)

    def servers(self, method: str) -> list[str]:
        """Return the server optimisers among which a method may choose."""
        fixed = ("name", "server", "server_lr", "beta1", "beta2", "tau")
        if method == FEDAVG or any(f"algorithm.{key}" in self._given for key in fixed):
            return ["sgd"]
        return [name for name in SERVER_CHOICES if self.config(Candidate(method, name))]

    def open_axes(self, candidate: Candidate) -> list[str]:
        """Return the axes along which a candidate's method can be tuned."""
        if (key := candidate[:2]) not in self._open:
            start, config = Candidate(*key), self.config(Candidate(*key))
            self._open[key] = [
                axis
                for axis in self.axes
                if any(self.config(start.moved(axis, by)) not in (None, config) for by in (-1, 1))
            ]
        return self._open[key]

    def normalised(self, candidate: Candidate) -> Candidate:
        """Return the same point with a server and axes that its method has."""
        if candidate.server not in self.servers(candidate.method):
            candidate = candidate._replace(server="sgd", server_lr=0)
        closed = self.axes.keys() - self.open_axes(candidate)
        zeros: dict[str, Any] = dict.fromkeys(closed, 0)
        return candidate._replace(**zeros)

    def is_affordable(self, candidate: Candidate) -> bool:
        """Return whether it keeps to `MOST_TRIPS`, or makes no more than its method starts with."""
        config, start = self.config(candidate), self.config(Candidate(candidate.method))
        if not (config and start and (times := self.problem.times) and config.stop.fleet_seconds):
            return bool(config)
        most = MOST_TRIPS * self.problem.users_at_once / config.stop.fleet_seconds
        return times.trip_rate(config) <= max(most, times.trip_rate(start)) * 1.05

    def config(self, candidate: Candidate) -> Config | None:
        """Return the config of a whole run, or None if its settings conflict."""
        return _valid(self.settings(candidate))

    def settings(self, candidate: Candidate) -> Settings:
        """Return the settings of a whole run, without those that only say how it is scored."""
        problem, method = self.problem, self._methods[candidate.method]
        fixed = problem.fedavg if method.name == FEDAVG else self._given
        tuned = {"train.clients_per_round": problem.users_at_once} | method.settings
        tuned |= {"train.lr": _rounded(problem.profile.lr * 2.0**candidate.lr, 3)}
        tuned |= self._optimizer | self._work(candidate.work)
        if candidate.server != "sgd":
            tuned["algorithm.server"] = candidate.server
        algorithm = _algorithm_of(tuned | fixed)
        if method.name != FEDAVG and (candidate.server != "sgd" or candidate.server_lr):
            # Both defaults suit whole cohorts at a small client rate, which is seldom the best one.
            usual = SERVERS[algorithm.server]["server_lr"] / (1 + (candidate.server != "sgd"))
            tuned["algorithm.server_lr"] = usual * 2.0**candidate.server_lr
        if algorithm.is_asynchronous:
            tuned["train.concurrency"] = problem.users_at_once
            buffer = max(1, round(problem.users_at_once * 2.0 ** (candidate.buffer - 1)))
            tuned["train.clients_per_round"] = 1 if algorithm.schedule == "fedasync" else buffer
        if method.has_deadline and not problem.config.stragglers.share:
            tuned["stragglers.deadline"] = _rounded(self._deadline * 2.0**candidate.deadline, 2)
        return override(problem.budget | tuned, fixed)

    def final_settings(self, candidate: Candidate) -> Settings:
        """Return the settings that best.toml would hold."""
        settings = self.settings(candidate)
        return {"eval.every": self._interval(checked(settings), EVALUATIONS)} | settings

    def trial_config(self, candidate: Candidate, share: float, seed: int) -> Config | None:
        """Return the config of a trial on a share of the budget, or None if it may not run."""
        if not ((whole := self.config(candidate)) and self.is_affordable(candidate)):
            return None
        settings, problem = self.settings(candidate), self.problem
        if whole.stop.fleet_seconds:
            settings["stop.fleet_seconds"] = max(1e-3, share * whole.stop.fleet_seconds)
        for key, rounds in (
            ("rounds", whole.rounds),
            ("train.lr_decay_rounds", whole.train.lr_decay_rounds),
        ):
            if key in settings and rounds:
                settings[key] = math.ceil(share * rounds)
        evaluations = max(2, round(EVALUATIONS * math.sqrt(share)))
        scoring: Settings = {"eval.every": self._interval(checked(settings), evaluations)}
        scoring |= {"eval.validation": problem.validation} | repeatable(whole)
        scoring |= {"eval.users": SCORED_USERS} if problem.profile.users > SCORED_USERS else {}
        return checked(scoring | settings | {"seed": seed, "log.tensorboard": False})

    @cached_property
    def _optimizer(self) -> Settings:
        """A rate alone would replace a custom model's compiled optimiser with plain SGD."""
        is_compiled = self.problem.config.train.optimizer == "compiled"
        return self.problem.profile.optimizer if is_compiled else {}

    @cached_property
    def _deadline(self) -> float:
        """From half of the median trip to all of it, as `MOST_TRIPS` allows, and over a step."""
        assert self.problem.times
        start = checked(override(self._work(0), self._given))
        median = self.problem.times.training_seconds(start)
        shortest: float = self.problem.budget["stop.fleet_seconds"] / MOST_TRIPS
        return max(min(median, max(median / 2, shortest)), 1.5 * self.problem.times.step_seconds)

    def _work(self, step: int) -> Settings:
        if self.problem.config.algorithm.name == "fedsgd":
            return {}
        if (power := self.problem.first_work + step) >= 0:
            return {"train.epochs": 2**power}
        return {"train.steps": max(1, round(self.problem.mean_steps * 2.0**power))}

    def _interval(self, config: Config, evaluations: int) -> int:
        rounds: float = config.rounds
        if self.problem.times and config.stop.fleet_seconds:
            rounds = min(
                rounds, config.stop.fleet_seconds / self.problem.times.round_seconds(config)
            )
        return max(1, int(rounds / evaluations))


def repeatable(config: Config) -> Settings:
    """Return the settings that make a private run on public data repeatable."""
    return {"privacy.noise": "seeded"} if config.privacy.clip else {}


def _valid(settings: Settings) -> Config | None:
    try:
        return checked(settings)
    except InputError:
        return None


def _algorithm_of(settings: Settings) -> Algorithm:
    keys = ("algorithm.name", "algorithm.server", "algorithm.schedule")
    return to_config({key: settings.get(key) for key in keys}).algorithm


def _rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")
