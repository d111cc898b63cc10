"""Secure aggregation: its sum, its faults, and all that the server gets to see."""

import re
from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as tuning
from hypothesis import strategies as st

import fedpace
from fedpace.common.config.settings import to_config
from fedpace.common.errors import FinalError, InputError, RunError
from fedpace.common.protocol.messages import Response, RpcFailure
from fedpace.common.protocol.secure import (
    FixedPoint,
    KeyRequest,
    KeyResponse,
    ShareRequest,
    UnmaskRequest,
)
from fedpace.common.protocol.sums import SumRequest
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.secure import fixed_point
from fedpace.common.secure.primitives import KeyPair, apply_masks, commitment, self_mask
from fedpace.common.secure.shamir import combine
from fedpace.common.seeding import stream
from fedpace.server.aggregation.secure_graph import Graph
from fedpace.server.storage import checkpoint
from tests.support import memory, toy
from tests.support.helpers import on_both_engines, record, table
from tests.support.processes import timeless
from tests.support.reference import assert_reached, changes, cohorts, mean, weights_of

SECURE = {"privacy__secure_aggregation": True}
# The built-in data has 30 users, so these are not all neighbours.
MANY = {"privacy.secure_aggregation": True, "train.clients_per_round": 24, "train.steps": 3}
MANY |= {"rounds": 1, "train.lr": 0.01, "privacy.neighbours": 10, "privacy.threshold": 1 / 3}


@on_both_engines
@pytest.mark.also_on_jax
def test_it_is_the_plain_mean(uneven, start):
    run, w = uneven(**SECURE), start
    for number, cohort in cohorts(run):
        w = w + mean(changes(w, number, cohort))
    assert_reached(run, w)
    for ours, plain in zip(table(run, "rounds"), table(uneven(), "rounds"), strict=True):
        assert float(ours["train_loss"]) == pytest.approx(float(plain["train_loss"]), abs=1e-4)
        assert int(ours["bytes_up"]) == 4 * (15 * 4 + 8)


def test_other_keys_and_a_replay_without_any_give_the_same_bytes(uneven):
    keys = SECURE | {"algorithm__server": "adam", "algorithm__mu_rule": "adaptive"}
    run = uneven(algorithm__weighting="work", **keys)
    assert timeless(run, "rounds") == timeless(
        uneven(algorithm__weighting="work", **keys), "rounds"
    )
    assert memory.replays_exactly(run)


def test_statistics_of_the_data_are_summed_too(train, toy_data):
    settings = toy.exacting(toy_data) | {"rounds": 1}
    plain, secure = train(settings), train(settings | {"privacy.secure_aggregation": True})
    with np.load(plain / "checkpoint.npz") as a, np.load(secure / "checkpoint.npz") as b:
        for key in (key for key in a if key.startswith("arr_")):
            np.testing.assert_allclose(a[key], b[key], atol=1e-6)


@tuning(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=200), st.sampled_from([1e-3, 1, 16]))
def test_no_sum_overflows_and_the_error_has_its_bound(weights, limit):
    how = FixedPoint(
        weighting="", total_weight=sum(weights), users=len(weights), range=limit, clip=None
    )
    rows = stream(0, "values").uniform(-limit, limit, (len(weights), 6))
    rows[:, :2] = limit, -limit

    def decoded(loss):
        pairs = zip(rows, weights, strict=True)
        total = sum(fixed_point.encode(how, row, weight, loss) for row, weight in pairs)
        return fixed_point.decode(how, total, sum(weights))

    change, loss, excess = decoded(1024)
    exact = np.average(rows, axis=0, weights=weights)
    assert np.abs(change - exact).max() <= len(weights) * limit / 2**32 * 1.001
    assert (excess, round(loss)) == (0, 1024)
    assert decoded(1e9)[1:] == (None, 0)
    rows[-1, 3] = 2.5 * limit
    assert decoded(1)[2] == 3


