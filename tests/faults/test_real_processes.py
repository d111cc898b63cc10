"""Runs of random configs over gRPC, whose server and nodes get `kill -9` at random.

A seed decides the config and who is killed after which round. The machine's timing decides what
they are doing at that moment.
"""

import random
import signal
import time

import pytest
import tomli_w

from fedpace.common.config.settings import to_config
from tests.faults.checks import assert_sound, seeds
from tests.faults.configs import random_settings
from tests.support.processes import free_port, rows_so_far, wait_for

KILLS = 4


@pytest.mark.usefixtures("without_keras")
@pytest.mark.parametrize("seed", seeds("FEDPACE_TEST_KILLS", 1))
def test_it_resumes_its_ledger_is_true_and_it_replays(processes, toy_data, tmp_path, seed):
    rng, run, address = random.Random(seed), tmp_path / "run", f"127.0.0.1:{free_port()}"
    keys = random_settings(rng, toy_data, ["measured", "drawn", "virtual"])
    keys |= {"rounds": 80, "stop.fleet_seconds": None, "nodes.wait": 120, "nodes.timeout": 120}
    config = to_config(keys).model_dump(exclude_none=True)
    (tmp_path / "config.toml").write_text(tomli_w.dumps(config))

    def client(name):
        flags = "--server", address, "--data", toy_data, "--step-rate", 300
        return processes.fedpace("client", "--name", name, *flags)

    def rounds():
        return len(rows_so_far(run, "rounds"))

    def has_ended():
        return server.poll() is not None

    nodes = {name: client(name) for name in "ab"}
    flags = "--nodes", 2, "--listen", address, "-o", run
    server, killed = processes.fedpace("server", tmp_path / "config.toml", *flags), 0
    for attempt in range(KILLS):
        goal = rounds() + rng.randint(1, 8)
        wait_for(lambda goal=goal: rounds() >= goal or has_ended())
        time.sleep(rng.uniform(0, 0.03))
        if rounds() > 60:
            break
        for name in rng.sample(sorted(nodes), rng.choice([0, 1, 1, 2]) * bool(attempt)):
            nodes[name].kill()
            nodes[name] = client(name)
        time.sleep(rng.uniform(0, 0.05))
        if not attempt or rng.random() < 0.6:
            server.kill()
            if server.wait(30) == -signal.SIGKILL:
                server, killed = processes.fedpace("resume", run), killed + 1
    server.finish()
    assert killed
    assert_sound(run)
