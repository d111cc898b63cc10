"""The manual's objectives against NumPy, and what is said of faulty ones."""

import numpy as np
import pytest
from scipy.optimize import approx_fprime

import fedpace
from fedpace.client.data import WeightedSamples
from fedpace.client.engines.registry import keras_engine
from fedpace.common.config.settings import to_config
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from fedpace.common.errors import InputError
from fedpace.common.objective import ObjectiveFile
from fedpace.common.protocol.messages import EngineId
from fedpace.common.seeding import stream
from tests.support import memory, toy
from tests.support.helpers import ENGINE, command, examples, record, table
from tests.support.reference import LR, SIZES, assert_reached, cohorts, mean, weights_of


def softmax(logits):
    exp = np.exp(logits - logits.max(axis=1, keepdims=True))
    return exp / exp.sum(axis=1, keepdims=True)


def fedlc(logits, teacher, y, user):
    counts = np.bincount(toy.USERS[user][0][1], minlength=3)
    return softmax(logits - 0.5 / np.maximum(counts, 1e-8) ** 0.25) - np.eye(3)[y]


def distil(logits, teacher, y, user):
    error = softmax(logits) - np.eye(3)[y] + 3 * 2 * (softmax(logits / 2) - softmax(teacher / 2))
    return error * np.array([1, 0.5, 2])[y, None]


def descend(by_logits, given, number, user, steps):
    (x, y), rng, w = toy.USERS[user][0], stream(0, "batches", number, user), given
    orders = [rng.permutation(SIZES[user]) for _ in range(steps)]
    for rows in [o[i : i + 5] for o in orders for i in range(0, len(o), 5)][:steps]:
        logits, teacher = (x[rows] @ m[:12].reshape(4, 3) + m[12:] for m in (w, given))
        error = by_logits(logits, teacher, y[rows], user) / len(rows)
        w = w - LR * (np.r_[(x[rows].T @ error).ravel(), error.sum(axis=0)] + 0.5 * (w - given))
    return w


def gradient_norm(by_logits, w, given, user):
    x, y = toy.USERS[user][0]
    error = by_logits(*(x @ m[:12].reshape(4, 3) + m[12:] for m in (w, given)), y, user) / len(y)
    return np.linalg.norm(np.r_[(x.T @ error).ravel(), error.sum(axis=0)] + 0.5 * (w - given))


@pytest.mark.parametrize(
    ("index", "name", "options", "by_logits"),
    [
        (0, "FedLC", {"tau": "0.5"}, fedlc),
        (1, "Distil", {"weight": 3, "direction": "forward"}, distil),
    ],
    ids=["fedlc", "distil"],
)
@pytest.mark.also_on_jax
def test_the_manuals(train, toy_data, tmp_path, index, name, options, by_logits):
    file = tmp_path / "mine.py"
    file.write_text(examples("how-to/objectives.md", "python")[index])
    assert len(file.read_text().splitlines()) < 30
    keys = {f"train__options__{key}": value for key, value in options.items()}
    keys |= {"train__objective": f"{file}:{name}", "train__epochs": 2, "stragglers__share": 0.4}
    keys |= {"train__class_weight": "1,0.5,2"} if name == "Distil" else {}
    keys["measure__inexactness"] = True
    run = train(toy.settings(toy_data, algorithm__name="fedprox", algorithm__mu=0.5, **keys))
    w = weights_of(train(toy.settings(toy_data, rounds=0)))
    for number, cohort in cohorts(run):
        given, ends = (
            w,
            {user: descend(by_logits, w, number, user, cohort[user]) for user in cohort},
        )
        w = mean(ends)
    left = [
        gradient_norm(by_logits, end, given, user) / gradient_norm(by_logits, given, given, user)
        for user, end in ends.items()
    ]
    assert float(table(run, "rounds")[-1]["inexactness"]) == pytest.approx(np.mean(left), rel=1e-3)
    assert_reached(run, w)
    assert not [note for note in record(run)["notes"] if "one at a time" not in note]

    moved = file.rename(tmp_path / "moved.py")
    assert "exact" in command("replay", run, f"train.objective={moved}:{name}").stdout
    file.write_text(moved.read_text() + "# edited")
    assert "has changed since" in command("resume", run, "rounds=4", code=2).stderr


