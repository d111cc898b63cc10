"""The real ClientApp, with its answers spoiled or delayed on the way."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flwr.app import Array, Error, Message, RecordDict

from client.app import create_app
from common.contents import Survey, TrainResult, TrainTask
from common.errors import RunError
from common.messages import ASSIGN, TRAIN, pack, unpack
from common.settings import to_config
from fedpace.launch import play
from fedpace.nodes import make_node
from fedpace.runtimes.mailbox import MailboxGrid, empty_context
from server.record import RunRecord, Runtime
from server.run_folder import RunFolder
from tests import toy
from tests.helpers import fedpace, record, table


class MeddlingGrid(MailboxGrid):
    def __init__(self, data, meddle, nodes):
        super().__init__()
        self.meddle = meddle
        self.apps = {n: create_app(lambda _, n=n: make_node(f"n{n}", data, None)) for n in nodes}
        self.threads = {n: ThreadPoolExecutor(1) for n in nodes}

    def get_node_ids(self):
        return list(self.apps)

    def send(self, message):
        node = message.metadata.dst_node_id

        def answer():
            reply = self.apps[node](message, empty_context())
            self.deliver(self.meddle(message, reply) or reply)

        self.threads[node].submit(answer)


def run_with(folder, data, meddle, nodes=(2,), **changes):
    config = to_config(toy.settings(data, nodes__timeout=60, **changes))
    with RunFolder(folder, RunRecord(config=config, runtime=Runtime(nodes=len(nodes)))) as run:
        play(run, MeddlingGrid(str(data), meddle, nodes))
    return folder


def spoiling(spoil, when):
    def meddle(message, reply):
        if message.metadata.message_type == TRAIN and when(unpack(message, TrainTask)):
            return spoil(message, reply)

    return meddle


def bias(array):
    return lambda _, reply: reply.content["arrays"].update({"1": array})


def result(**changes):
    def spoil(_, reply):
        reply.content.update(pack(unpack(reply, TrainResult).model_copy(update=changes)))

    return spoil


def raising(message, _):
    return Message(Error(2, "out of \x1b[31mmemory"), reply_to=message)


NAN = bias(Array(np.float32([0, np.nan, 0])))
SPOILS = {
    "nan": (NAN, "NaN"),
    "infinite": (bias(Array(np.float32([0, np.inf, 0]))), "NaN or infinite"),
    "broadcastable": (bias(Array(np.float32([0]))), "wrong shapes"),
    "float64": (bias(Array(np.zeros(3))), "wrong shapes or types"),
    "pickle": (bias(Array("object", (3,), "numpy.ndarray", b"\x80" * 34)), "malformed"),
    "short": (bias(Array("float32", (3,), "numpy.ndarray", b"")), "malformed"),
    "empty": (lambda message, _: Message(RecordDict(), reply_to=message), "malformed"),
    "negative steps": (result(steps=-1), "step count"),
    "extra steps": (result(steps=99), "step count"),
    "nan loss": (result(loss=float("nan")), "NaN"),
}


@pytest.fixture(scope="module")
def without_b(tmp_path_factory, toy_data):
    meddle = spoiling(raising, lambda task: task.user == "b")
    return run_with(tmp_path_factory.mktemp("run"), toy_data, meddle)


def test_an_error_loses_that_user_only(without_b):
    rows = {(r["user"] == "b", r["status"], r["note"]) for r in table(without_b, "ledger")}
    assert rows == {(True, "lost", "out of [31mmemory"), (False, "complete", "")}


@pytest.mark.parametrize("name", SPOILS)
def test_a_bad_reply_is_rejected_and_leaves_no_trace(tmp_path, toy_data, without_b, name):
    spoil, cause = SPOILS[name]
    run = run_with(tmp_path, toy_data, spoiling(spoil, lambda task: task.user == "b"))
    rows = [row for row in table(run, "ledger") if row["user"] == "b"]
    assert [(row["status"], row["weight"]) for row in rows] == [("rejected", "0")] * 3
    assert cause in rows[0]["note"]
    assert record(run)["model_sha256"] == record(without_b)["model_sha256"]


def test_a_round_with_nothing_usable_leaves_the_model(tmp_path, toy_data):
    run = run_with(tmp_path, toy_data, spoiling(NAN, lambda task: task.round == 2))
    first, second, third = table(run, "rounds")
    assert first["model_sha256"] == second["model_sha256"] != third["model_sha256"]
    assert (second["train_loss"], record(run)["status"]) == ("", "complete")


def test_nodes_that_only_fail_end_the_run(tmp_path, toy_data):
    with pytest.raises(RunError, match="No reply was usable for 3 rounds: out of"):
        run_with(tmp_path, toy_data, spoiling(raising, lambda _: True), rounds=50)
    assert record(tmp_path)["status"] == "failed"


def test_a_diverging_run_says_so(tmp_path, toy_data):
    words = toy.words(toy_data, rounds=50, train__lr=1e38, train__epochs=9)
    assert "diverged" in fedpace("run", *words, "-o", tmp_path, code=1).stderr
    assert record(tmp_path)["status"] == "diverged"
    assert record(tmp_path)["rounds_done"] == len(table(tmp_path, "rounds")) < 50


def test_a_late_reply_enters_no_round_and_holds_up_none(tmp_path, toy_data):
    release, asked = threading.Event(), set()

    def meddle(message, reply):
        if message.metadata.message_type == TRAIN:
            node, task = message.metadata.dst_node_id, unpack(message, TrainTask)
            asked.add((node, task.round))
            if (node, task.round) == (3, 1):
                assert release.wait(60)
                bias(Array(np.float32([1e9, 0, 0])))(message, reply)
            if task.round == 4:
                release.set()

    keys = {"rounds": 30, "stragglers__deadline": 1, "stragglers__grace": 1}
    run = run_with(tmp_path, toy_data, meddle, nodes=(2, 3), **keys)
    statuses = {}
    for row in table(run, "ledger"):
        if row["node"] == "n3":
            statuses.setdefault(int(row["round"]), set()).add(row["status"])
    assert [statuses[number] for number in (1, 2, 3, 30)] == [{"late"}] * 3 + [{"complete"}]
    assert not asked & {(3, 2), (3, 3)}
    assert np.abs(np.load(run / "checkpoint.npz")["arr_1"]).max() < 10


def test_other_arithmetic_is_noted(tmp_path, toy_data):
    def meddle(message, reply):
        if (message.metadata.message_type, message.metadata.dst_node_id) == (ASSIGN, 3):
            reply.content.update(pack(unpack(reply, Survey).model_copy(update={"arithmetic": "x"})))

    run = run_with(tmp_path, toy_data, meddle, nodes=(2, 3), rounds=1)
    assert "The arithmetic of the node n3" in record(run)["notes"][0]