@pytest.mark.parametrize("wrong", [0.05, 1e7])
def test_a_range_that_would_spoil_the_sum_stops_the_run_and_the_advice_works(
    quick, toy_data, start, wrong
):
    settings = toy.settings(toy_data, rounds=1, **SECURE)
    with pytest.raises(FinalError, match=r"Start a new run with privacy\.range=") as stopped:
        quick(settings | {"privacy.range": wrong})
    advised = float(re.search(r"with privacy\.range=([\d.]+\d)", str(stopped.value))[1])
    run = quick(settings | {"privacy.range": advised})
    ((number, cohort),) = cohorts(run)
    assert_reached(run, start + mean(changes(start, number, cohort)))


def test_with_differential_privacy_the_clients_clip(uneven):
    keys = {"privacy__clip": 0.3, "privacy__noise_multiplier": 0.5, "privacy__noise": "seeded"}
    assert_reached(uneven(**keys, **SECURE), weights_of(uneven(privacy__sampling="fixed", **keys)))


def losing(stage, name="node-1", how="leave"):
    def meddle(transport, node, request, response):
        if isinstance(request.content, stage) and node.name == name:
            if how == "raise":
                return RpcFailure("raised", "it broke")
            transport.leave(name) if how == "leave" else transport.clock.sleep(100)

    return meddle


def as_plain(quick, run):
    """The weighted mean of the same users' work, from a plain run in which the others fail."""
    kept = {row["user"] for row in table(run, "ledger") if row["weight"] != "0"}

    def fail(transport, node, request, response):
        if isinstance(request.content, TrainRequest) and request.content.user not in kept:
            return RpcFailure("raised", "left out")

    plain = {key: value for key, value in MANY.items() if not key.startswith("privacy")}
    return weights_of(quick(plain, None, fail))


@pytest.mark.parametrize("how", ["leave", "hang", "raise"])
@pytest.mark.parametrize("stage", [KeyRequest, ShareRequest, TrainRequest, UnmaskRequest])
def test_users_lost_at_any_stage_are_recovered_from(quick, stage, how):
    nodes, keys = memory.devices(None, 0, 0, 0, 0), {"stragglers.deadline": 5}
    run = quick(MANY | keys, nodes, losing(stage, how=how))
    theirs = {row["weight"] != "0" for row in table(run, "ledger") if row["node"] == "node-1"}
    assert theirs == {stage is UnmaskRequest}
    assert all(row["weight"] != "0" for row in table(run, "ledger") if row["node"] != "node-1")
    assert_reached(run, as_plain(quick, run), atol=1e-6)
    assert memory.replays_exactly(run)


@pytest.mark.parametrize(
    ("changes", "stage", "reason"),
    [
        (
            {"privacy.threshold": 1},
            UnmaskRequest,
            "fewer than 11 holders of a user's shares were left",
        ),
        (
            {"privacy.threshold": 0.9, "privacy.neighbours": 24},
            TrainRequest,
            "fewer than 22 users' work",
        ),
        ({"privacy.threshold": 0.1, "privacy.neighbours": 2}, TrainRequest, "form separate groups"),
    ],
)
def test_below_the_threshold_the_round_is_skipped_and_says_why(quick, changes, stage, reason):
    run = quick(MANY | changes, memory.devices(None, 0, 0, 0), losing(stage))
    assert any(reason in note for note in record(run)["notes"])
    rejected = [row for row in table(run, "ledger") if row["status"] == "rejected"]
    assert rejected and all(reason in row["note"] for row in rejected)
    assert {row["weight"] for row in table(run, "ledger")} == {"0"}
    assert record(run)["model_sha256"] == record(run)["initial_sha256"]
    assert memory.replays_exactly(run)


def test_a_false_share_skips_the_round_and_never_spoils_the_model(quick):
    def spoil(transport, node, request, response):
        if isinstance(request.content, UnmaskRequest):
            shares = {u: dict.fromkeys(s, bytes(16)) for u, s in response.content.shares.items()}
            return Response(response.content.model_copy(update={"shares": shares}))

    run = quick(MANY, None, spoil)
    assert "did not give its secret" in record(run)["notes"][0]
    assert record(run)["model_sha256"] == record(run)["initial_sha256"]


def test_no_update_can_be_read_from_all_that_the_server_receives(quick):
    """A slow node's replies come after the cut-off, and are in the capture too."""
    capture = []

    def listen(transport, node, request, response):
        capture.append((request.content, response))
        return losing(TrainRequest, how="hang")(transport, node, request, response)

    settings = MANY | {"stragglers.deadline": 5}
    run = quick(settings, memory.devices(None, 0, 0, 0, 0), listen)
    status = {row["user"]: row["status"] for row in table(run, "ledger")}
    keys = {
        u: k
        for _, a in capture
        if isinstance(a.content, KeyResponse)
        for u, k in a.content.keys.items()
    }
    uploads = {task.user: (task, a) for task, a in capture if isinstance(task, TrainRequest)}
    assert {status[user] for user in uploads} == {"complete", "late"}

    graph, shares = (
        Graph(to_config(settings), 1, {user: user for user in status}),
        defaultdict(dict),
    )
    for task, response in capture:
        for holder, opened in (
            response.content.shares.items() if isinstance(task, UnmaskRequest) else ()
        ):
            for sender, share in opened.items():
                number = sorted(graph.holders[sender]).index(holder) + 1
                assert shares[sender].setdefault(number, share) == share
    # All the shares of a user lie on one polynomial, so they are of one kind.
    seeds = {user: combine(held) for user, held in shares.items()}
    for user, held in shares.items():
        assert combine(dict(list(held.items())[: graph.threshold])) == seeds[user]
        is_custom = commitment(seeds[user]) == keys[user].commitment
        is_pairwise = KeyPair(seeds[user]).public == keys[user].masking
        assert (is_custom, is_pairwise) == (status[user] == "complete", status[user] == "late")

    for user, (task, response) in uploads.items():
        (values,), known = [array.copy() for array in response.arrays], []
        if status[user] == "complete":
            known.append((self_mask(seeds[user])[0], -1))
        for other, key in task.masks.neighbours.items():
            late, public = (user, key) if status[user] == "late" else (other, keys[user].masking)
            if status[late] == "late":
                known.append(
                    (KeyPair(seeds[late]).agree(public, "mask"), -1 if user < other else 1)
                )
        apply_masks(values, known)
        # Bare, every value would be within 2^27 of zero.
        assert response.content.loss == 0 and values.nbytes == 4 * 610 + 8
        assert np.mean(np.abs(values.view(np.int32)) > 2**30) == pytest.approx(0.5, abs=0.12)
        assert not response.client_state and response.content.loss_rms is None


def test_the_clock_charges_three_more_trips(quick, toy_data):
    device = {"step_rate": 2, "latency": 0.5, "up_mbps": 8e-3}
    keys = {"fleet__devices": [device], "train__steps": 4, "rounds": 1}
    (row,) = table(quick(toy.settings(toy_data, **keys, **SECURE)), "rounds")
    extra = 3 * 1 + (112 + 5 * 48 + 5 * 16) / 1000
    assert float(row["secure_seconds"]) == pytest.approx(extra)
    assert float(row["fleet_seconds"]) == pytest.approx(extra + 1 + 2 + 68 / 1000)
    assert int(row["key_bytes"]) == 5 * (112 + 5 * (64 + 48) + 5 * (48 + 16))


def test_a_fleet_with_dropouts_and_over_selection_replays_with_its_times(quick):
    fleet = {"fleet.devices": [{"step_rate": 1, "jitter": 1, "dropout": 0.1, "latency": 0.1}]}
    fleet |= {"fleet.over_selection": 0.4, "stragglers.deadline": 12, "rounds": 4}
    run = quick(MANY | fleet | {"train.clients_per_round": 15, "privacy.neighbours": 16})
    assert {row["status"] for row in table(run, "ledger")} == {
        "complete",
        "dropped",
        "late",
        "lost",
    }
    assert memory.replays_exactly(run)
    again = run.with_name(f"{run.name}-replayed")
    for name in ("fleet_seconds", "secure_seconds", "key_bytes", "bytes_up"):
        assert [r[name] for r in table(again, "rounds")] == [r[name] for r in table(run, "rounds")]


@pytest.mark.parametrize(
    "words",
    [
        "algorithm.aggregate=median",
        "algorithm.name=fedbuff",
        "compression.method=topk",
        "selection.name=oort",
        "measure.dissimilarity=true",
        "train.clients_per_round=1",
        "algorithm.name=OWN",
    ],
)
def test_what_needs_single_updates_is_refused(quick, feddyn, words):
    key, value = words.replace("OWN", feddyn).split("=")
    with pytest.raises(InputError, match="sees only the sum"):
        quick(MANY | {key: value})


SELECTOR = """import fedpace


class InTurn(fedpace.Selector):
    needs = {needs}

    def select(self, candidates, count):
        {line}
        return sorted(candidates, key=lambda u: self.seen[u].round if u in self.seen else 0)[:count]
"""


def test_a_selector_that_reads_no_losses_may_choose_and_gets_none(quick, toy_data, tmp_path):
    def settings(
        name, needs="set()", line="assert all(s.loss is None for s in self.seen.values())"
    ):
        (file := tmp_path / f"{name}.py").write_text(SELECTOR.format(needs=needs, line=line))
        keys = {"selection.name": f"{file}:InTurn", "train.clients_per_round": 2}
        return toy.settings(toy_data) | keys

    secure = {"privacy.secure_aggregation": True}
    run, plain = quick(settings("blind") | secure), quick(settings("plain", line="pass"))
    users = [row["user"] for row in table(run, "ledger")]
    assert users == [row["user"] for row in table(plain, "ledger")] and len(set(users)) == 5
    assert_reached(run, weights_of(plain))
    assert memory.replays_exactly(run)
    with pytest.raises(InputError, match="InTurn needs each user's own loss"):
        quick(settings("undeclared", needs="fedpace.Selector.needs") | secure)
    with pytest.raises(RunError, match="calls `losses`"):
        quick(settings("asking", line="self.losses(candidates)") | secure)


@pytest.mark.parametrize(
    "keys",
    [
        {"algorithm__name": "fednova", "train__momentum": 0.5},
        {"algorithm__name": "scaffold", "algorithm__weighting": "work"},
        {"algorithm__name": "scaffold", "algorithm__normalize": True, "algorithm__mu": 0.5},
        {
            "algorithm__name": "scaffold",
            "algorithm__personal": "fedper",
            "algorithm__personal_layers": "bias",
        },
        {"algorithm__name": "ditto", "algorithm__mu_rule": "adaptive", "eval__validation": 0.3},
        {"eval__metric": "auc", "eval__finetune_epochs": 1, "train__class_weight": "balanced"},
        {"eval__metric": "balanced_accuracy", "eval__users": 3},
    ],
    ids=lambda keys: "-".join(map(str, keys.values())),
)
def test_algorithms_and_scores_are_those_of_a_plain_run(quick, toy_data, tmp_path, keys):
    work = {"stragglers__share": 0.5, "algorithm__partial_work": "keep", "train__epochs": 2}
    settings = toy.settings(toy_data, rounds=5, train__clients_per_round=4, **work, **keys)
    nodes = memory.devices(toy_data, 0, 0, 0, state=tmp_path)
    plain, run = quick(settings), quick(settings | {"privacy.secure_aggregation": True}, nodes)
    assert_reached(run, weights_of(plain))
    ours, theirs = (table(each, "rounds")[-1] for each in (run, plain))
    for column in (name for name in theirs if re.match("test|valid|personal|panel|mu", name)):
        expected = "" if re.search(r"_p\d0$", column) else theirs[column]
        assert float(ours[column] or -1) == pytest.approx(float(expected or -1), abs=1e-5), column
    for key in ("guess", "class_weights"):
        assert record(run)[key] == record(plain)[key]
    assert not any(row["test_accuracy"] for row in table(run, "users"))
    assert memory.replays_exactly(run)


def test_a_skipped_round_leaves_the_users_state_as_it_was(quick, tmp_path):
    keys = MANY | {"algorithm.name": "scaffold", "privacy.threshold": 1}
    nodes = memory.devices(None, 0, 0, 0, state=tmp_path)
    run = quick(keys, nodes, losing(UnmaskRequest))
    assert {row["status"] for row in table(run, "ledger")} == {"rejected"}
    assert not checkpoint.read(run / "checkpoint.npz").node_states


@pytest.mark.parametrize(("how", "is_scored"), [("leave", True), ("raise", True), ("hang", False)])
def test_scores_are_summed_again_only_if_the_missing_part_cannot_come(quick, how, is_scored):
    nodes = memory.devices(None, 0, 0, 0)
    run = quick(MANY | {"nodes.timeout": 50}, nodes, losing(SumRequest, how=how))
    others = (int(row["test_samples"]) for row in table(run, "users") if row["node"] != "node-1")
    assert table(run, "rounds")[0]["test_samples"] == (str(sum(others)) if is_scored else "")


def test_one_nodes_scores_never_come_alone(quick):
    run = quick(MANY, memory.devices(None, 0, 0), losing(SumRequest))
    assert not table(run, "rounds")[0]["test_samples"]
    assert any("subtract its own part" in note for note in record(run)["notes"])


@pytest.mark.parametrize("stage", [ShareRequest, TrainRequest, UnmaskRequest])
def test_a_node_answers_each_stage_once(quick, stage):
    refused = []

    def ask_again(transport, node, request, response):
        if isinstance(request.content, stage):
            with pytest.raises(RunError, match="already answered"):
                node.handle(request)
            refused.append(request)

    run = quick(MANY, memory.devices(None, 0, 0, 0), ask_again)
    assert refused and {row["status"] for row in table(run, "ledger")} == {"complete"}


def test_by_default_no_node_holds_enough_shares_and_one_may_leave(quick):
    keys = {key: value for key, value in MANY.items() if not key.startswith("privacy")}
    keys |= {"privacy.secure_aggregation": True}
    run = quick(keys, memory.devices(None, 0, 0, 0), losing(TrainRequest))
    largest = max(Counter(row["node"] for row in table(run, "ledger")).values())
    assert int(table(run, "rounds")[0]["secure_threshold"]) > largest
    assert_reached(run, as_plain(quick, run), atol=1e-6)
    assert memory.replays_exactly(run)
    low = quick(MANY, memory.devices(None, 0, 0, 0))
    assert any("threshold is so low" in note for note in record(low)["notes"])


def test_a_regression_and_its_baseline_are_scored_from_sums(quick, tmp_path):
    x = stream(0, "regression").normal(size=(200, 3))
    source = x, 1e6 + 5e4 * x.sum(axis=1), np.arange(200) % 6
    data = fedpace.prepare(source, tmp_path / "data", task="regression").path
    keys = {"data.path": str(data), "rounds": 2, "eval.metric": "mae"}
    plain = quick(keys)
    run = quick(keys | {"privacy.secure_aggregation": True}, memory.devices(data, 0, 0, 0))
    ours, theirs = (table(each, "rounds")[-1] for each in (run, plain))
    for column in ("test_rmse", "test_mae", "test_loss"):
        assert float(ours[column]) == pytest.approx(float(theirs[column]), rel=1e-5)
    assert record(run)["guess"] == pytest.approx(record(plain)["guess"], rel=1e-12)
