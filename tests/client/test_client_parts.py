"""Custom client parts, against NumPy."""

import numpy as np
import pytest

from fedpace.client.policy import SitePolicy
from fedpace.client.site import Site
from fedpace.common.errors import InputError, RunError
from tests.support import memory, toy
from tests.support.helpers import examples, record
from tests.support.reference import assert_reached, changes, cohorts, local, mean, weights_of

UNEVEN = {"rounds": 5, "train__clients_per_round": 4, "train__epochs": 2, "stragglers__share": 0.5}
PUSH = """import numpy as np
import fedpace

class Part(fedpace.ClientPart):
    {}
"""


@pytest.fixture
def start(quick, toy_data):
    return weights_of(quick(toy.settings(toy_data, rounds=0)))


@pytest.fixture
def with_part(toy_data, tmp_path):
    def settings(*lines, **keys):
        (file := tmp_path / "part.py").write_text(PUSH.format("\n    ".join(lines)))
        return toy.settings(toy_data, train__part=f"{file}:Part", **keys)

    return settings


@pytest.mark.parametrize("partial_work", ["keep", "drop"])
def test_the_manuals_part_keeps_state_only_from_accepted_trips(
    quick, toy_data, tmp_path, start, partial_work
):
    (file := tmp_path / "sign.py").write_text(examples("how-to/client-parts.md", "python")[0])
    keys = {"train__part": f"{file}:SignFeedback", "train__part_options__memory": 0.5}
    run = quick(toy.settings(toy_data, algorithm__partial_work=partial_work, **keys, **UNEVEN))
    w, errors = start, {}
    for number, cohort in cohorts(run):
        sent = {}
        for user, delta in changes(w, number, cohort).items():
            owed = delta + 0.5 * errors.get(user, 0)
            sent[user] = np.sign(owed) * np.abs(owed).mean()
            errors[user] = owed - sent[user]
        w = w + mean(sent)
    assert_reached(run, w)
    assert len(list(run.glob("user-states/*"))) == len(errors)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"privacy__secure_aggregation": True},
        {"compression__method": "topk", "compression__share": 1},
    ],
)
def test_a_correction_and_a_new_delta_come_before_compression_and_masks(
    quick, with_part, start, keys
):
    before = "def before_training(self, trip, state): trip.correction = 0.1 * trip.weights"
    after = "def after_training(self, trip, state): trip.delta /= trip.steps"
    run, w = (
        quick(with_part(before, after, **keys, **UNEVEN, algorithm__partial_work="keep")),
        start,
    )
    for number, cohort in cohorts(run):
        w = w + mean(
            {u: (local(w, number, u, k, shift=0.1 * w) - w) / k for u, k in cohort.items()}
        )
    assert_reached(run, w)


def test_a_part_that_changes_nothing_changes_no_byte(quick, toy_data, with_part):
    run = quick(
        with_part("def after_training(self, trip, state): trip.delta", algorithm__name="fedper")
    )
    assert (
        record(run)["model_sha256"]
        == record(quick(toy.settings(toy_data, algorithm__name="fedper")))["model_sha256"]
    )


STATE = "def init_state(self, size): return {'count': 0}"


@pytest.mark.parametrize(
    ("lines", "keys", "cause"),
    [
        (["def after_training(self, t, s): t.delta = t.delta[1:]"], {}, "a vector of 15 numbers"),
        (["def after_training(self, t, s): return t.delta"], {}, "in place instead"),
        (["def after_training(self, t, s): s['new'] = 1"], {}, "names and shapes that init_state"),
        (["def before_training(self, t, s): t.delta"], {}, "at line 5.*no delta before training"),
        ([STATE, "def after_training(self, t, s): s['count'] = 0.5"], {}, "Cannot cast"),
        (["def before_training(self, t, s): t.lr = 1"], {}, "can set only trip.correction"),
        (["def before_training(self, t, s): t.delta = 0"], {}, "can set only trip.correction"),
        (["def after_training(self, t, s): t.correction = t.delta"], {}, "only trip.delta"),
        (["def after_training(self, t, s): t.update = t.delta"], {}, "sets trip.update"),
        (["def after_training(self, t, s): t.update"], {}, "has no update. It has correction"),
        (["def after_training(self, t, s): t.delta *= np.nan"], {}, "check what part.py:Part"),
        (["def init_state(self, size): return {'../x': 0}"], {}, "lower-case letters"),
        (["def after_train(self, t, s): pass"], {}, "Did you mean after_training"),
        ([STATE], {"train__part_options__rate": 1}, "never mentions 'rate'"),
        ([STATE], {"privacy__clip": 1, "privacy__noise_multiplier": 1}, "into later rounds"),
        (
            [STATE, "needs = {fedpace.Need.SYNCHRONOUS_ROUNDS}"],
            {"algorithm__name": "fedbuff"},
            "Part needs a server that waits while users train, and under algorithm.schedule",
        ),
    ],
)
def test_mistakes_and_conflicts_are_named(quick, with_part, lines, keys, cause):
    with pytest.raises((InputError, RunError), match=cause):
        quick(with_part(*lines, **keys))


def test_a_node_loads_only_the_part_that_its_operator_names(quick, toy_data, with_part):
    with pytest.raises(InputError, match=r"--part FILE\.py:Part"):
        quick(with_part(STATE, "# only here"), [memory.node(toy_data)])


def test_every_response_passes_the_sites_policy(quick, toy_data, tmp_path):
    passed, sent = [], []

    class Watching(SitePolicy):
        def filter_response(self, request, response, dataset):
            passed.append(response)
            return response

    keys = {"privacy.secure_aggregation": True, "algorithm.mu_rule": "adaptive"}
    nodes = [memory.node(toy_data, policy=Watching(), site=Site(tmp_path))]
    quick(toy.settings(toy_data) | keys, nodes, lambda *given: sent.append(given[-1]))
    assert list(map(id, passed)) == list(map(id, sent))
    assert len({type(response.content) for response in sent}) == 7
