"""Sites that join, leave or are revoked in mid-run."""

import json
import re

import pytest

from fedpace.common.errors import InputError
from tests.support.helpers import command, record, table
from tests.support.processes import timeless
from tests.support.sites import Certified, at_rounds, interrupt, patients

NAMES = "north", "south", "west"
PRIVATE = {"privacy.unit": "sample", "privacy.clip": 1, "privacy.noise_multiplier": 2}
PRIVATE |= {"privacy.public_schema": True, "privacy.noise": "seeded", "train.lr": 1e-4}


def rounds_of(run, name):
    return {int(row["round"]) for row in table(run, "ledger") if row["node"] == name}


def losses(run):
    return [row["test_loss"] for row in table(run, "rounds")]


def joining(node):
    return lambda transport: transport.join(node)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"algorithm.name": "scaffold", "train.clients_per_round": 2},
        {"privacy.secure_aggregation": True, "train.class_weight": "balanced"},
        {
            "algorithm.name": "fedbuff",
            "train.concurrency": 3,
            "train.clients_per_round": 2,
            "rounds": 200,
        },
        {"algorithm.name": "ditto", "selection.name": "oort", "eval.validation": 0.2},
        PRIVATE,
    ],
)
def test_a_site_joins_another_is_revoked_and_the_run_resumes_and_replays(sites, keys):
    keys = {"rounds": 16, "eval.every": 3} | keys
    options = {"prepare": {"scale": "none", "missing": "drop"}} if "privacy.unit" in keys else {}
    founders = [sites.site(name, step_rate=100, **options) for name in NAMES]
    late = patients("east", pain=("dull", "sharp", "new"), shift=5) | {"user": ["north"] * 60}
    east, last = sites.site("east", late, step_rate=100, **options), keys["rounds"]
    events = {
        "r2": joining(east),
        f"r{last - 7}": lambda t: t.revoke("west"),
        f"r{last - 3}": interrupt,
    }
    with pytest.raises(KeyboardInterrupt):
        sites.start(founders, keys, at_rounds(**events))
    run = sites.resume([*founders[:2], east], revoked=["west"])

    first = {node["name"]: node["first_round"] for node in record(run)["nodes"]}
    assert 2 < first.pop("east") <= min(rounds_of(run, "east")) and set(first.values()) == {1}
    assert max(rounds_of(run, "west")) <= last - 5 and record(run)["status"] == "complete"
    assert {row["user"] for row in table(run, "users")} == {*NAMES, "east/north"}
    assert json.loads(table(run, "rounds")[-1]["absent_nodes"]) == ["west"]
    replay = sites.replay(["east", *NAMES])
    assert timeless(replay, "ledger") == timeless(run, "ledger")
    assert losses(replay) == losses(run)


def test_the_operator_goes_on_without_a_site_that_has_left(sites):
    north, south, west = (sites.site(name) for name in NAMES)
    keys = {"rounds": 9, "train.clients_per_round": 2}
    with pytest.raises(KeyboardInterrupt):
        sites.start([north, south, west], keys, at_rounds(r4=interrupt), certified=False)
    with pytest.raises(InputError, match=r"Start west, .*--without west"):
        sites.resume([north, south], certified=False)
    with pytest.raises(InputError, match=r"no node 'wets'. It has .*west"):
        sites.resume([north, south], ["wets"], certified=False)
    with pytest.raises(KeyboardInterrupt):
        sites.resume([north, south, west], ["west"], at_rounds(r7=interrupt), certified=False)
    # It is remembered, and the cohorts are filled from those who have stayed.
    run = sites.resume([north, south], certified=False)
    assert rounds_of(run, "west") <= {1, 2, 3} and len(table(run, "ledger")) == 2 * 9
    assert {row["status"] for row in table(run, "ledger")} == {"complete"}
    assert "west    left" in command("status", run).stdout
    assert losses(sites.replay(NAMES)) == losses(run)


def test_the_status_lists_a_certified_site_that_has_never_connected(sites, monkeypatch):
    monkeypatch.setattr(Certified, "site_names", lambda _: set(NAMES))
    # The status is written twice a second, so the rounds must take longer.
    shown = []
    look = at_rounds(r3=lambda _: shown.append(command("status", sites.last).stdout))
    sites.start([sites.site(name, step_rate=2) for name in NAMES[:2]], {}, look)
    assert re.findall(r"(\w+) +not connected yet", shown[0]) == ["west"]


def test_a_revoked_site_returns_with_a_new_certificate_and_no_other_takes_its_place(sites, capsys):
    north, west = sites.site("north"), sites.site("west")
    thief = sites.site("thief", sites.data["west"])

    def reissue(transport):
        transport.revoked = frozenset()
        transport.join(west)

    events = {"r2": lambda t: t.revoke("west"), "r3": joining(thief), "r12": reissue}
    run = sites.start([north, west], {"rounds": 20}, at_rounds(**events))
    assert {row["node"] for row in table(run, "ledger")} == {"north", "west"}
    assert rounds_of(run, "west").isdisjoint(range(3, 13)) and 20 in rounds_of(run, "west")
    assert any(
        "thief cannot join. It seems to hold the data of west" in n for n in record(run)["notes"]
    )
    assert capsys.readouterr().err.count("has not admitted the node thief") == 1


@pytest.mark.parametrize(
    ("keys", "late", "rules", "cause"),
    [
        ({}, {"classes": ("no", "maybe")}, None, "no class for ['maybe']"),
        ({}, {}, {"require_secure_aggregation": True}, "require_secure_aggregation"),
        ({}, {}, {"min_rows": 20}, "fewer test rows"),
        ({"fleet.name": "phones"}, {}, None, "The fleet was dealt out"),
    ],
)
def test_a_site_that_cannot_join_is_told_and_the_run_goes_on(sites, keys, late, rules, cause):
    nodes, east = (
        [sites.site("north"), sites.site("south")],
        sites.site("east", patients("east", **late), rules),
    )
    run = sites.start(nodes, {"rounds": 8} | keys, at_rounds(r1=joining(east)))
    assert any("east" in note and cause in note for note in record(run)["notes"])
    assert (
        record(run)["model_sha256"]
        == record(sites.start(nodes, {"rounds": 8} | keys))["model_sha256"]
    )


def test_a_site_whose_data_has_changed_is_refused_on_resume(sites):
    nodes = [sites.site("north"), sites.site("south")]
    with pytest.raises(KeyboardInterrupt):
        sites.start(nodes, {}, at_rounds(r3=interrupt))
    sites.site("changed", patients("south", shift=1))
    with pytest.raises(InputError, match=r"not the run's data.* south"):
        sites.resume([nodes[0], sites.site("south", sites.data["changed"])])
    assert record(sites.resume(nodes))["model_sha256"] == record(sites.start(nodes))["model_sha256"]
