"""The core on its own."""

import subprocess
import sys

from fedpace.common.config.settings import to_config
from fedpace.common.model.weights import sha256
from fedpace.server import assembly
from fedpace.server.state import ServerState
from fedpace.server.storage.client_states import StateHome
from tests.support import memory, toy
from tests.support.helpers import ROOT


def test_a_round_follows_from_its_state_alone(toy_data, tmp_path):
    config = to_config(toy.laden(toy_data) | {"model.name": None})
    transport = memory.MemoryTransport([memory.node(toy_data)])
    with transport.clock.installed():
        population, nodes = memory.enrol(transport, config)
        plugins, home = assembly.load(config), StateHome(tmp_path, "0" * 16, dict)
        _, schedule = assembly.assemble(config, plugins, population, nodes, home, None)
        states = [ServerState(0, population.model.initial_weights())]
        for _ in range(3):
            states.append(schedule.run_round(states[-1])[0])
        digests = [sha256(state.weights) for state in states]
        again = [schedule.run_round(states[number])[0] for number in (2, 0, 1)]
    assert len(set(digests)) == 4
    assert [sha256(state.weights) for state in again] == [digests[3], digests[1], digests[2]]


WHOLE_RUN = """
import pathlib, sys
from tests.support import memory
memory.start(pathlib.Path(sys.argv[1]), {"rounds": 1})
print(sorted({"flwr", "keras", "tensorflow"} & sys.modules.keys()))
"""


def test_a_whole_run_needs_neither_flower_nor_tensorflow(tmp_path):
    line = [sys.executable, "-c", WHOLE_RUN, tmp_path]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr
