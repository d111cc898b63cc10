"""Asynchronous rounds on the virtual clock, against a simulation that shares no code with them."""

import heapq
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import InputError, RunError
from fedpace.runs.replay import prepare_replay
from fedpace.server import assembly
from fedpace.server.storage import checkpoint
from tests.support import memory, reference, toy
from tests.support.helpers import on_both_engines, record, table
from tests.support.processes import timeless
from tests.support.reference import assert_reached, weights_of

RATES = {"one": 1.13, "=few": 2.71, "b": 4.57, "c": 7.93, "é": 17.9}
FLEET = [{"user": user, "step_rate": rate} for user, rate in RATES.items()] + [{"step_rate": 1}]
STEPS, ROUNDS, WIDTH = 4, 14, 20_000


def settings(data, name="fedbuff", **changes):
    base = {"rounds": ROUNDS, "fleet__devices": FLEET, "train__steps": STEPS, "algorithm__mu": 0}
    base |= {"algorithm__name": name, "train__concurrency": 5, "train__clients_per_round": 3}
    return toy.settings(data, **base | changes)


def simulate(w, size, step, cap=np.inf, deadline=np.inf, **solver):
    """Everybody trains all the time. The buffer holds (change, base, staleness, user)."""
    models, events, buffer, order, begun = [w], [], [], [], Counter()

    def set_out(user, now):
        number, seconds = len(models), min(deadline, STEPS / RATES[user])
        steps = STEPS if seconds < deadline else int(deadline * RATES[user])
        repeat, begun[number, user] = begun[number, user], begun[number, user] + 1
        heapq.heappush(events, (round(now + seconds, 6), user, number, steps, repeat))

    for user in RATES:
        set_out(user, 0)
    while len(models) <= ROUNDS:
        now, user, number, steps, repeat = heapq.heappop(events)
        staleness, base = len(models) - number, models[number - 1]
        order.append((len(models), user, staleness))
        if staleness <= cap:
            trained = reference.local(base, number, user, steps, repeat=repeat, **solver)
            buffer.append((trained - base, base, staleness, user))
        if len(buffer) == size:
            models.append(step(models[-1], buffer))
            buffer = []
        set_out(user, now)
    return models[-1], order, now


def buffered(discount=lambda t: (1 + t) ** -0.5, lr=1):
    return lambda w, buffer: w + lr * np.mean([c * discount(t) for c, _, t, _ in buffer], axis=0)


def by_samples(w, buffer):
    sizes = [reference.SIZES[user] for *_, user in buffer]
    return w + np.average([c / np.sqrt(1 + t) for c, _, t, _ in buffer], axis=0, weights=sizes)


def mixing(w, buffer):
    ((change, base, staleness, _),) = buffer
    share = 0.6 / np.sqrt(1 + staleness)
    return (1 - share) * w + share * (base + change)


def with_momentum():
    velocity = np.zeros(15)

    def step(w, buffer):
        velocity[:] = 0.9 * velocity + buffered()(0, buffer)
        return w + velocity

    return step


CASES = {
    "fedbuff": ({}, 3, buffered, {}),
    "fedasync": ({"name": "fedasync", "train__clients_per_round": None}, 1, lambda: mixing, {}),
    "mu": ({"algorithm__mu": 2}, 3, buffered, {"mu": 2}),
    "cap": ({"algorithm__max_staleness": 1}, 3, buffered, {"cap": 1}),
    "samples": ({"algorithm__weighting": "samples"}, 3, lambda: by_samples, {}),
    "momentum": ({"algorithm__server": "momentum"}, 3, with_momentum, {}),
    "constant": (
        {"algorithm__staleness": "constant", "algorithm__server_lr": 0.5},
        3,
        lambda: buffered(lambda t: 1, 0.5),
        {},
    ),
    "hinge": (
        {"algorithm__staleness": "hinge", "algorithm__staleness_knee": 1},
        3,
        lambda: buffered(lambda t: 1 if t <= 1 else 1 / (10 * (t - 1) + 1)),
        {},
    ),
    "partial": (
        {"stragglers__deadline": 2, "algorithm__partial_work": "keep"},
        3,
        buffered,
        {"deadline": 2},
    ),
}


