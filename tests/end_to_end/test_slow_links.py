"""Server and nodes with a relay between them that is narrow, late or cut.

Each case has to outlast the time after which a silent peer is given up, so all run side by side.
"""

import math
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from fedpace.common.protocol.flower_records import NODE_UNAVAILABLE
from fedpace.runtimes.authority import create
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.grpc_node import GrpcNode
from fedpace.runtimes.grpc_server import listen
from fedpace.runtimes.limits import FRAME_BYTES, PING_SECONDS, SILENCE_SECONDS
from tests.support import toy
from tests.support.helpers import ROOT, TIMEOUT, record, table
from tests.support.processes import Processes, free_port, wait_for
from tests.support.relay import Relay
from tests.support.stub_node import request, respond

NARROW = 100_000
LONG = SILENCE_SECONDS + PING_SECONDS + 4
LARGE = 8 * FRAME_BYTES
# More bytes than anything but a model or a payload has.
IN_TRANSFER = 20_000


@contextmanager
def linked(**link):
    """Start a server, a relay and a node in a thread. The node must get the goodbye in the end."""
    with (
        ThreadPoolExecutor(1) as thread,
        listen("127.0.0.1:0", Credentials()) as grid,
        Relay(grid.address, **link) as relay,
    ):
        serving = thread.submit(GrpcNode(respond, relay.address, Credentials()).serve, wait=60)
        (node,) = wait_for(grid.get_node_ids)
        assert_served(grid, node)
        yield grid, relay, node
        grid.end_run()
        assert grid.get_node_ids() == []
        serving.result(TIMEOUT)


@contextmanager
def linked_process(folder, **link):
    """Start a server, a relay and a node in a process of its own."""
    with (
        listen("127.0.0.1:0", Credentials()) as grid,
        Relay(grid.address, **link) as relay,
        Processes(folder) as processes,
    ):
        script = sys.executable, "-m", "tests.support.stub_node", relay.address
        process = processes.start(*script, env={"PYTHONPATH": ROOT})
        yield grid, relay, wait_for(grid.get_node_ids)[0], process


def assert_served(grid, node, **instructions):
    (reply,) = grid.send_and_receive([request(node, up=7, **instructions)], timeout=TIMEOUT)
    assert reply.content["payload"]["0"].shape == (7,)


def begin_transfer(grid, relay, node, direction):
    request_ids = grid.push_messages([request(node, **{direction: LARGE})])
    wait_for(lambda: getattr(relay, direction).carried > IN_TRANSFER)
    return request_ids


def assert_lost(grid, request_ids):
    (reply,) = wait_for(lambda: grid.pull_messages(request_ids))
    assert reply.error.code == NODE_UNAVAILABLE


def an_idle_node_stays(_):
    with linked(delay=1) as (grid, _, node):
        time.sleep(LONG)
        assert_served(grid, node)


def a_working_node_stays(_):
    with linked(delay=1) as (grid, _, node):
        assert_served(grid, node, work=LONG)


def a_node_stays_through_a_long_native_call(folder):
    with linked_process(folder) as (grid, _, node, _):
        assert_served(grid, node, native_work=LONG)


def a_transfer_outlives_a_short_cut(direction, _):
    with linked(**{direction: NARROW}) as (grid, relay, node):
        request_ids = begin_transfer(grid, relay, node, direction)
        relay.cut()
        time.sleep(4)
        relay.restore()
        time.sleep(LONG - 4)
        getattr(relay, direction).rate = math.inf
        (reply,) = wait_for(lambda: grid.pull_messages(request_ids))
        assert not reply.has_error()


def both_ends_notice_a_cut(direction, _):
    with linked(down=NARROW, up=NARROW, buffer=2**14) as (grid, relay, node):
        request_ids = direction and begin_transfer(grid, relay, node, direction)
        relay.cut()
        wait_for(lambda: node not in grid.get_node_ids() and relay.connections > 1)
        if request_ids:
            assert_lost(grid, request_ids)
        relay.restore()
        assert_served(grid, wait_for(grid.get_node_ids)[0])


