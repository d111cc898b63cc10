"""`fedpace server` and `fedpace client` by hand, and everything that can happen to them."""

import signal
import socket

import pytest

from tests.support import memory, toy
from tests.support.helpers import command, record, table
from tests.support.processes import free_port, rows_so_far, wait_for, wait_for_round


@pytest.mark.usefixtures("without_keras")
def test_one_run_outlives_every_fault(processes, toy_data, tmp_path):
    address, run, tripwire = f"127.0.0.1:{free_port()}", tmp_path / "run", tmp_path / "tripwire"

    def client(name, **options):
        flags = "--server", address, "--data", toy_data, "--step-rate", 200
        return processes.fedpace("client", "--name", name, *flags, **options)

    def next_row(node, *statuses):
        seen = len(rows_so_far(run, "ledger"))

        def found():
            rows = rows_so_far(run, "ledger")[seen:]
            return next((r for r in rows if r["node"] == node and r["status"] in statuses), None)

        return wait_for(found)

    # The clients come first, and wait.
    steady, victim = client("steady"), client("victim", env={"TRIPWIRE": tripwire})
    wait_for(lambda: "Waiting" in steady.output() and "Waiting" in victim.output())
    words = toy.words(toy_data, rounds=10**6, train__steps=10)
    words += ["algorithm.name=fedprox", "stragglers.deadline=0.5", "stragglers.grace=3"]
    server = processes.fedpace("server", *words, "--nodes", 2, "--listen", address, "-o", run)
    next_row("victim", "complete")
    assert "is writing" in command("resume", run, code=2).stderr

    # It raises, and lives on.
    tripwire.touch()
    assert "tripped" in next_row("victim", "lost")["note"]
    tripwire.unlink()
    next_row("victim", "complete")

    # Frozen, it is waited for once, then passed over, then given up.
    victim.send_signal(signal.SIGSTOP)
    next_row("victim", "late")
    assert "not connected" in next_row("victim", "lost")["note"]
    waited = {r["round"] for r in rows_so_far(run, "ledger") if "cut-off" in r["note"]}
    assert len(waited) <= 1
    victim.send_signal(signal.SIGCONT)
    next_row("victim", "complete")

    # Killed, it is replaced by a process with another name.
    victim.kill()
    next_row("victim", "lost")
    successor = client("successor")
    next_row("victim", "complete")
    assert {r["status"] for r in rows_so_far(run, "ledger") if r["node"] == "steady"} <= {
        "complete",
        "partial",
    }

    # The server dies, and both clients come back to its successor.
    server.kill()
    server.wait()
    reached = len(rows_so_far(run, "rounds"))
    server = processes.fedpace("resume", run)
    wait_for_round(run, reached + 5)
    server.terminate()
    server.finish(130)
    assert steady.poll() is None and successor.poll() is None

    rounds = [int(row["round"]) for row in table(run, "rounds")]
    assert rounds[: record(run)["rounds_done"]] == list(range(1, record(run)["rounds_done"] + 1))
    assert memory.replays_exactly(run)


def test_too_few_nodes(tmp_path):
    flags = "--nodes", 2, "--listen", "127.0.0.1:0", "-o", tmp_path / "run"
    assert "Only 0 of 2 nodes" in command("server", "nodes.wait=0.5", *flags, code=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        flags = "--listen", f"127.0.0.1:{taken.getsockname()[1]}", "-o", tmp_path / "run"
        assert "in use" in command("server", "--nodes", 1, *flags, code=2).stderr
    assert not (tmp_path / "run").exists()


def test_a_client_without_a_server_gives_up():
    flags = "--server", f"127.0.0.1:{free_port()}", "--wait", 1
    assert "No server answered" in command("client", *flags, code=1).stderr