def check(runner, data, start, case):
    changes, size, step, options = CASES[case]
    run = runner(settings(data, **changes))
    expected, order, seconds = simulate(start, size, step(), **options)
    rows = table(run, "ledger")
    assert [(int(r["round"]), r["user"].lstrip("'"), int(r["staleness"])) for r in rows] == order
    assert sum(float(r["fleet_seconds"]) for r in table(run, "rounds")) == pytest.approx(seconds)
    assert_reached(run, expected)
    return run


@pytest.mark.parametrize("case", CASES)
def test_against_numpy(quick, toy_data, start, case):
    run = check(quick, toy_data, start, case)
    assert max(int(row["staleness"]) for row in table(run, "ledger")) > 1
    assert memory.replays_exactly(run)


@on_both_engines
def test_each_engine_against_numpy(runner, toy_data, start):
    run = check(runner, toy_data, start, "mu")
    assert any(row["repeat"] == "1" for row in table(run, "ledger"))


@pytest.mark.parametrize("fleet", [[{"step_rate": 3, "latency": 1}], []])
def test_where_all_arrive_together_it_is_fedavg(quick, toy_data, fleet):
    ours = quick(settings(toy_data, fleet__devices=fleet, train__concurrency=3))
    plain = {"train__concurrency": None, "algorithm__weighting": "uniform"}
    fedavg = quick(settings(toy_data, "fedavg", fleet__devices=fleet, **plain))
    assert_reached(ours, weights_of(fedavg))
    times = ([row["fleet_seconds"] for row in table(run, "rounds")] for run in (ours, fedavg))
    assert next(times) == next(times)


def test_the_concurrency_is_kept_and_sets_the_staleness(quick):
    device = {"step_rate": 5, "jitter": 0.5, "dropout": 0.1}
    keys = {"algorithm.name": "fedbuff", "train.concurrency": 12, "train.clients_per_round": 4}
    rows = table(
        quick(keys | {"fleet.devices": [device], "train.steps": 2, "rounds": 60}), "ledger"
    )
    starts = [float(row["start_seconds"]) for row in rows]
    ends = [
        round(start + float(row["seconds"]), 6) for start, row in zip(starts, rows, strict=True)
    ]
    assert ends == sorted(ends)
    events = sorted([(start, 1) for start in starts] + [(end, -1) for end in ends])
    assert max(accumulate(change for _, change in events)) == 12
    kept = [row for row in rows if row["status"] == "complete"]
    assert set(Counter(row["round"] for row in kept).values()) == {4}
    assert np.mean([int(row["staleness"]) for row in kept]) == pytest.approx(11 / 4, rel=0.15)


def test_a_thousand_in_training_do_not_cost_a_thousand_models(quick, tmp_path):
    x, y = np.ones((1, WIDTH), np.float32), np.zeros(1, np.int32)
    data = toy.write(
        tmp_path / "data", {f"u{n}": [(x, y), (x[:0], y[:0])] for n in range(1000)}, WIDTH
    )
    keys = {"train__concurrency": 1000, "train__clients_per_round": 1, "eval__every": 1000}
    keys |= {"rounds": 150, "fleet__devices": [{"step_rate": 1, "jitter": 1}]}
    peaks = memory.traced_memory(run := tmp_path / "run", settings(data, "fedasync", **keys))
    assert max(peaks) - peaks[5] < 40 * 12 * WIDTH
    state = checkpoint.read(run / "checkpoint.npz")
    assert len(state.pending) == 999
    assert len(list(run.glob("user-states/*"))) == len({f.round for f in state.pending}) > 100


def test_later_work_starts_early_so_that_every_worker_is_busy(quick, toy_data):
    rounds = []

    def note(transport, node, request, response):
        rounds.append(getattr(request.content, "round", None))

    given = settings(toy_data, "fedasync", train__clients_per_round=1, rounds=2, eval__every=9)
    run = quick(given, [memory.node(toy_data, workers=2)], note)
    assert rounds[2:7] == [1] * 5
    assert record(run)["model_sha256"] == record(quick(given))["model_sha256"]


def test_users_of_one_host_take_turns(quick, toy_data):
    devices = [device | {"host": "shared"} for device in FLEET]
    assert {
        r["staleness"] for r in table(quick(settings(toy_data, fleet__devices=devices)), "ledger")
    } == {"0"}
    plain = {"train__concurrency": None, "train__clients_per_round": 5, "rounds": 1}
    (row,) = table(quick(settings(toy_data, "fedavg", fleet__devices=devices, **plain)), "rounds")
    assert float(row["fleet_seconds"]) == pytest.approx(sum(STEPS / r for r in RATES.values()))


