"""The fixtures of all tests, and the order in which their files start."""

import gc
import math
import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import fedpace  # First, since it turns off Flower's telemetry.
from fedpace.common.config.settings import to_config
from fedpace.common.environment import reuse_freed_memory
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from tests.support import memory, toy
from tests.support.helpers import ENGINE, ROOT, examples, load_keras, unavailable
from tests.support.processes import Processes

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

reuse_freed_memory()

if ENGINE == "jax":
    load_keras()
else:
    collect_ignore = ["on_jax"]

# Slow files start first, so that no worker is left alone with one at the end. In CI the images are
# built meanwhile. The containers need them, and Flower's SuperLink must not meet that load, since
# it restarts a process that takes 30 s to import TensorFlow. Files that mostly wait come next, and
# the quick files, which keep both cores busy to the end, last.
FIRST = "end_to_end/test_jax.py", "own_models/", "client/", "end_to_end/test_examples.py"
FIRST += "end_to_end/test_flower_runtimes.py", "end_to_end/test_containers.py"
FIRST += "end_to_end/", "faults/"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order the files, and mark all of tests/on_jax before `-m` selects."""

    def rank(item):
        path = item.path.relative_to(ROOT / "tests").as_posix()
        return next((i for i, start in enumerate(FIRST) if path.startswith(start)), math.inf)

    items.sort(key=rank)
    for item in items:
        if item.path.parent.name == "on_jax":
            item.add_marker("also_on_jax")


@pytest.fixture(scope="session", autouse=True)
def node_state(tmp_path_factory):
    """The folder in which the tests' real nodes keep their files."""
    os.environ["FEDPACE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FEDPACE_STATE"] = str(folder := tmp_path_factory.mktemp("node-state"))
    return folder


@pytest.fixture(scope="module", autouse=True)
def _freeze_survivors():
    """Keep the collector from walking again through the graphs that earlier files have cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """The folder of the toy dataset."""
    return toy.write(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def many_users(tmp_path_factory):
    """The folder of a dataset with just enough users to be stored in the packed layout."""
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(10_100), rng.integers(2, 8, 10_100))
    x = rng.normal(size=(len(owners), 4))
    source = x, x[:, :3].argmax(axis=1), owners
    return fedpace.prepare(source, tmp_path_factory.mktemp("many") / "data").path


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """A function that runs on Keras in this process and returns the run's folder."""
    from fedpace.runs.launch import finish

    def run(settings, **runtime):
        folder = tmp_path_factory.mktemp("run")
        finish(RunFolder(folder, RunRecord(config=to_config(settings), runtime=Runtime(**runtime))))
        return folder

    return run


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    """A function that runs in memory on the NumPy engine and returns the run's folder."""
    return lambda *arguments: memory.start(tmp_path_factory.mktemp("run"), *arguments)


@pytest.fixture(scope="session")
def feddyn(tmp_path_factory):
    """The `algorithm.name` of the manual's custom algorithm."""
    path = tmp_path_factory.mktemp("own") / "feddyn.py"
    path.write_text(examples("how-to/own-algorithm.md", "python")[0])
    return f"{path}:FedDyn"


@pytest.fixture(scope="session")
def reference_run(train, toy_data):
    """The folder of a finished run on Keras, which no test may change."""
    return train(toy.exacting(toy_data), threads=1)


@pytest.fixture
def without_keras(monkeypatch):
    """Make the processes that the test starts train on the NumPy engine."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/without_keras"))
    # Its threads spin on cores that other processes need. Their number also changes the low bits of
    # large products, so compare a run on wide data with another process, and not with `quick`.
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
def processes(tmp_path):
    """A starter of processes, all of which are killed when the test ends."""
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(scope="session")
def isolated():
    """A command prefix that gives a network with nothing but loopback."""
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if os.geteuid() or not shutil.which("ip") or subprocess.run([*prefix, "true"]).returncode:
        unavailable("network namespaces need Linux, root and iproute2")
    return prefix


@pytest.fixture(scope="module")
def browser():
    """Chromium."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        unavailable("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
