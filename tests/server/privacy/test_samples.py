"""DP-SGD at the sites, and their accounts."""

import json
from collections import Counter

import dp_accounting as dp
import numpy as np
import pytest
from scipy import stats

from fedpace.client.budget import Budget
from fedpace.client.data import PoissonBatches
from fedpace.common.config.settings import from_words, to_config
from fedpace.common.errors import InputError, RunError
from fedpace.common.privacy.noise import CipherStream
from fedpace.common.protocol.training import TrainRequest
from fedpace.common.seeding import stream
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, reference, toy
from tests.support.helpers import on_both_engines, record, table
from tests.support.reference import LR, SIZES, assert_reached, cohorts

SITES = {"privacy.unit": "sample", "privacy.clip": 2}


def private_change(start, number, user, steps):
    batches, noise = (
        CipherStream(stream(0, p, number, user).bytes(16)) for p in ("batches", "noise")
    )
    size, w, draws = min(5, SIZES[user]), start, np.empty(15, np.float32)
    indices, sizes = PoissonBatches(SIZES[user], size, batches).take(steps)
    for rows in np.split(indices, sizes.cumsum()[:-1]):
        noise.fill_normal(draws)
        each = (reference.gradient(w, user, [row]) for row in rows)
        total = sum(g * min(1, 2 / np.linalg.norm(g)) for g in each) + 2 * 0.5 * draws
        w = w - LR * (total / size + 0.5 * (w - start))
    return w - start


@on_both_engines
@pytest.mark.also_on_jax
def test_each_step_clips_each_sample_and_adds_noise(uneven, start):
    keys = {"privacy.noise_multiplier": 0.5, "privacy.noise": "seeded", "algorithm.mu": 0.5}
    run, w = uneven(**SITES, **keys), start
    for number, cohort in cohorts(run):
        w = w + reference.mean({u: private_change(w, number, u, n) for u, n in cohort.items()})
    assert_reached(run, w, atol=2e-5)
    assert not any(row["train_loss"] for row in table(run, "rounds"))
    assert record(run)["guess"] is None


def test_batches_take_each_sample_independently():
    indices, sizes = PoissonBatches(50, 4, CipherStream(bytes(16))).take(20_000)
    expected = stats.binom.pmf(range(11), 50, 0.08) * 20_000
    assert np.bincount(sizes)[:11] == pytest.approx(expected, abs=200)
    assert stats.chisquare(np.bincount(indices)).pvalue > 0.001 and indices.max() == 49


def test_the_noise_is_normal_and_uncorrelated():
    CipherStream(bytes(16)).fill_normal(values := np.empty(200_001, np.float32))
    assert stats.kstest(values, "norm").pvalue > 0.001
    for power in (1, 2):
        spectrum = np.abs(np.fft.rfft(stats.zscore(values.astype(float) ** power))) ** 2
        assert np.abs(np.fft.irfft(spectrum)[1:]).max() / len(values) < 0.015


def accounts(folder):
    return {a["user"]: a for a in (json.loads(p.read_text()) for p in folder.rglob("account.json"))}


def epsilon(account):
    terms = account["terms"]
    step = dp.PoissonSampledDpEvent(terms["rate"], dp.GaussianDpEvent(terms["noise_multiplier"]))
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    return accountant.compose(step, account["steps"]).get_epsilon(terms["delta"])


def test_a_straggler_pays_for_the_steps_that_it_took_even_if_they_are_dropped(
    quick, toy_data, tmp_path
):
    settings = toy.settings(toy_data, stragglers__deadline=1, train__steps=4) | SITES
    run = quick(settings | {"privacy.epsilon": 2}, memory.devices(toy_data, 0, 2, state=tmp_path))
    done, found = Counter(), accounts(tmp_path)
    for row in table(run, "ledger"):
        done[row["user"].removeprefix("'")] += int(row["steps_done"])
    assert {user: account["steps"] for user, account in found.items()} == done
    assert set(done.values()) == {6, 12}
    assert record(run)["privacy"]["epsilon"] == pytest.approx(
        max(map(epsilon, found.values())), rel=0.01
    )
    assert 1.95 < record(run)["privacy"]["epsilon"] <= 2


