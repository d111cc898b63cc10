"""Nodes that are slow, leave, return or do not fit, on the virtual clock."""

from collections import defaultdict

import numpy as np
import pytest

from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.handshake import InfoRequest, SetupRequest
from fedpace.common.protocol.messages import Response
from fedpace.common.protocol.training import TrainRequest
from fedpace.server.aggregation.means import WeightedMean
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, toy
from tests.support.helpers import record, saved_weights, table


def statuses(run, node):
    """One for each round."""
    found = defaultdict(set)
    for row in table(run, "ledger"):
        if row["node"] == node:
            found[row["round"]].add(row["status"])
    return ["/".join(sorted(each)) for each in found.values()]


def in_round(number, node, request, name):
    task = request.content
    return isinstance(task, TrainRequest) and (task.round, node.name) == (number, name)


def test_a_late_reply_enters_no_round_and_holds_up_none(quick, toy_data):
    asked = set()

    def meddle(transport, node, request, response):
        if isinstance(request.content, TrainRequest) and node.name == "node-1":
            asked.add(request.content.round)
        if in_round(1, node, request, "node-1"):
            transport.clock.sleep(2.5)
            return Response(response.content, [response.arrays[0], np.float32([1e9, 0, 0])])

    settings = toy.settings(toy_data, rounds=100, stragglers__deadline=1, stragglers__grace=1)
    run = quick(settings, memory.devices(toy_data, None, None), meddle)
    seen = statuses(run, "node-1")
    back = seen.index("complete")
    assert back > 3 and seen == ["late"] * back + ["complete"] * (100 - back)
    assert asked == {1, *range(back + 1, 101)}
    assert set(statuses(run, "node-2")) == {"complete"}
    assert np.abs(saved_weights(run)[1]).max() < 10


def replacing(successor, slow_at=None, seconds=0):
    def meddle(transport, node, request, response):
        if in_round(2, node, request, "node-2"):
            transport.leave("node-2")
            transport.join(successor)
        if node is successor and type(request.content) is slow_at:
            transport.clock.sleep(seconds)

    return meddle


@pytest.mark.parametrize("slow_at", [InfoRequest, SetupRequest])
def test_rounds_go_on_while_a_returning_node_warms_up(quick, toy_data, slow_at):
    meddle = replacing(memory.node(toy_data, "successor"), slow_at, seconds=1)
    run = quick(toy.settings(toy_data, rounds=40), memory.devices(toy_data, None, None), meddle)
    seen = statuses(run, "node-2")
    assert seen[:10] == ["complete"] + ["lost"] * 9 and seen[-1] == "complete"
    assert statuses(run, "node-1") == ["complete"] * 40


def failing_once(stage, name, then=None):
    failed = []

    def meddle(transport, node, request, response):
        if type(request.content) is stage and node.name == name and not failed:
            failed.append(name)
            return memory.GONE
        return then and then(transport, node, request, response)

    return meddle


@pytest.mark.parametrize("stage", [InfoRequest, SetupRequest])
def test_a_node_whose_handshake_fails_once_is_asked_again(quick, toy_data, stage):
    settings = toy.settings(toy_data, rounds=60)
    run = quick(settings, memory.devices(toy_data, None, None), failing_once(stage, "node-2"))
    assert statuses(run, "node-2") == ["complete"] * 60
    meddle = failing_once(stage, "successor", replacing(memory.node(toy_data, "successor")))
    run = quick(settings, [*memory.devices(toy_data, 50), memory.node(toy_data, "node-2")], meddle)
    assert statuses(run, "node-2")[1] == "lost" and statuses(run, "node-2")[-1] == "complete"


def test_a_successor_with_other_data_gets_no_shard(quick, toy_data, tmp_path):
    other = memory.node(toy.write(tmp_path, toy.make_users(seed=1)), "other")
    nodes = memory.devices(toy_data, None, None)
    run = quick(toy.settings(toy_data, rounds=6), nodes, replacing(other))
    assert statuses(run, "node-2") == ["complete"] + ["lost"] * 5
    refusal = "The node other cannot serve the users of node-2. Its data has changed."
    assert refusal in record(run)["notes"]


