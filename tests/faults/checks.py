"""What must hold of a run, whatever befell it."""

import os

import numpy as np

from fedpace.runs.replay import prepare_replay
from fedpace.server.storage import arrays, checkpoint
from tests.faults.configs import expected_weights
from tests.support import memory
from tests.support.helpers import record, table
from tests.support.processes import timeless
from tests.support.reference import weights_of


def seeds(variable, usual):
    """$VARIABLE=1000 tries that many."""
    return range(int(os.environ.get(variable, usual)))


def assert_sound(run):
    facts, rounds = record(run), table(run, "rounds")
    assert facts["status"] == "complete"
    assert [int(row["round"]) for row in rounds] == list(range(1, facts["rounds_done"] + 1))
    assert facts["rounds_done"] == facts["config"]["rounds"] or facts["stopped"] == "time"
    assert len(table(run, "ledger")) == facts["ledger_rows"]
    np.testing.assert_allclose(weights_of(run), expected_weights(run), atol=1e-4)

    needed = arrays.files_of(checkpoint.read(run / checkpoint.FILE_NAME))
    assert {path.name for path in run.glob("user-states/*")} == needed
    assert not list(run.glob(".*"))

    replay = prepare_replay(run, {}, run.with_name("replay"))
    again = memory.finish(replay.run)
    assert replay.first_difference() is None
    assert record(again)["model_sha256"] == facts["model_sha256"]
    assert timeless(again, "ledger") == timeless(run, "ledger")
