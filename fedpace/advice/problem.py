"""What the user asks advice on: the settings that stay fixed, and the budget of a run."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedpace.advice.record import Outcome, Profile
from fedpace.advice.timing import FleetTimes, planned_steps
from fedpace.common.config import Config
from fedpace.common.config.settings import Settings, override
from fedpace.common.errors import InputError
from fedpace.common.tasks.metrics import METRICS
from fedpace.report import wording
from fedpace.studies.points import checked

# A default budget lets FedAvg pass over the data this often, or take this many steps if that is
# more, within the usual number of rounds.
PASSES, FEWEST_STEPS, MOST_ROUNDS = 5, 10_000, 200
# If the budget has fewer rounds of a whole epoch, the search starts from shorter trips.
FEWEST_ROUNDS = 64
# The share of the budget that the trials of each stage get, unless that is fewer rounds than this.
SHARES, TRIAL_ROUNDS = (1 / 16, 1 / 4, 1.0), 3
# Under this many samples, more are held out. Trials repeat at up to three seeds, each with another
# split, until they have been scored on enough samples.
SMALL_DATA, ENOUGH_HELD_OUT, MOST_REPEATS = 5000, 500, 3
# The keys that make a run something other than FedAvg. Personal models and a robust aggregate are
# requirements, and stay.
_NOT_FEDAVG = (
    *("algorithm.", "selection.", "submodel."),
    *("fleet.over_selection", "train.concurrency", "train.planner"),
)
_REQUIREMENTS = ("personal", "personal_layers", "ditto_lambda", "aggregate", "trim", "krum_keep")
TUNED_KEYS = (
    *("train.lr", "algorithm.server_lr", "train.epochs", "train.steps", "stragglers.deadline"),
    "train.clients_per_round",
)


def check_searchable(given: Settings, public_data: bool) -> None:
    """Refuse settings under which a search would leak, or could not be repeated."""
    for key, value in given.items():
        if key in TUNED_KEYS and (isinstance(value, list) or "," in str(value)):
            raise InputError(f"{key} = {value} should be one number. To have it searched, omit it.")
    config = checked(given)
    if config.privacy.clip and not public_data:
        raise InputError(
            "A search trains and scores on the data many times, and none of that counts in "
            "privacy.epsilon. Search on public or synthetic data that is like yours, and declare "
            "it with --public-data. Then run best.toml with the private data as data.path."
        )
    if public_data and not config.privacy.clip:
        raise InputError("--public-data does nothing without privacy.clip. Leave it out.")
    if config.fleet.clock == "real" or (config.stragglers.deadline and not config.fleet.members):
        raise InputError(
            "Advice compares runs on a simulated clock, and these would use the real one. Give "
            "fleet.name or fleet.file, and leave out fleet.clock."
        )
    if config.stop.fleet_seconds and not config.fleet.members:
        raise InputError("stop.fleet_seconds needs devices. Give fleet.name or fleet.file.")
    if config.stop.target:
        raise InputError(
            "Advice compares scores at the end of a budget, and stop.target would make them all "
            "alike. Leave it out."
        )
    if not config.rounds:
        raise InputError("rounds = 0 trains nothing, so there is nothing to advise on. Raise it.")
    if "eval.validation" in given and not config.eval.validation:
        raise InputError("Advice chooses on validation data. Raise eval.validation, or omit it.")


def profiling_config(given: Settings) -> Config:
    """Return a run of one step by each of a few users, which shows the model's and data's sizes."""
    dropped = ("stop.", "stragglers.", "submodel.", "fleet.", "train.planner")
    kept = {key: value for key, value in given.items() if not key.startswith(dropped)}
    return checked(override(kept, {"rounds": 1, "train.steps": 1, "eval.users": 2}))


@dataclass(frozen=True)
class Problem:
    """The user's settings, with what follows from them for all trials."""

    given: Settings
    profile: Profile
    cohort: int | None = None
    """How many users may train at once, if the user has said so apart from the settings."""

    def __post_init__(self) -> None:
        for key in ("train.clients_per_round", "train.concurrency") if self.cohort else ():
            if key in self.given:
                raise InputError(f"--cohort and {key} both say how many users train. Keep one.")

    @cached_property
    def config(self) -> Config:
        """The config of the user's settings alone."""
        return checked(self.given)

    @cached_property
    def users_at_once(self) -> int:
        """How many users train at a time, which is the same for all methods."""
        given = self.config.train.concurrency if "train.concurrency" in self.given else None
        is_buffer = self.config.algorithm.is_asynchronous
        by_default = Config().cohort if is_buffer else self.config.cohort
        return min(self.cohort or given or by_default, self.profile.users)

    @cached_property
    def fedavg(self) -> Settings:
        """The user's settings without those that choose another method than FedAvg."""
        required = {f"algorithm.{key}" for key in _REQUIREMENTS}
        kept = {
            k: v for k, v in self.given.items() if k in required or not k.startswith(_NOT_FEDAVG)
        }
        # It may have been a buffer's size, or that of a cohort before over-selection.
        if self.config.algorithm.is_asynchronous or self.config.fleet.over_selection:
            kept.pop("train.clients_per_round", None)
        return {"train.clients_per_round": self.users_at_once} | kept

    @cached_property
    def times(self) -> FleetTimes | None:
        """The fleet's times, or None if the budget is only in rounds."""
        has_time = "stop.fleet_seconds" in self.given or "rounds" not in self.given
        is_timed = has_time and self.config.fleet.members and not self.config.algorithm.baseline
        return FleetTimes(self.config, self.profile) if is_timed else None

    @cached_property
    def mean_steps(self) -> float:
        """The mean steps of a trip with the user's own local work, by default an epoch."""
        return float(planned_steps(self.config, np.array(self.profile.sizes)).mean())

    @cached_property
    def budget(self) -> Settings:
        """The keys that end a run."""
        if given := {k: v for k, v in self._limits.items() if k in self.given}:
            return given
        if not self.times:
            return {"rounds": max(FEWEST_ROUNDS, round(self._default_rounds))}
        return {"stop.fleet_seconds": float(f"{self._default_rounds * self._round_seconds:.2g}")}

    @cached_property
    def first_work(self) -> int:
        """The local work that the search starts from, as a power of two of an epoch."""
        if self.given.keys() & {"train.epochs", "train.steps"}:
            return 0
        rounds = self._default_rounds if "rounds" not in self.given else FEWEST_ROUNDS
        if seconds := self.budget.get("stop.fleet_seconds"):
            rounds = seconds / self._round_seconds
        return max(self.least_work, min(0, round(math.log2(rounds / FEWEST_ROUNDS))))

    @cached_property
    def shares(self) -> list[float]:
        """The share of the budget that the trials of each stage get."""
        rounds: float = self.budget.get("rounds", math.inf)
        if seconds := self.budget.get("stop.fleet_seconds"):
            rounds = min(rounds, seconds / self._round_seconds / 2**self.first_work)
        return [min(1, max(share, TRIAL_ROUNDS / rounds)) for share in SHARES]

    @property
    def least_work(self) -> int:
        """The power of two of an epoch at which a trip has one step."""
        return -int(math.log2(self.mean_steps))

    @cached_property
    def validation(self) -> float:
        """The share of each user's training samples on which trials are scored."""
        by_default = 0.2 if self.profile.samples < SMALL_DATA else 0.1
        share = self.config.eval.validation or min(0.5, max(by_default, self._least_share))
        if (largest := max(self.profile.sizes)) < 2:
            raise InputError(
                "Almost no user has two training samples, so none can be held out to choose by. "
                "Prepare the data with fewer and larger users."
            )
        if share * largest < 1:
            raise InputError(
                f"eval.validation = {share:g} holds out no sample of almost any user, so nothing "
                "could choose among the trials. Raise it, or omit it."
            )
        return share

    @property
    def repeats(self) -> int:
        """The number of seeds at which each trial runs."""
        held_out = self.validation * self.profile.samples
        return min(MOST_REPEATS, math.ceil(ENOUGH_HELD_OUT / held_out))

    @property
    def chooses_by_loss(self) -> bool:
        """Whether so few samples are held out that the best accuracy or AUC would be mostly luck.
        The loss varies far less, but is no guide to a score that weighs the classes."""
        is_few = self.repeats * self.validation * self.profile.samples < ENOUGH_HELD_OUT
        is_like_loss = self.profile.metric.name in ("accuracy", "auc")
        return is_few and is_like_loss and not self.config.train.class_weight

    def merit(self, outcome: Outcome) -> tuple[float, float]:
        """Return a sort key by which higher is better. The loss settles equal scores."""
        loss = -math.inf if outcome.loss is None else -outcome.loss
        score = -math.inf if outcome.score is None else self.profile.metric.merit(outcome.score)
        return (loss, score) if self.chooses_by_loss else (score, loss)

    def describe(self, outcome: Outcome) -> str:
        """Return the number by which a trial is ranked, with its name."""
        metric = METRICS["loss"] if self.chooses_by_loss else self.profile.metric
        value = outcome.loss if self.chooses_by_loss else outcome.score
        return f"{metric.title} {metric.show(value)}"

    @property
    def budget_sentence(self) -> str:
        """A sentence that says what the budget is, and where it comes from."""
        amounts = (wording.cost(key.removeprefix("stop."), v) for key, v in self.budget.items())
        amount, (key, *_) = " or ".join(amounts), self.budget
        if key in self.given:
            return f"The budget of a run is {amount}."
        if not self.times:
            cause = (
                "" if self.config.fleet.members else "There is no fleet, so time does not count. "
            )
            return f"{cause}The budget of a run is {amount}. Set rounds for another."
        rounds = wording.count(max(1, round(self._default_rounds)), "round")
        return (
            f"The budget of a run is {amount}, in which FedAvg would take about {rounds} on these "
            "devices. Set stop.fleet_seconds for another."
        )

    @property
    def _limits(self) -> Settings:
        return {"stop.fleet_seconds": self.config.stop.fleet_seconds, "rounds": self.config.rounds}

    @property
    def _least_share(self) -> float:
        """The share at which the median user holds out one sample."""
        return math.ceil(100 / float(np.median(self.profile.sizes))) / 100

    @cached_property
    def _default_rounds(self) -> float:
        by_passes = PASSES * self.profile.users / (self.config.train.epochs or 1)
        trips = max(by_passes, FEWEST_STEPS / self.mean_steps)
        return min(MOST_ROUNDS, trips / self.users_at_once)

    @cached_property
    def _round_seconds(self) -> float:
        assert self.times
        waiting = {"clients_per_round": self.users_at_once, "concurrency": None}
        return self.times.round_seconds(
            self.config.with_values(train=waiting, fleet={"over_selection": 0})
        )
