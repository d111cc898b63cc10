"""Which keys may be given anew to a run that goes on."""

import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import InputError
from fedpace.runtimes import flower_apps
from fedpace.runtimes.mailbox import empty_context
from fedpace.server.run.resuming import adopt
from fedpace.server.storage.run_record import RunRecord
from tests.support import toy

SETTINGS = {"data.path": "/a", "model.name": "/a/m.py:build", "algorithm.name": "/a/x.py:Mine"}


def test_files_may_move_and_waits_may_change():
    record = RunRecord(config=to_config(SETTINGS))
    moved = {key: value.replace("/a", "/b") for key, value in SETTINGS.items()}
    adopt(record, wanted := to_config(moved | {"nodes.wait": 1}))
    assert record.config == wanted


@pytest.mark.parametrize(
    ("key", "value"),
    [("train.lr", 1), ("model.name", "cnn"), ("algorithm.name", "/a/x.py:Other")],
)
def test_nothing_else_may(key, value):
    with pytest.raises(InputError, match=f"cannot change {key}"):
        adopt(RunRecord(config=to_config(SETTINGS)), to_config(SETTINGS | {key: value}))


def test_flwr_run_resumes_by_the_same_rule(quick, toy_data):
    context, run = empty_context(), quick(toy.settings(toy_data, algorithm__name="fedadam"))
    given = {"out": str(run), "resume": True, "data.path": str(toy_data), "seed": ""}
    context.run_config.update(given | {"nodes.wait": 7})
    with flower_apps._open_run(context) as opened:
        assert (opened.record.config.nodes.wait, opened.record.config.rounds) == (7, 3)
    context.run_config["train.lr"] = 1
    with pytest.raises(InputError, match=r"cannot change train\.lr"):
        flower_apps._open_run(context)