def a_node_that_freezes_in_a_download_is_lost(folder):
    with linked_process(folder, down=NARROW) as (grid, relay, node, process):
        request_ids = begin_transfer(grid, relay, node, "down")
        process.send_signal(signal.SIGSTOP)
        assert_lost(grid, request_ids)


def a_damaged_message_is_never_used(direction, _):
    with linked() as (grid, relay, node):
        # Inside the payload's first frame, where no layer below ours would notice.
        link = getattr(relay, direction)
        link.corrupt_at = link.carried + 5000
        (reply,) = grid.send_and_receive([request(node, **{direction: LARGE})], timeout=TIMEOUT)
        if direction == "down":
            assert "damaged on the way" in reply.error.reason
        else:
            assert reply.error.code == NODE_UNAVAILABLE
        assert_served(grid, wait_for(grid.get_node_ids)[0])


def the_goodbye_ends_a_download(_):
    # The frames under way take about 10 s, and the whole message would take minutes.
    with linked(down=2_000_000) as (grid, relay, node):
        grid.push_messages([request(node, down=4 * LARGE)])
        wait_for(lambda: relay.down.carried > IN_TRANSFER)
    assert relay.down.carried < LARGE


def the_goodbye_does_not_wait_for_work(_):
    with linked() as (grid, relay, node):
        request_ids = grid.push_messages([request(node, down=IN_TRANSFER, work=LONG)])
        wait_for(lambda: relay.down.carried > IN_TRANSFER)
        grid.end_run()
        assert_lost(grid, request_ids)


CASES = {
    case.__name__: case
    for case in (
        an_idle_node_stays,
        a_working_node_stays,
        a_node_stays_through_a_long_native_call,
        a_node_that_freezes_in_a_download_is_lost,
        the_goodbye_ends_a_download,
        the_goodbye_does_not_wait_for_work,
    )
} | {
    f"{case.__name__}-{direction}": partial(case, direction)
    for case, directions in (
        (a_transfer_outlives_a_short_cut, ["down", "up"]),
        (a_damaged_message_is_never_used, ["down", "up"]),
        (both_ends_notice_a_cut, ["down", "up", None]),
    )
    for direction in directions
}


@pytest.fixture(scope="module", autouse=True)
def results(tmp_path_factory):
    with ThreadPoolExecutor(len(CASES)) as threads:
        yield {
            name: threads.submit(case, tmp_path_factory.mktemp("link"))
            for name, case in CASES.items()
        }


@pytest.mark.usefixtures("without_keras")
def test_a_run_over_narrow_links_and_tls(processes, quick, tmp_path):
    """One node's link is narrow on the way down, and the other's on the way up."""
    rng, width = np.random.default_rng(0), 100_000
    samples = rng.random((2, width), np.float32), np.arange(2, dtype=np.int32)
    data = toy.write(tmp_path / "data", dict.fromkeys("ab", (samples, samples)), width)
    changes = {"rounds": 1, "train__clients_per_round": 2}
    address, run = f"127.0.0.1:{free_port()}", tmp_path / "run"
    create(tmp_path, [])
    flags = "--nodes", 2, "--listen", address, "--credentials", tmp_path / "server", "-o", run
    server = processes.fedpace("server", *toy.words(data, **changes), *flags)
    with Relay(address, down=NARROW, delay=0.2) as one, Relay(address, up=NARROW) as other:
        flags = "--data", data, "--credentials", tmp_path / "node"
        nodes = [processes.fedpace("client", "--server", r.address, *flags) for r in (one, other)]
        wait_for(lambda: min(one.down.carried, other.up.carried) > LONG * NARROW / 8)
        one.down.rate = other.up.rate = math.inf
        server.finish()
        assert [node.finish().count("Connected") for node in nodes] == [1, 1]
    assert [row["status"] for row in table(run, "ledger")] == ["complete"] * 2
    local = quick(toy.settings(data, **changes))
    assert record(run)["model_sha256"] == record(local)["model_sha256"]


@pytest.mark.parametrize("name", CASES)
def test_on_a_link(results, name):
    """Raise what the case raised in its thread."""
    results[name].result(TIMEOUT)
