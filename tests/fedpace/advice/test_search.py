"""The search and its space, on scores that are a known function of the settings."""

import math

import pytest

from fedpace.advice.finalists import BASELINE, BEST, RUNNER_UP, finalists
from fedpace.advice.problem import Problem, check_searchable
from fedpace.advice.record import Outcome, Profile
from fedpace.advice.search import Search
from fedpace.advice.space import Candidate, Space
from fedpace.common.config.settings import flatten
from fedpace.common.errors import InputError
from fedpace.common.tasks.metrics import ACCURACY

PHONES = {"fleet.name": "phones"}


def profile(**changes):
    sizes = {"users": 400, "samples": 80_000, "sizes": [200], "bytes_down": 0, "bytes_up": 0}
    return Profile(**{"lr": 0.1, "optimizer": {}, "metric": ACCURACY} | sizes | changes)


class Scored:
    """Stands in for the trials. A score of None is a divergence."""

    def __init__(self, score):
        self.score, self.configs = score, []

    def outcomes(self, configs):
        self.configs += configs
        return [
            Outcome(status="diverged" if score is None else "complete", score=score, loss=1)
            for score in map(self.score, configs)
        ]


def search(given, score, **changes):
    space, trials = Space(Problem(given, profile(**changes))), Scored(score)
    (done := Search(space, trials, lambda _: None)).run()
    return finalists(done), trials.configs


def near(value, best):
    return -abs(math.log2(value / best)) / 100


@pytest.mark.parametrize("best", [0.1 / 2**9, 0.1, 0.1 * 2**6])
def test_it_finds_a_rate_far_outside_its_first_range_and_beside_divergence(best):
    def score(config):
        if config.train.lr <= 3 * best:
            return 0.5 + near(config.train.lr, best) + 0.1 * config.algorithm.is_asynchronous

    chosen, _ = search(PHONES, score)
    assert chosen[BEST].config.algorithm.name == "fedbuff"
    assert chosen[RUNNER_UP].config.algorithm.name != "fedbuff"
    assert chosen[BASELINE].title == "FedAvg"
    for name in (BEST, BASELINE):
        assert chosen[name].config.train.lr == pytest.approx(best, rel=0.01)


def test_a_rate_that_diverges_only_in_a_long_run_is_not_advised():
    def score(config):
        if config.rounds < 200 or config.train.lr < 0.02:
            return 0.5 + near(config.train.lr, 0.4)

    chosen, _ = search({}, score)
    assert chosen[BEST].config.train.lr == max(f.config.train.lr for f in chosen.values()) == 0.0125


def test_it_tunes_the_deadline_the_server_and_the_work_and_stops_poor_trials_early():
    def score(config):
        algorithm, deadline = config.algorithm, config.stragglers.deadline
        if not deadline or config.submodel.is_on:
            return 0.1
        server = 0.1 + near(algorithm.server_lr, 0.04) if algorithm.server == "adam" else 0
        return 0.5 + server + near(deadline, 8) / 2 + near(config.train.lr, 0.1)

    devices = {"fleet.devices": [{"step_rate": 2.5}], "stop.fleet_seconds": 1600}
    chosen, configs = search(devices, score)
    assert chosen[BEST].title == "FedProx with a deadline and server Adam"
    assert chosen[BEST].settings["algorithm.server_lr"] == 0.04
    assert chosen[BEST].settings["stragglers.deadline"] in (4, 8)
    budgets = [config.stop.fleet_seconds for config in configs]
    assert budgets.count(100) > 3 * budgets.count(400) > 3 * budgets.count(1600) > 0
    assert {config.seed for config in configs} == {100_000}


@pytest.mark.parametrize(
    "given",
    [
        PHONES | {"train.lr": 0.03, "train.steps": 7, "eval.every": 3},
        PHONES | {"algorithm.name": "fedyogi", "train.clients_per_round": 5},
        PHONES | {"algorithm.name": "fedbuff", "train.concurrency": 30},
        PHONES | {"stragglers.deadline": 9, "selection.name": "oort"},
        PHONES | {"algorithm.name": "fedsgd"},
        PHONES | {"privacy.secure_aggregation": True, "algorithm.personal": "fedper"},
        {"stragglers.share": 0.5, "stragglers.unit": "epoch", "rounds": 32},
        {"algorithm.name": "central"},
    ],
    ids=lambda given: ",".join(given),
)
def test_given_keys_stay_fixed_even_where_fedavg_would_be_better(given):
    def score(config):
        return 0.5 + near(config.train.lr, 0.4) + 0.1 * (config.algorithm.name == "fedavg")

    chosen, configs = search(given, score)
    for name in chosen.keys() - {BASELINE}:
        assert given.items() <= flatten(chosen[name].config.model_dump()).items()
    always = {key: value for key, value in given.items() if key.startswith(("train.lr", "eval."))}
    assert all(always.items() <= flatten(c.model_dump()).items() for c in configs)
    assert chosen[BASELINE].config.algorithm.name == "fedavg"


@pytest.mark.parametrize(
    ("cohort", "users", "at_once"), [(None, 400, 10), (50, 400, 50), (50, 7, 7)]
)
def test_every_method_has_as_many_users_at_a_time(cohort, users, at_once):
    space = Space(Problem(PHONES, profile(users=users), cohort))
    configs = [space.config(Candidate(method)) for method in space.methods]
    assert len(configs) >= 6
    assert {config.train.concurrency or config.cohort for config in configs} == {at_once}


def test_the_default_budget_is_five_passes_of_fedavg():
    # A trip is 20 steps at 2 a second, and 1 MB each way at 8 Mbit/s. A pass is 40 rounds.
    given = {
        "fleet.devices": [{"step_rate": 2, "down_mbps": 8, "up_mbps": 8}],
        "train.batch_size": 10,
    }
    problem = Problem(given, profile(bytes_down=10**6, bytes_up=10**6))
    assert problem.budget == {"stop.fleet_seconds": 5 * 40 * (10 + 2)}
    assert "2,400 s of fleet time, in which FedAvg would take about 200" in problem.budget_sentence
    assert Problem({}, profile()).budget == {"rounds": 200}
    assert Problem(given | {"rounds": "7"}, profile()).budget == {"rounds": 7}


def test_users_with_much_data_start_from_a_part_of_an_epoch():
    space = Space(Problem(PHONES, profile(users=10, samples=64_000, sizes=[6400])))
    # Five passes are five rounds, so a sixteenth of an epoch's 320 steps gives 80.
    assert space.config(Candidate("plain")).train.steps == 20


def test_the_first_deadline_leaves_time_for_a_step():
    given = {"fleet.devices": [{"step_rate": 2}], "train.steps": 1, "stop.fleet_seconds": 30}
    assert (
        Space(Problem(given, profile())).config(Candidate("partial work")).stragglers.deadline > 0.5
    )


def test_a_compiled_optimiser_is_kept_while_its_rate_is_tuned():
    given = {"model.name": "/model.py:build"}
    compiled = profile(lr=0.001, optimizer={"train.optimizer": "compiled"})
    train = Space(Problem(given, compiled)).config(Candidate("plain", lr=1)).train
    assert (train.optimizer, train.lr) == ("compiled", 0.002)


@pytest.mark.parametrize(
    ("given", "is_public", "message"),
    [
        ({"privacy.clip": 1, "privacy.epsilon": 4}, False, "none of that counts in privacy.eps"),
        ({}, True, "does nothing without privacy.clip"),
        (PHONES | {"fleet.clock": "real"}, False, "simulated clock"),
        ({"stragglers.deadline": 3}, False, "simulated clock"),
        ({"stop.fleet_seconds": 3}, False, "needs devices"),
        ({"stop.target": 0.5, "eval.validation": 0.1}, False, "stop.target"),
        ({"eval.validation": 0}, False, "chooses on validation data"),
        ({"train.lr": "0.1,0.2"}, False, "To have it searched, omit it"),
        ({"rounds": 0}, False, "trains nothing"),
    ],
)
def test_what_cannot_be_searched_is_refused(given, is_public, message):
    with pytest.raises(InputError, match=message):
        check_searchable(given, is_public)


def test_fedavg_that_is_given_by_name_is_chosen_at_the_whole_budget():
    def score(config):
        return 0.5 + near(config.train.lr, 0.1 if config.rounds == 200 else 0.4)

    chosen, _ = search({"algorithm.name": "fedavg", "algorithm.server_lr": 1}, score)
    assert (chosen[BEST].config.train.lr, chosen[BEST].share) == (0.1, 1)