@pytest.mark.parametrize("returns", [True, False])
def test_a_round_that_loses_everyone_is_run_again(quick, toy_data, tmp_path, returns):
    settings = toy.settings(toy_data, rounds=5, nodes__wait=5, algorithm__name="scaffold")
    successor = memory.node(toy_data, "successor")

    def meddle(transport, node, request, response):
        if in_round(3, node, request, "local") and request.content.user == "c":
            transport.leave("local")
            if returns:
                transport.join(successor)
        if node is successor and isinstance(request.content, SetupRequest):
            transport.clock.sleep(20)

    if returns:
        memory.start(tmp_path, settings, None, meddle)
    else:
        with pytest.raises(RunError, match="Every node is gone, and none came back within 5 s"):
            memory.start(tmp_path, settings, None, meddle)
        assert (record(tmp_path)["status"], record(tmp_path)["rounds_done"]) == ("failed", 2)
        memory.finish(RunFolder(tmp_path))
    assert statuses(tmp_path, "local") == ["complete"] * 5
    assert record(tmp_path)["model_sha256"] == record(quick(settings))["model_sha256"]


def test_a_node_that_leaves_during_the_start_is_replaced(quick, toy_data):
    def meddle(transport, node, request, response):
        if node.name == "node-2" and isinstance(request.content, SetupRequest):
            transport.leave("node-2")
            transport.join(memory.node(toy_data, "successor"))

    run = quick(toy.settings(toy_data), memory.devices(toy_data, None, None), meddle)
    assert [node["name"] for node in record(run)["nodes"]] == ["node-1", "successor"]


def test_transfer_time_is_the_links_and_not_the_servers(quick, toy_data, monkeypatch):
    clocks, add = [], WeightedMean.add

    def link(transport, node, request, response):
        clocks.append(transport.clock)
        transport.clock.sleep(0.25)

    monkeypatch.setattr(WeightedMean, "add", lambda *given: (clocks[0].sleep(3), add(*given)))
    run = quick(toy.settings(toy_data), memory.devices(toy_data, None, 10), link)
    transfers = [float(row["transfer_seconds"]) for row in table(run, "ledger")]
    assert transfers == pytest.approx([0.25] * 15, abs=1e-4)


def test_other_numerics_are_noted(quick, toy_data):
    def meddle(transport, node, request, response):
        if isinstance(request.content, SetupRequest) and node.name == "node-2":
            return Response(
                response.content.model_copy(update={"numerics_digest": "x"}), response.arrays
            )

    run = quick(toy.settings(toy_data, rounds=1), memory.devices(toy_data, None, None), meddle)
    assert "The numerics of the node node-2" in record(run)["notes"][0]


def test_nodes_with_other_datasets_are_refused(quick, toy_data):
    nodes = [memory.node(toy_data, "a"), memory.node(None, "b")]
    with pytest.raises(InputError, match="hold different datasets"):
        quick({}, nodes)
    with pytest.raises(InputError, match="the node b serves the built-in data"):
        quick(toy.settings(toy_data), nodes)


@pytest.mark.parametrize("stage", [InfoRequest, SetupRequest])
def test_a_finished_run_does_not_wait_for_a_node_that_is_joining(quick, toy_data, stage):
    clocks, hung = [], []

    def meddle(transport, node, request, _):
        if isinstance(request.content, TrainRequest) and not clocks:
            clocks.append(transport.clock)
            transport.leave("node-2")
            transport.join(memory.node(toy_data, "mute", is_device=True))
        if node.name == "mute" and isinstance(request.content, stage):
            hung.append(node)
            transport.clock.sleep(10**5)

    quick(toy.settings(toy_data, rounds=8), memory.devices(toy_data, None, None), meddle)
    assert hung and clocks[0].now < 60
