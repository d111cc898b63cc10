"""A finished run goes further, to the bytes and rows of one that was that long from the start."""

import pytest

from fedpace.common.errors import InputError, RunError
from fedpace.server.run.resuming import adopt, with_changes
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, toy
from tests.support.helpers import record
from tests.support.processes import timeless


def go_on(folder, changes):
    run = RunFolder(folder)
    try:
        adopt(run.record, with_changes(run.record, changes))
    except InputError:
        with run:
            raise
    return memory.finish(run)


@pytest.mark.parametrize(
    "changes",
    [
        {"train.lr_schedule": "constant", "eval.every": 2},
        {"train.lr_decay_rounds": 2},
        {"train.lr_decay_rounds": 2, "algorithm.name": "fedbuff", "selection.name": "oort"},
        {"train.lr_schedule": "constant", "eval.every": 2, "stop.patience": 2, "stop.tolerance": 1},
    ],
)
def test_it_is_as_if_it_had_never_ended(quick, toy_data, changes):
    settings = toy.laden(toy_data) | {"model.name": None} | changes
    whole, run = quick(settings | {"rounds": 7}), go_on(quick(settings), {"rounds": 7})
    for name in ("rounds", "ledger", "users"):
        assert timeless(run, name) == timeless(whole, name)
    for key in ("config", "status", "stopped", "model_sha256", "rounds_done"):
        assert record(run)[key] == record(whole)[key]
    assert record(run)["rounds_done"] > 3


def test_privacy_is_counted_for_all_rounds(quick, toy_data):
    settings = toy.settings(toy_data, privacy__clip=1, privacy__noise_multiplier=1)
    run = go_on(quick(settings), {"rounds": 5})
    assert record(run)["privacy"] == record(quick(settings | {"rounds": 5}))["privacy"]


def test_refusals(quick, toy_data):
    run = quick(toy.settings(toy_data, train__lr_schedule="cosine"))
    before = record(run)
    for changes, words in [
        ({"rounds": 6}, "Add train.lr_decay_rounds=3"),
        ({"rounds": 2}, "has done 3 already"),
        ({"train.lr": 1}, "cannot change train.lr"),
    ]:
        with pytest.raises(InputError, match=words):
            go_on(run, changes)
    assert record(run) == before
    assert record(go_on(run, {"rounds": 6, "train.lr_decay_rounds": 3}))["rounds_done"] == 6


@pytest.mark.parametrize("error", [KeyboardInterrupt, RunError])
def test_it_stays_finished_if_its_nodes_never_come(quick, toy_data, error):
    folder = quick(toy.settings(toy_data))
    before = record(folder)
    with pytest.raises(error), RunFolder(folder) as run:
        adopt(run.record, with_changes(run.record, {"rounds": 6}))
        raise error
    assert record(folder) == before
