"""Files as the first release wrote them. Never regenerate these; add a folder for a new format."""

import json
import shutil

import pytest

from tests.helpers import ROOT, fedpace, record, table
from tests.processes import timeless

RELEASED = ROOT / "tests/fixtures/format-1"


def test_a_format_1_run_resumes_and_replays(tmp_path):
    run, data = shutil.copytree(RELEASED / "interrupted", tmp_path / "run"), RELEASED / "data"
    assert json.loads(fedpace("inspect", data, "--json").stdout)["users"] == 4
    fedpace("resume", run, "--data", data)
    assert record(run)["status"] == "complete"
    assert table(run, "rounds")[:2] == table(RELEASED / "interrupted", "rounds")
    assert timeless(run, "ledger") == timeless(RELEASED / "complete", "ledger")

    # With an override, since another CPU than the one that wrote them gives other low bits.
    again = tmp_path / "again"
    fedpace("replay", RELEASED / "complete", "algorithm.mu=0.0100001", "--data", data, "-o", again)
    losses = [
        float(table(r, "rounds")[-1]["test_loss"]) for r in (RELEASED / "complete", run, again)
    ]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)
