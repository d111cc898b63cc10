"""Whatever the config, the faults and the overrides, a ledger is true of its model."""

import random
from collections import Counter

import numpy as np
import pytest

from fedpace.common.protocol.messages import MALFORMED, RpcFailure
from fedpace.common.protocol.training import TrainRequest
from fedpace.runs.replay import prepare_replay
from tests.support import memory, toy
from tests.support.helpers import record, table
from tests.support.processes import timeless
from tests.support.reference import assert_reached, changes, cohorts

CHANGEABLE = {
    "algorithm.partial_work": ["keep", "drop"],
    "algorithm.mu": [0, 0.5],
    "algorithm.weighting": ["samples", "work", "uniform"],
    "compression.method": ["none", "topk"],
}


def random_settings(rng):
    settings = {key: rng.choice(values) for key, values in CHANGEABLE.items()}
    settings |= {"rounds": 4, "train.clients_per_round": rng.randint(1, 4), "train.epochs": 3}
    source = rng.choice(["drawn", "measured", "virtual", "virtual", "real", "real"])
    if source == "drawn":
        return settings | {"stragglers.share": rng.random()}
    settings["stragglers.deadline"] = rng.choice([None, 0.3, 1, 1])
    if source == "measured":
        return settings
    devices = [
        {"step_rate": rng.uniform(2, 30), "jitter": 0.5, "up_mbps": rng.uniform(2e-4, 2e-3)}
        | {"dropout": rng.choice([0, 0.2]), "availability": rng.choice([1, 0.8])}
        for _ in range(3)
    ]
    fleet = {"devices": devices, "clock": source, "over_selection": rng.choice([0, 0.8, 4, 4])}
    return settings | {f"fleet.{key}": value for key, value in fleet.items()}


def whole_updates(settings):
    """Top-k of everything changes what travels, and loses nothing."""
    return settings | ({"compression.share": 1} if "topk" in settings.values() else {})


def assert_true_of_its_model(run, start):
    config, ledger, w = record(run)["config"], table(run, "ledger"), start
    weights = {(int(r["round"]), r["user"].removeprefix("'")): int(r["weight"]) for r in ledger}
    for number, cohort in cohorts(run):
        assert len(cohort) <= config["train"]["clients_per_round"]
        if deltas := changes(w, number, cohort, mu=config["algorithm"]["mu"]):
            shares = [weights.pop((number, user)) for user in deltas]
            w = w + np.average(list(deltas.values()), axis=0, weights=shares)
    assert not any(weights.values())
    assert_reached(run, w, atol=2e-5)
    uploads = Counter(r["round"] for r in ledger if int(r["weight"]) or r["status"] == "rejected")
    size = 15 * (8 if config["compression"]["method"] == "topk" else 4)
    assert all(int(r["bytes_up"]) == size * uploads[r["round"]] for r in table(run, "rounds"))


@pytest.mark.parametrize("seed", range(60))
def test_a_run_its_replay_and_the_replay_of_that(quick, toy_data, start, tmp_path, seed):
    rng = random.Random(seed)

    def meddle(transport, node, request, response):
        # Every other round is spared, so that no run ends for want of usable replies.
        if isinstance(task := request.content, TrainRequest) and task.round % 2 == 0:
            return rng.choice([MALFORMED, RpcFailure("raised", "no"), *[None] * 8])

    settings = toy.settings(toy_data) | whole_updates(random_settings(rng))
    run = quick(settings, memory.devices(toy_data, None, 15), meddle)
    assert_true_of_its_model(run, start)
    for turn in range(2):
        exact = prepare_replay(run, {}, tmp_path / f"exact-{turn}")
        again = memory.finish(exact.run)
        assert table(again, "ledger") == table(run, "ledger")
        assert timeless(again, "rounds") == timeless(run, "rounds")
        overrides = whole_updates({key: rng.choice(values) for key, values in CHANGEABLE.items()})
        run = memory.finish(prepare_replay(run, overrides, tmp_path / f"other-{turn}").run)
        assert_true_of_its_model(run, start)
