import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import fedpace  # First, since it turns off Flower's calls home.
from fedpace.common.config.settings import to_config
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from tests.support import memory, toy
from tests.support.helpers import ENGINE, ROOT, examples, load_keras, unavailable
from tests.support.processes import Processes

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

if ENGINE == "jax":
    load_keras()
else:
    collect_ignore = ["on_jax"]


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def many_users(tmp_path_factory):
    """Just enough to be packed."""
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(10_100), rng.integers(2, 8, 10_100))
    x = rng.normal(size=(len(owners), 4))
    source = x, x[:, :3].argmax(axis=1), owners
    return fedpace.prepare(source, tmp_path_factory.mktemp("many") / "data").path


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """Run on Keras in this process, whose engines stay warm, and give the run's folder."""
    from fedpace.runs.launch import finish

    def run(settings, **runtime):
        folder = tmp_path_factory.mktemp("run")
        finish(RunFolder(folder, RunRecord(config=to_config(settings), runtime=Runtime(**runtime))))
        return folder

    return run


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """Run in memory on the NumPy engine, and give the run's folder."""
    return lambda *arguments: memory.start(tmp_path_factory.mktemp("run"), *arguments)


@pytest.fixture(scope="session")
def feddyn(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "feddyn.py"
    path.write_text(examples("how-to/own-algorithm.md", "python")[0])
    return f"{path}:FedDyn"


@pytest.fixture(scope="session")
def reference_run(train, toy_data):
    return train(toy.exacting(toy_data), threads=1)


@pytest.fixture
def without_keras(monkeypatch):
    """The processes that the test starts train on the NumPy engine."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/without_keras"))


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def isolated():
    """A command prefix that gives a network with nothing but loopback."""
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if os.geteuid() or not shutil.which("ip") or subprocess.run([*prefix, "true"]).returncode:
        unavailable("network namespaces need Linux, root and iproute2")
    return prefix