def test_a_round_ends_even_if_no_work_ever_counts(quick, toy_data, start):
    run = quick(settings(toy_data, stragglers__deadline=0.01, rounds=2))
    assert Counter(row["status"] for row in table(run, "ledger")) == {"dropped": 130}
    assert_reached(run, start)


def test_a_faulty_reply_leaves_its_place_in_the_buffer_empty(quick, toy_data, start):
    def spoil(transport, node, request, response):
        if getattr(request.content, "user", None) == "c":
            response.arrays[0][0] = np.nan

    run = quick(settings(toy_data, rounds=1), None, spoil)
    assert [row["status"] for row in table(run, "ledger")] == ["complete", "complete", "rejected"]
    changes = [reference.local(start, 1, "é", STEPS, repeat=n) - start for n in (0, 1)]
    assert_reached(run, start + sum(changes) / 3)
    assert memory.replays_exactly(run)


def test_drawn_stragglers_have_their_share_on_any_nodes(quick, toy_data):
    given = settings(toy_data, fleet__devices=[], stragglers__share=0.3, rounds=60)
    run = quick(given)
    dropped = [row["status"] == "dropped" for row in table(run, "ledger")]
    assert np.mean(dropped) == pytest.approx(0.3, abs=0.08)
    assert timeless(run, "rounds") == timeless(
        quick(given, memory.devices(toy_data, 0, 9)), "rounds"
    )


def test_a_replay_with_other_weights_keeps_the_order(quick, toy_data, start, tmp_path):
    run = quick(settings(toy_data))
    again = prepare_replay(run, {"algorithm.staleness": "constant"}, tmp_path / "a").run
    assert_reached(memory.finish(again), simulate(start, 3, buffered(lambda t: 1))[0])
    assert [row["fleet_seconds"] for row in table(again.path, "rounds")] == [
        row["fleet_seconds"] for row in table(run, "rounds")
    ]
    smaller = prepare_replay(run, {"compression.method": "float16"}, tmp_path / "b").run
    assert {row["fleet_seconds"] for row in table(memory.finish(smaller), "rounds")} == {""}
    for change in ({"algorithm.partial_work": "keep"}, {"algorithm.max_staleness": 1}):
        with pytest.raises(InputError, match=f"cannot change {next(iter(change))}"):
            prepare_replay(run, change, tmp_path / "c")
    with pytest.raises(InputError, match=r"cannot change algorithm\.schedule"):
        prepare_replay(run, {"algorithm.name": "fedadam"}, tmp_path / "c")


OWN = """
import fedpace
class Own(fedpace.AlgorithmPart):
    def correction(self, user):
        {}
        return 0 * self.weights + 0.1
    def contribution(self, work, change):
        return change * (1 + work.staleness) ** 0.5
"""


def test_an_own_part_is_given_the_staleness_and_may_correct(quick, toy_data, start, tmp_path):
    file = tmp_path / "own.py"
    given = settings(toy_data, f"{file}:Own", algorithm__schedule="fedbuff")
    file.write_text(OWN.format("pass"))
    assert_reached(quick(given), simulate(start, 3, buffered(lambda t: 1), shift=0.1)[0])
    file.write_text(OWN.format("self.state['calls'] = 1"))
    with pytest.raises(RunError, match="changes its state in `correction`"):
        quick(given)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("algorithm.name=fedavg train.concurrency=5", "does nothing in synchronous rounds"),
        ("algorithm.name=fedavg algorithm.max_staleness=5", "goes with fedbuff, fedasync"),
        ("algorithm.alpha=0.5", "goes with fedasync"),
        ("algorithm.staleness=hinge algorithm.staleness_power=1", "goes with polynomial"),
        ("algorithm.correction=scaffold", "needs a server that waits"),
        ("algorithm.name=fedasync algorithm.normalize=true", "whole models are mixed"),
        ("algorithm.name=fedasync algorithm.aggregate=median", "buffer of 3"),
        ("fleet.name=phones fleet.over_selection=0.3", "waits for nobody"),
        ("privacy.clip=1 privacy.noise_multiplier=1", "quick users more often"),
    ],
)
def test_what_has_no_meaning_is_refused(words, cause):
    with pytest.raises(InputError, match=cause):
        keys = dict(word.split("=") for word in words.split())
        assembly.load(to_config({"algorithm.name": "fedbuff"} | keys))
