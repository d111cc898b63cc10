"""Real nodes, with their answers spoiled on the way."""

import numpy as np
import pytest

from fedpace.common.errors import RunError
from fedpace.common.protocol.evaluation import EvaluateRequest
from fedpace.common.protocol.messages import MALFORMED, Response, RpcFailure
from fedpace.common.protocol.training import TrainRequest
from tests.support import memory, toy
from tests.support.helpers import command, record, table


def spoiling(spoil, when):
    def meddle(transport, node, request, response):
        if isinstance(request.content, TrainRequest) and when(request.content):
            return spoil(response)

    return meddle


def bias(array):
    return lambda response: Response(response.content, [response.arrays[0], array])


def result(**changes):
    return lambda response: Response(response.content.model_copy(update=changes), response.arrays)


def raising(_):
    return RpcFailure.because_of(MemoryError("out of \x1bmemory"))


NAN = bias(np.float32([0, np.nan, 0]))
SPOILS = {
    "nan": (NAN, "NaN"),
    "infinite": (bias(np.float32([0, np.inf, 0])), "NaN or infinite"),
    "broadcastable": (bias(np.float32([0])), "wrong shapes"),
    "float64": (bias(np.zeros(3)), "wrong shapes or types"),
    "unreadable": (lambda _: MALFORMED, "malformed"),
    "negative steps": (result(steps=-1), "step count"),
    "extra steps": (result(steps=99), "step count"),
    "nan loss": (result(loss=float("nan")), "NaN"),
    "negative time": (result(seconds=-1), "time is impossible"),
}


@pytest.fixture(scope="module")
def without_b(quick, toy_data):
    return quick(toy.settings(toy_data), None, spoiling(raising, lambda task: task.user == "b"))


def test_an_error_loses_that_user_only(without_b):
    rows = {(r["user"] == "b", r["status"], r["note"]) for r in table(without_b, "ledger")}
    assert rows == {(True, "lost", "MemoryError: out of memory"), (False, "complete", "")}


@pytest.mark.parametrize("name", SPOILS)
def test_a_bad_reply_is_rejected_and_leaves_no_trace(quick, toy_data, without_b, name):
    spoil, cause = SPOILS[name]
    run = quick(toy.settings(toy_data), None, spoiling(spoil, lambda task: task.user == "b"))
    rows = [row for row in table(run, "ledger") if row["user"] == "b"]
    assert [(row["status"], row["weight"]) for row in rows] == [("rejected", "0")] * 3
    assert cause in rows[0]["note"]
    assert record(run)["model_sha256"] == record(without_b)["model_sha256"]


def test_a_round_with_nothing_usable_leaves_the_model(quick, toy_data):
    run = quick(toy.settings(toy_data), None, spoiling(NAN, lambda task: task.round == 2))
    first, second, third = table(run, "rounds")
    assert first["model_sha256"] == second["model_sha256"] != third["model_sha256"]
    assert (second["train_loss"], record(run)["status"]) == ("", "complete")


def test_nodes_that_only_fail_end_the_run(tmp_path, toy_data):
    with pytest.raises(RunError, match="No reply was usable for 3 rounds: MemoryError"):
        memory.start(tmp_path, toy.settings(toy_data, rounds=50), None, spoiling(raising, bool))
    assert record(tmp_path)["status"] == "failed"


def test_a_diverging_run_says_so(tmp_path, toy_data):
    words = toy.words(toy_data, rounds=50, train__lr=1e38, train__epochs=9)
    assert "diverged" in command("run", *words, "-o", tmp_path, code=1).stderr
    assert record(tmp_path)["status"] == "diverged"
    assert record(tmp_path)["rounds_done"] == len(table(tmp_path, "rounds")) < 50


def test_a_failed_evaluation_covers_the_other_nodes_users(quick, toy_data):
    def meddle(transport, node, request, response):
        if isinstance(request.content, EvaluateRequest) and node.name == "node-2":
            return raising(response)

    run = quick(toy.settings(toy_data, rounds=1), memory.devices(toy_data, None, None), meddle)
    covered = sum(int(u["test_samples"]) for u in table(run, "users") if u["node"] == "node-1")
    assert int(table(run, "rounds")[0]["test_samples"]) == covered
    assert "A node did not evaluate: MemoryError: out of memory" in record(run)["notes"]