@pytest.mark.parametrize("on_fleet", [False, True])
def test_a_site_remembers_the_steps_that_a_crashed_server_forgot(toy_data, tmp_path, on_fleet):
    keys = {"privacy.epsilon": 2, "train.steps": 4, "algorithm.partial_work": "keep", "rounds": 4}
    keys |= {"fleet.devices": [{"step_rate": 1}]} if on_fleet else {}
    run, sent = tmp_path / "run", Counter()

    def listen(transport, node, request, response):
        if isinstance(task := request.content, TrainRequest):
            sent[task.user] += response.content.steps
            if (task.round, task.user, sent[task.user]) == (2, "b", 8):
                raise KeyboardInterrupt

    def nodes():
        return memory.devices(toy_data, 0, state=tmp_path / "site")

    with pytest.raises(KeyboardInterrupt):
        memory.start(run, toy.settings(toy_data) | SITES | keys, nodes(), listen)
    memory.finish(RunFolder(run), nodes(), listen)
    assert set(sent.values()) == {16}
    assert [row["steps_done"] for row in table(run, "ledger") if row["user"] == "b"] == list("4440")
    assert any("site b has spent" in note for note in record(run)["notes"])


def test_a_site_that_is_drawn_often_stops_at_its_budget(quick, toy_data):
    keys = {"privacy.epsilon": 2, "train.steps": 2, "train.clients_per_round": 2, "rounds": 10}
    run, done = quick(toy.settings(toy_data) | SITES | keys), Counter()
    for row in table(run, "ledger"):
        done[row["user"]] += int(row["steps_done"])
    assert max(done.values()) == 8 and "budget is spent" in str(table(run, "ledger"))


def test_a_site_checks_the_servers_terms_and_holds_it_to_them(quick, toy_data, tmp_path):
    tasks = []
    quick(
        toy.settings(toy_data) | SITES | {"privacy.epsilon": 2},
        None,
        lambda *given: tasks.append(given[2].content),
    )
    task = next(task for task in tasks if isinstance(task, TrainRequest))
    terms = task.dp_sgd.model_copy(update={"noise_multiplier": task.dp_sgd.noise_multiplier * 0.9})
    cheating, file = task.model_copy(update={"dp_sgd": terms}), tmp_path / "account.json"
    with pytest.raises(RunError, match="too little for an epsilon of 2"):
        Budget(cheating, SIZES[task.user], file)
    Budget(task, SIZES[task.user], file).spend(1)
    with pytest.raises(RunError, match="changed the terms"):
        Budget(cheating, SIZES[task.user], file)


@pytest.mark.parametrize(
    "words",
    [
        "algorithm.name=ditto",
        "algorithm.name=fedbuff",
        "algorithm.mu_rule=adaptive",
        "eval.validation=0.1",
        "eval.finetune_epochs=1",
        "measure.inexactness=true",
        "measure.dissimilarity=true",
        "train.class_weight=balanced",
        "train.objective=mine.py:Mine",
    ],
)
def test_what_reads_samples_without_noise_is_refused(words):
    with pytest.raises(InputError, match="guarantee would not hold"):
        to_config(SITES | from_words(["privacy.epsilon=1", *words.split()]))


def test_a_selector_that_reads_losses_and_too_many_sites_are_refused(quick, many_users):
    with pytest.raises(InputError, match="a site sends no loss"):
        quick(SITES | {"privacy.epsilon": 1, "selection.name": "oort"})
    with pytest.raises(InputError, match="up to 100 users"):
        quick(
            SITES
            | {"privacy.epsilon": 1, "data.path": str(many_users), "privacy.public_schema": True}
        )
