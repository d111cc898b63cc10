"""Whom each selector chooses, what it is told, and what its questions cost."""

import json
import math
from collections import Counter

import numpy as np
import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import InputError, RunError
from fedpace.runs.replay import prepare_replay
from fedpace.server.selection.oort import Oort
from fedpace.server.state import Seen
from tests.support import memory, reference, toy
from tests.support.helpers import examples, on_both_engines, record, table
from tests.support.processes import timeless

# The model has 60 bytes, which take 1 s at this speed.
LINK = {"down_mbps": 480e-6, "latency": 0.25}
SPY = """
import json, fedpace
class Spy(fedpace.Selector):
    wants_loss_rms = True
    def select(self, candidates, count):
        with open({log!r}, "a") as file:
            print(json.dumps([self.clock, dict(self.seen)]), file=file)
        return {choice}
"""


def own(folder, choice="candidates[:count]"):
    (folder / "spy.py").write_text(SPY.format(log=str(folder / "log"), choice=choice))
    return f"{folder / 'spy.py'}:Spy"


def told(folder):
    lines = map(json.loads, (folder / "log").read_text().splitlines())
    return [(clock, {user: Seen(*each) for user, each in seen.items()}) for clock, seen in lines]


def losses(w, user):
    x, y = toy.USERS[user][0]
    logits = x @ w[:12].reshape(4, 3) + w[12:]
    return np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]


@on_both_engines
def test_power_of_choice_takes_those_who_lose_most(runner, toy_data, start):
    keys = {"selection__name": "power-of-choice", "selection__candidates": 5}
    run, w = runner(toy.settings(toy_data, train__clients_per_round=2, rounds=4, **keys)), start
    for number, cohort in reference.cohorts(run):
        assert set(cohort) == set(sorted(reference.SIZES, key=lambda u: losses(w, u).mean())[-2:])
        w = w + reference.mean(reference.changes(w, number, cohort))


@pytest.mark.parametrize(
    ("loss", "polled", "batches"), [("full", 5, 9), ("batch", 5, 1), ("last", 0, 0)]
)
def test_asking_for_losses_is_charged(quick, toy_data, tmp_path, loss, polled, batches):
    keys = {"selection__name": "power-of-choice", "selection__candidates": 5}
    keys |= {"fleet__devices": [LINK | {"step_rate": 2}], "selection__loss": loss}
    run = quick(toy.settings(toy_data, train__clients_per_round=2, train__steps=4, **keys))
    asking = (1.5 + batches / 3 / 2) * bool(polled)
    for row in table(run, "rounds"):
        assert int(row["bytes_down"]) == 60 * (2 + polled)
        assert float(row["selection_seconds"] or 0) == pytest.approx(asking)
        assert float(row["fleet_seconds"]) == pytest.approx(asking + 1.5 + 2)
    again = memory.finish(prepare_replay(run, {}, tmp_path / "again").run)
    for name in ("fleet_seconds", "bytes_down", "model_sha256"):
        assert [r[name] for r in table(again, "rounds")] == [r[name] for r in table(run, "rounds")]


def test_a_throttled_node_is_slow_to_give_its_loss(quick, toy_data):
    keys = {"selection__name": "power-of-choice", "selection__candidates": 5}
    run = quick(
        toy.settings(toy_data, train__clients_per_round=2, **keys), memory.devices(toy_data, 2)
    )
    assert float(table(run, "rounds")[0]["selection_seconds"]) == pytest.approx(9 / 3 / 2)


def test_candidates_are_drawn_by_size(quick, toy_data):
    keys = {"selection__name": "power-of-choice", "selection__candidates": 1, "rounds": 200}
    run = quick(toy.settings(toy_data, train__clients_per_round=1, train__steps=1, **keys))
    share = np.mean([row["user"] == "é" for row in table(run, "ledger")])
    assert share == pytest.approx(41 / 69, abs=0.1)


@on_both_engines
@pytest.mark.also_on_jax
def test_a_selector_is_told_the_losses_of_kept_work(runner, toy_data, start, tmp_path):
    runner(toy.settings(toy_data, selection__name=own(tmp_path), rounds=2))
    (clock, first), (_, second) = told(tmp_path)
    assert (clock, first) == (None, {})
    for user, size in reference.SIZES.items():
        assert second[user][:5] == (1, 1, "complete", None, size)
        assert second[user].loss_rms == pytest.approx(
            np.sqrt(np.mean(losses(start, user) ** 2)), rel=1e-5
        )


def test_nothing_is_known_of_a_user_who_was_not_waited_for(quick, toy_data, tmp_path):
    fleet = {"fleet__devices": [{"user": "b", "step_rate": 0.01}, {"step_rate": 2}]}
    fleet |= {"fleet__over_selection": 0.25, "train__clients_per_round": 4, "train__steps": 4}
    quick(toy.settings(toy_data, selection__name=own(tmp_path), rounds=2, **fleet))
    clock, seen = told(tmp_path)[1]
    assert (clock, seen["b"], seen["c"].seconds) == (2, Seen(1, 1, "late", 2), 2)


def oort(seen, sizes=None, number=10, seed=0, steps=1, **keys):
    keys = {f"selection.{key}": value for key, value in keys.items()}
    selector = Oort(to_config({"selection.name": "oort", "train.steps": steps} | keys))
    selector.seen, selector.sizes = seen, sizes or dict.fromkeys(seen, 10)
    selector.state, selector.round, selector.turn = {}, number, 0
    selector.rng = np.random.default_rng(seed)
    return selector