def own(folder, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    header = "import numpy as np, fedpace\nfrom keras import ops\nclass Own(fedpace.Objective):\n"
    (folder / "own.py").write_text(header + body)
    return f"{folder / 'own.py'}:Own"


USUAL = "def loss(self, batch): return batch.usual_loss"


def test_the_usual_loss_trains_as_without_it(train, toy_data, tmp_path):
    settings = toy.exacting(toy_data) | {"algorithm.personal": "ditto", "rounds": 2}
    run = train(settings | {"train.objective": own(tmp_path, USUAL)})
    assert record(run)["model_sha256"] == record(train(settings))["model_sha256"]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["def los(self, batch): 0"], "Did you mean loss"),
        ([USUAL, "def prepair(self): 0"], "Did you mean prepare"),
        (["def loss(self, batch): return batch.labels"], "at line 4: AttributeError"),
        (["def loss(self, batch): return batch.logits"], "one for each sample"),
        (["def loss(self, batch): pass"], "gave NoneType"),
        (["def loss(self, batch): return ops.sum(batch.global_logits)"], "same for any weights"),
        ([USUAL, "def prepare(self, x, y): return {'a': y}"], "same shapes for any data"),
        ([USUAL, "def prepare(self, x, y): self.n = len(y); return {}"], "changes `self`"),
        ([USUAL, "def prepare(self, x, y): return [1]"], "must return a dictionary"),
    ],
)
def test_mistakes_are_named_before_the_run(train, toy_data, tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        train(toy.settings(toy_data, train__objective=own(tmp_path, *lines)))


def test_in_regression_the_targets_have_the_shape_of_the_outputs(train, tmp_path):
    x, y = toy.USERS["é"][0][0], toy.USERS["é"][0][0].sum(axis=1) / 10
    data = fedpace.prepare((x, y), tmp_path / "data", task="regression", users=2).path
    squared = own(tmp_path, "def loss(self, b): return ops.mean(ops.square(b.logits - b.y))")
    settings = toy.settings(data, train__lr=0.01, train__batch_size=20)
    runs = train(settings), train(settings | {"train.objective": squared})
    np.testing.assert_allclose(*map(weights_of, runs), atol=1e-6)


@pytest.mark.also_on_jax
def test_the_gradient_with_an_anchor_is_the_objectives(toy_data, tmp_path):
    name = own(
        tmp_path,
        "def prepare(self, x, y): return {'shares': np.bincount(y, minlength=3) / len(y)}",
        "def loss(self, b):",
        "    gaps = ops.sum(b.prepared['shares'] * (b.logits - b.global_logits) ** 2, axis=1)",
        "    drift = ops.sum((b.weights[1] - b.global_weights[1]) ** 2)",
        "    return b.usual_loss + gaps + drift + ops.var(b.logits)",
    )
    schema, wanted = Dataset.open(toy_data).schema, EngineId(name=ENGINE)
    engine = keras_engine("softmax", schema, wanted, ObjectiveFile(name, {}))
    rng, (x, y) = np.random.default_rng(0), toy.USERS["é"][1]
    current, received = rng.normal(0, 0.3, (2, 15)).astype(np.float32)
    weights, anchor = map(engine.trainable.split, (current, received))

    def loss(w, factors, custom):
        logits, teacher = (x @ m[:12].reshape(4, 3) + m[12:] for m in (w, received.astype(float)))
        losses = -np.log(softmax(logits)[np.arange(len(y)), y])
        if custom:
            losses += (logits - teacher) ** 2 @ np.bincount(y) / len(y)
            losses += np.square(w - received)[12:].sum()
            # The 140 samples are two batches, and each has its own variance.
            losses += np.repeat([logits[:128].var(), logits[128:].var()], [128, 12])
        return np.mean(losses * factors)

    def expected(factors, custom):
        slopes = approx_fprime(current.astype(float), loss, 1e-7, factors, custom)
        return pytest.approx(slopes, rel=1e-4, abs=1e-5)

    samples, factors = Samples(x, y), rng.uniform(0, 2, len(y)).astype(np.float32)
    assert engine.gradient(weights, samples, anchor) == expected(1, True)
    assert engine.gradient(weights, WeightedSamples(x, y, factors), anchor) == expected(
        factors, True
    )
    usual = engine.gradient(weights, samples)
    assert usual == expected(1, False)
    without_objective = keras_engine("softmax", schema, wanted)
    assert np.array_equal(without_objective.gradient(weights, samples, anchor), usual)


def test_a_node_runs_only_what_its_operator_names(quick, toy_data, tmp_path):
    (other := tmp_path / "other").mkdir()
    settings = toy.settings(toy_data, train__objective=own(tmp_path, USUAL, "# unique"))
    for named, cause in ((None, "--objective FILE.py:Own"), (own(other, USUAL), "differs from")):
        with pytest.raises(InputError, match=cause):
            quick(settings, [memory.node(toy_data, custom_objective=named)])


def test_options_are_numbers_where_they_spell_one():
    given = {"a": "1e-3", "b": "False", "c": "soft", "d": 2}
    keys = {f"train.options.{key}": value for key, value in given.items()}
    found = to_config({"train.objective": "a.py:B"} | keys).train.options
    assert found == {"a": 0.001, "b": 0, "c": "soft", "d": 2}
    for value, cause in (("0,5", "should have a point"), ("nan", "finite"), ([1], "or a text")):
        with pytest.raises(InputError, match=f"train.options.a = .*{cause}"):
            to_config({"train.objective": "a.py:B", "train.options.a": value})
