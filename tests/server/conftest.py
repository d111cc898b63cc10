import pytest

from tests.support import toy
from tests.support.helpers import ENGINE
from tests.support.reference import weights_of

DEFAULT = "train" if ENGINE == "jax" else "quick"


@pytest.fixture
def runner(request):
    """The NumPy engine in memory, unless a test asks `on_both_engines`."""
    return request.getfixturevalue(getattr(request, "param", DEFAULT))


@pytest.fixture
def start(runner, toy_data):
    return weights_of(runner(toy.settings(toy_data, rounds=0)))


@pytest.fixture
def uneven(runner, toy_data):
    """Train 4 of 5 unequal users a round, half of whom hand in partial work."""

    def run(**changes):
        base = {"rounds": 5, "train__clients_per_round": 4, "train__epochs": 2}
        base |= {"stragglers__share": 0.5, "algorithm__partial_work": "keep"}
        return runner(toy.settings(toy_data, **base | changes))

    return run
