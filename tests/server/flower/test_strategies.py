"""Our strategies inside a user's own ServerApp, driven by Flower's own loop."""

from contextlib import nullcontext

import pytest
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

import fedpace
from fedpace.client.app import create_app
from fedpace.common.config.settings import flatten
from fedpace.common.errors import InputError
from fedpace.common.model.weights import sha256
from fedpace.runtimes.mailbox import MailboxGrid, empty_context
from fedpace.runtimes.nodes import make_node
from tests.support import toy
from tests.support.helpers import record, table

TRAIN = {"clients_per_round": 5, "batch_size": 5, "lr": 0.05}


class OneNode(MailboxGrid):
    def __init__(self, data):
        super().__init__()
        node = make_node("local", str(data), None)
        self._app = create_app(lambda _: node)

    def get_node_ids(self):
        return [2]

    def send(self, message):
        self.deliver(self._app(message, empty_context(2)))


def started(strategy, data, rounds=3):
    app, results = ServerApp(), []

    @app.main()
    def main(grid, context):
        results.append(strategy.start(grid, strategy.initial_arrays(grid), num_rounds=rounds))

    with nullcontext(OneNode(data)) as grid:
        app(grid, empty_context())
    return results[0]


@pytest.mark.parametrize("name", ["FedAvg", "FedProx", "FedSGD", "Scaffold", "FedYogi"])
def test_flowers_loop_reaches_the_same_model(train, toy_data, name):
    tables = {"stragglers": {"share": 0.4}, "measure": {"dissimilarity": True}}
    steps = {"batch_size": "full"} if name == "FedSGD" else {}
    strategy = getattr(fedpace, name)(train=TRAIN | steps, **tables)
    assert isinstance(strategy, Strategy)
    result = started(strategy, toy_data)
    run = train(toy.settings(toy_data, algorithm__name=name) | flatten(tables))
    assert sha256(result.arrays.to_numpy_ndarrays()) == record(run)["model_sha256"]
    for column in ("test_accuracy", "dissimilarity"):
        expected = float(table(run, "rounds")[-1][column])
        assert result.evaluate_metrics_clientapp[3][column] == expected
        assert strategy.evaluation.metrics[column] == expected
    assert result.train_metrics_clientapp[1]["complete"] == 3
    assert strategy.outcome.arrays is result.arrays and len(strategy.outcome.ledger) == 5


@pytest.mark.parametrize(
    ("given", "period"), [({}, 4), ({"rounds": 9}, 9), ({"train.lr_decay_rounds": 2}, 2)]
)
def test_the_rate_decays_over_the_rounds_that_are_played(train, toy_data, given, period):
    strategy = fedpace.FedAvg(train=TRAIN | {"lr_schedule": "cosine"}, **given)
    keys = {"train__lr_schedule": "cosine", "train__lr_decay_rounds": period}
    expected = record(train(toy.settings(toy_data, rounds=4, **keys)))["model_sha256"]
    started(strategy, toy_data, rounds=2)
    assert sha256(started(strategy, toy_data, rounds=4).arrays.to_numpy_ndarrays()) == expected


@pytest.mark.parametrize(
    "tables",
    [
        {"algorithm": {"personal": "ditto"}, "selection": {"name": "power-of-choice"}},
        {"eval": {"finetune_epochs": 1}, "privacy": {"secure_aggregation": True}},
    ],
)
def test_it_has_selectors_own_models_and_secure_aggregation(train, toy_data, tables):
    strategy = fedpace.FedAvg(train=TRAIN | {"clients_per_round": 2}, **tables)
    result = started(strategy, toy_data)
    run = train(toy.settings(toy_data, train__clients_per_round=2) | flatten(tables))
    assert sha256(result.arrays.to_numpy_ndarrays()) == record(run)["model_sha256"]
    expected = float(table(run, "rounds")[-1]["personal_loss"])
    assert result.evaluate_metrics_clientapp[3]["personal_loss"] == expected


@pytest.mark.parametrize(
    "tables",
    [
        {"algorithm": {"schedule": "fedbuff"}, "fleet": {"name": "phones"}},
        {"stop": {"fleet_seconds": 25}, "fleet": {"name": "phones"}},
        {"stop": {"patience": 1, "tolerance": 1}, "eval": {"validation": 0.3, "every": 1}},
    ],
)
def test_what_flowers_loop_cannot_do_runs_on_our_schedule(train, toy_data, tables):
    strategy, grid, seen = fedpace.FedAvg(train=TRAIN, **tables), OneNode(toy_data), []
    result = strategy.start(
        grid, strategy.initial_arrays(grid), 6, evaluate_fn=lambda number, _: seen.append(number)
    )
    run = train(toy.settings(toy_data, rounds=6) | flatten(tables))
    last = record(run)["rounds_done"]
    assert sha256(result.arrays.to_numpy_ndarrays()) == record(run)["model_sha256"]
    assert seen == list(range(last + 1)) and (last < 6) == ("stop" in tables)
    expected = float(table(run, "rounds")[-1]["test_loss"])
    assert result.evaluate_metrics_clientapp[last]["test_loss"] == expected


def test_settings_that_flowers_loop_overrules_are_named(toy_data, capsys):
    class Mine(fedpace.FedAvg):
        def aggregate_train(self, *arguments):
            return super().aggregate_train(*arguments)

    started(Mine(rounds=9, stop={"target": 0.1}, eval={"validation": 0.2}), toy_data, 1)
    said = capsys.readouterr().err
    assert "num_rounds=1 decides" in said and "cannot stop early" in said
    with pytest.raises(InputError, match="Only Flower's loop calls your aggregate_train"):
        started(Mine(schedule="fedbuff"), toy_data)


def test_settings_are_checked():
    assert fedpace.FedProx(mu=0.3, partial_work="drop").config.algorithm.mu == 0.3
    with pytest.raises(InputError, match=r"Did you mean train\.lr"):
        fedpace.FedAvg(lr=0.1)
    with pytest.raises(InputError, match="sees only the sum"):
        fedpace.FedAvg(compression={"method": "int8"}, privacy={"secure_aggregation": True})


@pytest.mark.parametrize(
    ("tables", "cause"),
    [
        ({"fleet": {"name": "phones", "clock": "real"}}, "needs real nodes"),
        ({"eval": {"validation": 0.001}, "stop": {"patience": 1}}, "holds out no sample"),
    ],
)
def test_settings_that_the_nodes_cannot_follow_are_refused(toy_data, tables, cause):
    with pytest.raises(InputError, match=cause):
        started(fedpace.FedAvg(train=TRAIN, **tables), toy_data)
