"""Our strategies inside a user's own ServerApp, driven by Flower's own loop."""

import pytest
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import Strategy

import fedpace
from common.errors import InputError
from common.settings import to_config
from common.weights import sha256
from fedpace.runtimes import local
from fedpace.runtimes.mailbox import empty_context
from server.record import Runtime
from tests import toy
from tests.helpers import record, table


@pytest.mark.parametrize("name", ["FedAvg", "FedProx", "FedSGD"])
def test_flowers_loop_reaches_the_same_model(train, toy_data, name):
    settings = toy.settings(toy_data, algorithm__name=name, stragglers__share=0.4)
    strategy = getattr(fedpace, name)(
        train={"clients_per_round": 5, "batch_size": 5, "lr": 0.05}, stragglers={"share": 0.4}
    )
    assert isinstance(strategy, Strategy)
    app, results = ServerApp(), []

    @app.main()
    def main(grid, context):
        results.append(strategy.start(grid, strategy.initial_arrays(grid), num_rounds=3))

    with local.open_grid(to_config(settings), Runtime()) as grid:
        app(grid, empty_context())
    run = train(settings)
    assert sha256(results[0].arrays.to_numpy_ndarrays()) == record(run)["model_sha256"]
    accuracy = results[0].evaluate_metrics_clientapp[3]["test_accuracy"]
    assert accuracy == float(table(run, "rounds")[-1]["test_accuracy"])
    assert results[0].train_metrics_clientapp[1]["complete"] == 3


def test_settings_are_checked():
    assert fedpace.FedProx(mu=0.3, partial_work="drop").config.algorithm.mu == 0.3
    with pytest.raises(InputError, match=r"Did you mean train\.lr"):
        fedpace.FedAvg(lr=0.1)