def visit(utility, seconds=1.0, number=9):
    return Seen(number, 2, "complete", seconds, 10, 1.0, utility / 10)


def test_oorts_score():
    seen = {"a": visit(10, number=9), "b": visit(30, number=1), "c": visit(50, number=4)}
    bonus = [math.sqrt(0.1 * math.log(10) / last) for last in (9, 1, 4)]
    assert oort(seen).scores(list(seen)) == pytest.approx(np.add([0, 0.5, 1], bonus))


def test_oort_exploits_the_useful_and_quick_and_explores_the_large():
    seen = {f"dull{n}": visit(1) for n in range(20)}
    seen |= {"useful": visit(100), "slow": visit(100, seconds=3)}
    sizes = dict.fromkeys(seen, 10) | {f"new{n:02}": 1 + n for n in range(30)}
    picks = Counter()
    for seed in range(100):
        selector = oort(seen, sizes, seed=seed, explore=0.5, explore_decay=1, steps=2)
        picks.update(selector.select(sorted(sizes), 2))
    assert picks.pop("useful") == 100
    assert sorted(picks) == [f"new{n}" for n in range(25, 30)]
    assert "slow" in oort(seen, explore=0, explore_floor=0, pace=1).select(sorted(seen), 2)


def test_oort_explores_by_the_samples_that_a_user_would_train_on():
    sizes = {f"small{n}": 5 for n in range(20)} | {f"full{n}": 20 + 500 * n for n in range(20)}
    picks = {oort({}, sizes, seed=seed).select(sorted(sizes), 1)[0] for seed in range(200)}
    assert picks == {f"full{n}" for n in range(20)}


@pytest.mark.parametrize(("later", "pace"), [(10.5, 0.15), (20, 0.1), (70, 0.05)])
def test_oorts_pacer(later, pace):
    selector = oort({"a": visit(0)})
    for number in range(2, 42):
        selector.round, selector.seen = (
            number,
            {"a": visit(10 if number <= 21 else later, 1, number - 1)},
        )
        selector.select(["a"], 1)
    assert selector.state["pace"] == pytest.approx(pace)


@pytest.mark.parametrize("name", ["fedavg", "fedbuff"])
def test_oort_comes_to_prefer_quick_devices(quick, name):
    fleet = [{"name": "slow", "step_rate": 1}, {"name": "quick", "step_rate": 10}]
    keys = {"selection.name": "oort", "fleet.devices": fleet, "train.steps": 2, "rounds": 30}
    keys |= {"train.concurrency": 4 if name == "fedbuff" else None, "train.clients_per_round": 3}
    run = quick(keys | {"algorithm.name": name})
    slow = {row["user"] for row in table(run, "users") if row["device"] == "slow"}
    assert np.mean([row["user"] in slow for row in table(run, "ledger")[-40:]]) < 0.1
    assert memory.replays_exactly(run)


def test_the_manuals_selector_replays_without_its_file(quick, toy_data, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(examples("how-to/own-algorithm.md", "python")[1])
    assert len(file.read_text().splitlines()) < 20
    keys = {"fleet__devices": [{"user": "b", "step_rate": 0.1}, {"step_rate": 9}], "rounds": 9}
    keys |= {"selection__name": f"{file}:Impatient", "selection__options__limit": 10}
    run = quick(toy.settings(toy_data, train__clients_per_round=2, **keys))
    assert Counter(row["user"] for row in table(run, "ledger"))["b"] == 1
    assert record(run)["notes"] == []
    file.unlink()
    again = memory.finish(prepare_replay(run, {}, tmp_path / "again").run)
    assert timeless(again, "rounds") == timeless(run, "rounds")


@pytest.mark.parametrize(
    ("choice", "cause"),
    [
        ("None", "list of 1 to 2 different users"),
        ("[]", "list of 1 to 2"),
        ("candidates", "list of 1 to 2"),
        ("['b', 'b']", "different users"),
        ("['empty']", "chose 'empty', who is no candidate"),
        ("self.losses(['nobody'])", "asks 'nobody'"),
        ("1 / 0", "at line 8: ZeroDivisionError"),
        ("self.state.update(a={1}) or ['b']", r"state\['a'\] is no array"),
    ],
)
def test_an_own_selectors_mistakes_are_named(quick, toy_data, tmp_path, choice, cause):
    with pytest.raises(RunError, match=cause):
        quick(
            toy.settings(
                toy_data, selection__name=own(tmp_path, choice), train__clients_per_round=2
            )
        )


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("selection.name=ort", "Did you mean oort"),
        ("selection.explore=0.5", "goes with oort"),
        ("selection.name=a.py:B selection.candidates=20", "goes with power-of-choice"),
        ("selection.name=power-of-choice selection.candidates=5", "fewer than the 10"),
        ("selection.name=oort selection.options.a=1", "file of your own"),
        ("selection.name=oort privacy.clip=1 privacy.noise_multiplier=1", "no uniform sample"),
    ],
)
def test_refusals(words, cause):
    with pytest.raises(InputError, match=cause):
        to_config(dict(word.split("=") for word in words.split()))
