import signal

import pytest

import fedpace  # noqa: F401  First, since it turns off Flower's calls home.
from common.settings import to_config
from server.record import RunRecord, Runtime
from server.run_folder import RunFolder
from tests import toy
from tests.processes import Processes

# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    return toy.write(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    """Run in this process, whose trainers stay warm, and give the run's folder."""
    from fedpace.launch import finish

    def run(settings, **runtime):
        folder = tmp_path_factory.mktemp("run")
        finish(RunFolder(folder, RunRecord(config=to_config(settings), runtime=Runtime(**runtime))))
        return folder

    return run


@pytest.fixture(scope="session")
def reference_run(train, toy_data):
    return train(toy.exacting(toy_data), threads=1)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started
