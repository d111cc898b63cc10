import pytest

from tests import toy
from tests.algorithms.reference import weights_of
from tests.helpers import examples


@pytest.fixture(scope="session")
def start(train, toy_data):
    return weights_of(train(toy.settings(toy_data, rounds=0)))


@pytest.fixture(scope="session")
def uneven(train, toy_data):
    """Train 4 of 5 unequal users a round, half of whom hand in partial work."""

    def run(**changes):
        base = {"rounds": 5, "train__clients_per_round": 4, "train__epochs": 2}
        base |= {"stragglers__share": 0.5, "algorithm__partial_work": "keep"}
        return train(toy.settings(toy_data, **base | changes))

    return run


@pytest.fixture(scope="session")
def feddyn(tmp_path_factory):
    path = tmp_path_factory.mktemp("own") / "feddyn.py"
    path.write_text(examples("algorithms.md", "python")[0])
    return f"{path}:FedDyn"
