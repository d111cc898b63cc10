"""Runs on more users than any round may look at, and evaluating a sample of them."""

import hashlib
import json

import numpy as np
import pytest

import fedpace
from fedpace.common.data.dataset import Dataset
from fedpace.common.protocol.evaluation import EvaluateRequest
from fedpace.server.selection.candidates import CandidatePool
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, toy
from tests.support.helpers import record, saved_weights, table
from tests.support.processes import assert_same

DEVICES = [{"step_rate": 9, "availability": 0.2}, {"step_rate": 1, "availability": 0.6}]
TRACED = {"fleet.devices": DEVICES, "fleet.trace": "generated-day-night"}
KINDS = {
    "plain": {},
    "scaffold": {"algorithm.name": "scaffold", "fleet.devices": DEVICES},
    "fedbuff": TRACED | {"algorithm.name": "fedbuff"},
    "live": {"algorithm.name": "fedbuff"},
    "oort": TRACED | {"selection.name": "oort"},
    "power-of-choice": TRACED | {"selection.name": "power-of-choice"},
}


def settings(data, **changes):
    return toy.settings(data, rounds=4, eval__users=30, **changes)


@pytest.mark.parametrize("kind", KINDS)
def test_no_round_lists_the_users(quick, many_users, monkeypatch, kind):
    def listed(pool):
        assert pool.is_everybody
        return pool.users

    monkeypatch.setattr(CandidatePool, "listed", property(listed))
    monkeypatch.setattr("fedpace.server.timing.availability.AvailabilityMask.everyone", None)
    run = quick(settings(many_users) | KINDS[kind], memory.devices(many_users, None, 50))
    assert [row["status"] for row in table(run, "ledger")] == ["complete"] * 20
    assert memory.replays_exactly(run)
    if kind not in ("plain", "live"):
        short = quick(
            settings(many_users) | KINDS[kind] | {"rounds": 2}, memory.devices(many_users, None, 50)
        )
        longer = RunFolder(short)
        longer.record.config = longer.record.config.model_copy(update={"rounds": 4})
        assert_same(memory.finish(longer, memory.devices(many_users, None, 50)), run)


def test_a_run_that_listed_its_many_users_replays_from_its_ledger(quick, many_users, monkeypatch):
    keys = settings(many_users) | {"fleet.devices": DEVICES}
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("fedpace.server.federation.MANY_USERS", 10**9)
        listed = quick(keys)
    assert table(listed, "ledger") != table(quick(keys), "ledger")
    assert memory.replays_exactly(listed)


def test_a_start_reads_no_sample_and_has_the_released_fingerprint(quick, many_users, monkeypatch):
    dataset, digests = Dataset.open(many_users), {}
    for user in dataset.users:
        splits = (dataset.stored(user, split) for split in ("train", "test"))
        whole = b"".join(f"{len(y)};".encode() + x.tobytes() + y.tobytes() for x, y in splits)
        digests[user] = hashlib.sha256(whole).hexdigest()[:32]
    expected = hashlib.sha256(json.dumps([[[4], 3, [], False], digests]).encode()).hexdigest()
    monkeypatch.setattr(Dataset, "stored", None)
    monkeypatch.setattr("fedpace.server.population.USERS_AT_ONCE", 999)
    run = quick(toy.settings(many_users, rounds=0))
    assert record(run)["dataset"]["fingerprint"] == expected
    assert "eval.users" in record(run)["notes"][0]


def test_the_sample_is_fixed_and_scored_as_numpy_scores_it(quick, many_users):
    asked = []

    def note(transport, node, request, response):
        asked.extend(request.content.users if isinstance(request.content, EvaluateRequest) else [])

    run = quick(settings(many_users, eval__every=1), memory.devices(many_users, None, None), note)
    scored = {row["user"]: row for row in table(run, "users") if row["test_accuracy"]}
    assert len(scored) == 30 and sorted(asked) == sorted([*scored] * 4)
    assert not record(run)["notes"]
    (kernel, bias), dataset = saved_weights(run), Dataset.open(many_users)
    tests = [dataset.read(user, "test") for user in scored]
    hits = np.concatenate([(x @ kernel + bias).argmax(axis=1) == y for x, y in tests])
    last = table(run, "rounds")[-1]
    assert (float(last["test_accuracy"]), int(last["test_samples"])) == (hits.mean(), len(hits))
    assert fedpace.load(run).users.where(user=min(scored))["test_accuracy"] != [None]

    def sample_of(**changes):
        rows = table(quick(settings(many_users, **changes)), "users")
        return {row["user"] for row in rows if row["test_accuracy"]}

    assert sample_of(algorithm__name="fedprox") == scored.keys() != sample_of(seed=1)


def test_a_sample_has_test_and_validation_data_where_users_are_held_out(quick, tmp_path):
    rng = np.random.default_rng(0)
    source = rng.random((400, 4)), rng.integers(3, size=400), np.arange(400) // 10
    data = fedpace.prepare(source, tmp_path / "data", t="user", tf=0.8).path
    last = table(quick(toy.settings(data, eval__users=3, eval__validation=0.2)), "rounds")[-1]
    assert last["test_samples"] == "30" and last["validation_accuracy"]
    everyone = quick(toy.settings(data, eval__users=9))
    assert table(everyone, "rounds")[-1]["test_samples"] == "80"
    assert "Only 8 users have test data" in record(everyone)["notes"][0]


def test_an_evaluation_in_many_messages_is_the_same(quick, toy_data, monkeypatch):
    whole = quick(toy.settings(toy_data, eval__validation=0.2))
    monkeypatch.setattr("fedpace.server.rounds.evaluation.USERS_PER_MESSAGE", 2)
    assert_same(quick(toy.settings(toy_data, eval__validation=0.2)), whole)
