"""Users' own models and the two baselines, against NumPy."""

import numpy as np
import pytest

import fedpace
from fedpace.common.errors import InputError
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.seeding import stream
from fedpace.runs.replay import prepare_replay
from tests.support import memory, reference, toy
from tests.support.helpers import on_both_engines, record, table
from tests.support.processes import timeless
from tests.support.reference import LR, SIZES, assert_reached, cohorts, local, mean

TESTED = [user for user, splits in toy.USERS.items() if len(splits[1][1])]


def loss_and_hits(w, user):
    x, y = toy.USERS[user][1]
    logits = x @ w[:12].reshape(4, 3) + w[12:]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(y)), y]
    return np.c_[losses, logits.argmax(axis=1) == y]


def assert_scored_with(run, own, shared):
    each = {user: loss_and_hits(own.get(user, shared), user) for user in TESTED}
    last = table(run, "rounds")[-1]
    found = float(last["personal_loss"]), float(last["personal_accuracy"])
    assert found == pytest.approx(np.concatenate(list(each.values())).mean(axis=0), rel=1e-5)
    assert int(last["personal_untrained"]) == len(each.keys() - own.keys()) > 0
    rows = {row["user"]: row for row in table(run, "users")}
    for user, scores in each.items():
        assert float(rows[user]["personal_accuracy"]) == pytest.approx(scores[:, 1].mean())
        assert rows[user]["personal_untrained"] == str(int(user not in own))


def test_fedper_shares_all_but_the_last_layer(uneven, start):
    """The NumPy model's last layer is its bias."""
    run, w, heads = uneven(algorithm__name="fedper"), start, {}
    for number, cohort in cohorts(run):
        begun = {user: np.r_[w[:12], heads.get(user, w[12:])] for user in cohort}
        trained = {user: local(begun[user], number, user, cohort[user]) for user in cohort}
        heads |= {user: model[12:] for user, model in trained.items()}
        w = np.r_[mean(trained)[:12], w[12:]]
    assert_reached(run, w)
    assert_scored_with(run, {user: np.r_[w[:12], head] for user, head in heads.items()}, w)
    assert {(r["bytes_up"], r["bytes_down"]) for r in table(run, "rounds")} == {("192", "192")}
    assert record(run)["personal_layers"] == ["bias"]


@on_both_engines
@pytest.mark.also_on_jax
def test_ditto_pulls_a_second_model_to_the_global_one(uneven, start):
    run = uneven(algorithm__name="ditto", algorithm__ditto_lambda=2, train__momentum=0.5)
    w, own = start, {}
    for number, cohort in cohorts(run):
        for user, steps in cohort.items():
            v = own.get(user, w)
            own[user] = local(v, number, user, steps, mu=2, shift=2 * (v - w), momentum=0.5)
        w = w + mean(reference.changes(w, number, cohort, momentum=0.5))
    assert_reached(run, w)
    assert_scored_with(run, own, w)


@on_both_engines
def test_alone_each_user_goes_on_from_its_own_model(uneven, start):
    run, own = uneven(algorithm__name="local"), {}
    for number, cohort in cohorts(run):
        own |= {user: local(own.get(user, start), number, user, cohort[user]) for user in cohort}
    assert_reached(run, start)
    assert_scored_with(run, own, start)
    assert {(r["bytes_up"], r["bytes_down"]) for r in table(run, "rounds")} == {("0", "0")}


@on_both_engines
def test_fine_tuning_scores_a_copy(uneven):
    run, plain = uneven(eval__finetune_epochs=2, eval__finetune_lr=0.02), uneven()
    w = reference.weights_of(run)
    own = {user: local(w, 0, user, 2 * -(-size // 5), lr=0.02) for user, size in SIZES.items()}
    assert_scored_with(run, own, w)
    for ours, theirs in zip(timeless(run, "rounds"), timeless(plain, "rounds"), strict=True):
        assert theirs.items() <= ours.items()


@on_both_engines
def test_central_sees_as_many_samples_as_the_cohort_would(runner, toy_data, start):
    keys = {"train__clients_per_round": 3, "train__epochs": 2}
    run, w = runner(toy.settings(toy_data, algorithm__name="central", **keys)), start
    x, y = (np.concatenate([toy.USERS[user][0][part] for user in sorted(SIZES)]) for part in (0, 1))
    for number, cohort in cohorts(runner(toy.settings(toy_data, **keys))):
        count = 2 * sum(SIZES[user] for user in cohort)
        rest = stream(0, "pool", number, "(all users)").choice(69, count % 69, replace=False)
        rows = np.r_[np.tile(np.arange(69), count // 69), rest]
        rows = rows[stream(0, "batches", number, "(all users)").permutation(count)]
        for batch in np.split(rows, range(5, count, 5)):
            exp = np.exp(x[batch] @ w[:12].reshape(4, 3) + w[12:])
            error = (exp / exp.sum(axis=1, keepdims=True) - np.eye(3)[y[batch]]) / len(batch)
            w = w - LR * np.r_[(x[batch].T @ error).ravel(), error.sum(axis=0)]
        assert int(table(run, "ledger")[number - 1]["weight"]) == count
    assert_reached(run, w)


def test_central_needs_a_node_that_holds_everything(quick, toy_data, tmp_path):
    settings = toy.settings(toy_data, algorithm__name="central", fleet__name="phones")
    run = quick(settings, memory.devices(toy_data, 0, 5))
    assert timeless(run, "rounds") == timeless(quick(settings), "rounds")
    assert "no fleet, straggler or deadline" in record(run)["notes"][0]
    assert memory.replays_exactly(run)
    sites = [toy.write(tmp_path / user, {user: toy.USERS[user]}) for user in "bc"]
    with pytest.raises(InputError, match="one node that holds every user"):
        quick(settings, [memory.node(site, site.name) for site in sites])


@pytest.mark.parametrize("real", [False, True])
def test_a_deadline_covers_both_of_dittos_models(quick, toy_data, tmp_path, real):
    keys = {"train__steps": 30, "stragglers__deadline": 1, "algorithm__partial_work": "keep"}
    keys |= {} if real else {"fleet__devices": [{"step_rate": 20}]}
    nodes = memory.devices(toy_data, 20) if real else None
    run = quick(toy.settings(toy_data, algorithm__name="ditto", **keys), nodes)
    assert {row["steps_done"] for row in table(run, "ledger")} == {"10"}
    with pytest.raises(InputError, match="two models in each step"):
        prepare_replay(run, {"algorithm.name": "fedprox"}, tmp_path / "again")


@pytest.mark.parametrize("personal", ["fedper", "ditto"])
def test_with_fedbuff_on_real_nodes_a_replay_has_the_same_own_models(
    quick, toy_data, tmp_path, personal
):
    keys = {"algorithm__name": "fedbuff", "algorithm__personal": personal, "rounds": 20}
    run = quick(toy.settings(toy_data, eval__every=4, **keys), memory.devices(toy_data, 90, 7))
    again = memory.finish(prepare_replay(run, {}, tmp_path / "again").run)
    assert timeless(again, "rounds") == timeless(run, "rounds")
    assert any(row["repeat"] != "0" for row in table(run, "ledger"))


def test_own_weights_outlive_their_node(quick, toy_data):
    def replace_it(transport, node, request, response):
        task = request.content
        if isinstance(task, TrainRequest) and task.round == 3 and node.name == "local":
            transport.leave("local")
            transport.join(memory.node(toy_data, "another"))

    settings = toy.settings(toy_data, algorithm__name="ditto", rounds=5)
    run = quick(settings, None, replace_it)
    assert "left" in record(run)["notes"][0]
    assert timeless(run, "rounds") == timeless(quick(settings), "rounds")


def test_memory_does_not_grow_with_the_users(tmp_path):
    width = 20_000
    x, y = np.ones((1, width), np.float32), np.zeros(1, np.int32)
    data = toy.write(tmp_path / "data", {f"u{n}": [(x, y)] * 2 for n in range(150)}, width)
    settings = toy.settings(data, algorithm__name="local", rounds=1, train__clients_per_round=150)
    peaks = memory.traced_memory(tmp_path / "run", settings)
    assert max(peaks) - peaks[2] < 20 * 12 * width
    assert len(list(tmp_path.glob("run/user-states/*"))) == 150


def test_stopping_goes_by_users_own_models(quick, toy_data):
    keys = {"eval__validation": 0.3, "eval__every": 1, "stop__target": 0.8, "rounds": 200}
    rows = table(quick(toy.settings(toy_data, algorithm__name="local", **keys)), "rounds")
    reached = [float(row["personal_validation_accuracy"]) >= 0.8 for row in rows]
    assert reached[-1] and not any(reached[:-1]) and float(rows[-1]["validation_accuracy"]) < 0.8


def test_a_replay_notices_other_own_models(quick, toy_data, tmp_path):
    run = quick(toy.settings(toy_data, algorithm__name="ditto"))
    again = prepare_replay(run, {"algorithm.ditto_lambda": 5}, tmp_path / "again")
    assert record(memory.finish(again.run))["model_sha256"] == record(run)["model_sha256"]
    assert again.first_difference() == 1


def test_diverged_fine_tuning_is_told(quick, toy_data):
    run = quick(toy.settings(toy_data, eval__finetune_epochs=9, eval__finetune_lr=1e38))
    assert "personal models have diverged" in record(run)["notes"][0]
    assert "own models diverged" in fedpace.load(run).verdict


def test_held_out_users_cannot_have_own_models(quick, tmp_path):
    (train, test), none = toy.USERS["b"], toy.USERS["empty"][0]
    data = toy.write(tmp_path / "data", {"a": [train, none], "b": [none, test]})
    with pytest.raises(InputError, match="both training and test samples"):
        quick(toy.settings(data, algorithm__name="local"))


def test_spoilt_own_weights_are_rejected(quick, toy_data):
    def spoil(transport, node, request, response):
        if getattr(request.content, "user", None) == "b":
            response.client_state["personal"][:4] = 255

    ledger = table(quick(toy.settings(toy_data, algorithm__name="ditto"), None, spoil), "ledger")
    assert {row["status"] for row in ledger if row["user"] == "b"} == {"rejected"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("algorithm.name=fedbn", "needs a trainable BatchNormalization"),
        ("algorithm.name=fedper algorithm.personal_layers=bais", "Did you mean bias"),
        ("algorithm.name=fedper algorithm.personal_layers=-3", "The layers are kernel, bias"),
        ("algorithm.name=fedper algorithm.personal_layers=-1,kernel", "nothing would be shared"),
        ("algorithm.ditto_lambda=1", "goes with ditto"),
        ("algorithm.name=local algorithm.mu=1", "algorithm.mu has no meaning for local"),
        ("algorithm.name=local compression.method=int8", "no meaning for local"),
        ("algorithm.name=central algorithm.server=adam", "no meaning for central"),
        ("algorithm.name=central stop.fleet_seconds=5", "no devices to time"),
        ("algorithm.name=fedper privacy.clip=1 privacy.noise_multiplier=1", "own layers carry"),
        ("algorithm.name=ditto algorithm.ditto_lambda=30", "would diverge"),
        ("eval.finetune_lr=0.1", "does nothing without"),
    ],
)
def test_refusals(quick, words, cause):
    with pytest.raises(InputError, match=cause):
        quick(dict(word.split("=") for word in words.split()))
