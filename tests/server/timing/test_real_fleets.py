"""FLASH's phones, and devices that come and go."""

import csv
from collections import Counter

import numpy as np
import pytest

from fedpace.common.config.fleet_csv import read_trace
from fedpace.common.config.settings import to_config
from fedpace.common.errors import InputError
from fedpace.server.population import ByUser
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.timing.availability import Availability
from tests.support import memory, toy
from tests.support.helpers import examples, real_data, record, table

HOUR = 3600


def test_the_phones_are_flashs(quick):
    def rows(name):
        with (real_data("flash") / name).open() as file:
            return list(csv.DictReader(file))

    tiers = [row for row in rows("flash-phones.csv") if row["task"] == "femnist_cnn"]
    expected = [
        [float(t[name]) for name in ("population_count", "batch_ms_mean", "batch_ms_sd")]
        + [float(link[f"{way}_mean_kBps"]) / 125 for way in ("down", "up")]
        for t in tiers
        for link in rows("flash-links.csv")
    ]
    ours = [
        [d.share, 1000 / d.step_rate, 1000 * d.jitter / d.step_rate, d.down_mbps, d.up_mbps]
        for d in to_config({"fleet.name": "phones"}).fleet.members
    ]
    np.testing.assert_allclose(ours, expected, atol=0.05)
    run = quick({"fleet.name": "phones", "rounds": 1})
    owned = Counter(row["device"] for row in table(run, "users"))
    tiers = [owned[f"{tier} phone"] for tier in ("low", "mid", "high")]
    assert tiers == pytest.approx([15.95, 13.92, 0.13], abs=1)
    assert "measured on leaf-cnn at batch size 10" in record(run)["notes"][0]


@pytest.fixture
def traced(quick, toy_data, tmp_path):
    def run(text, **changes):
        (tmp_path / "trace.csv").write_text(text)
        keys = {"fleet__devices": [{"name": "phone", "step_rate": 1}], "train__steps": 4}
        return quick(
            toy.settings(toy_data, fleet__trace=str(tmp_path / "trace.csv"), **keys | changes)
        )

    return run


def test_a_round_waits_for_somebody_and_loses_whoever_leaves(traced):
    run = traced("user,start,end\nb,10,16.5\nc,10,100\n,90,100")
    rows = [(r["round"], r["user"], r["status"], r["steps_done"]) for r in table(run, "ledger")]
    assert rows == [
        ("1", "b", "complete", "4"),
        ("1", "c", "complete", "4"),
        ("2", "b", "lost", "2"),
        ("2", "c", "complete", "4"),
        ("3", "c", "complete", "4"),
    ]
    times = [(row["selection_seconds"], row["fleet_seconds"]) for row in table(run, "rounds")]
    assert times == [("10.0", "14.0"), ("", "4.0"), ("", "4.0")]
    assert memory.replays_exactly(run)


def test_asynchronous_users_set_out_as_they_come_and_the_trace_repeats(traced):
    keys = {"algorithm__name": "fedasync", "train__clients_per_round": 1, "rounds": 4}
    run = traced("user,start,end\nb,1,6\nc,18,23\n,17,17.001", fleet__trace_period=20, **keys)
    rows = [(r["user"], r["start_seconds"], r["status"]) for r in table(run, "ledger")]
    assert [row for row in rows if row[0] in "bc"][:7] == [
        ("c", "0.0", "lost"),
        ("b", "1.0", "complete"),
        ("b", "5.0", "lost"),
        ("c", "18.0", "complete"),
        ("c", "22.0", "lost"),
        ("b", "21.0", "complete"),
        ("b", "25.0", "lost"),
    ]
    assert memory.replays_exactly(run)


def test_other_peoples_devices_are_dealt_to_the_users(traced):
    rounds = Counter(r["round"] for r in table(traced("device,start,end\nx,0,4\ny,4,8"), "ledger"))
    assert sorted([rounds["1"], rounds["2"]]) == [2, 3] and rounds["3"] == rounds["1"]


def test_a_devices_name_may_be_spelled_otherwise_and_lost_trips_are_told(traced):
    devices = [{"name": "Old phone", "user": "b", "step_rate": 1}, {"name": "new", "step_rate": 1}]
    run = traced("device,start,end\nold_phone,0,1\nNEW,50,60", fleet__devices=devices, rounds=1)
    assert [row["user"] for row in table(run, "ledger")] == ["b"]
    assert "Most trips were lost" in record(run)["notes"][-1]


def test_a_changed_trace_ends_resume(traced, tmp_path):
    run = traced("start,end\n0,50")
    (tmp_path / "trace.csv").write_text("start,end\n0,51")
    with pytest.raises(InputError, match="has changed"):
        memory.finish(RunFolder(run))


@pytest.mark.parametrize(
    ("text", "stretch", "period"),
    [
        ("start,end\n1.5,7", (1.5, 7), 7),
        ("\ufeffMy trace\r\n\r\nStart;End\r\n1,5;7\r\n", (1.5, 7), 7),
        ("start,end\n22:30,6:00", (22.5 * HOUR, 30 * HOUR), 24 * HOUR),
        ("start,end\n10:30:00 PM,12:00 AM", (22.5 * HOUR, 24 * HOUR), 24 * HOUR),
        ("start,end\n10 pm,7AM", (22 * HOUR, 31 * HOUR), 24 * HOUR),
        ("start,end\n2026-03-01 7:00,2026-03-01 8:00", (7 * HOUR, 8 * HOUR), 24 * HOUR),
        ("start,end\n0:00,24:00", (0, 24 * HOUR), 24 * HOUR),
        ("start,end\n2026-03-01 22:30,2026-03-02T06:00:00", (22.5 * HOUR, 30 * HOUR), 48 * HOUR),
        ("start,end\n46111.9375,46112.25", (22.5 * HOUR, 30 * HOUR), 48 * HOUR),
        ("start,end\n3/30/2026 22:30,3/31/2026 6:00", (22.5 * HOUR, 30 * HOUR), 48 * HOUR),
        ("start,end\n30/03/2026 22:30,31/03/2026 06:00", (22.5 * HOUR, 30 * HOUR), 48 * HOUR),
        ("start;end\n01.03.2026 22:30;02.03.2026 06:00", (22.5 * HOUR, 30 * HOUR), 48 * HOUR),
    ],
)
def test_spellings(tmp_path, text, stretch, period):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_trace(tmp_path / "t.csv", None)[1:] == ({"": [stretch]}, period)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("user,start,stop\nb,1,2", "'stop' is no column of a trace"),
        ("user,start\nb,1", "start and end"),
        ("user,start,end", "no times"),
        ("start,end\n5,2", "line 2: from 5 to 2 is no stretch"),
        ("start,end\n1,2\n22:00,23:00", "line 3: '22:00' is no time"),
        ("start,end\n01/02/2026 10:00,02/03/2026 11:00", "day.*month|month.*day"),
        ("start,end\n1767225600,1767229200", "Unix times"),
        ("user,start,end\nnobody,1,2\n,1,2", "names the user 'nobody'"),
        ("start,end\n0800,1730", "'0800' is no time"),
        ("device,start,end\nphones,1,2", "Did you mean 'phone'"),
        ("device,start,end\nx,1,2\nTotal,1,2", "looks like a total"),
        ("user,start,end\nb,1,2", "no row for the user"),
        ("device,start,end\nphone,1,2\nphnoe,1,2", "names the device 'phnoe'"),
    ],
)
def test_a_doubtful_trace_is_refused(traced, text, cause):
    with pytest.raises(InputError, match=cause):
        traced(text)


def test_the_manuals_trace(traced):
    devices = [{"name": name, "step_rate": 1} for name in ("phone", "old phone")]
    run = traced(examples("how-to/fleets.md", "csv")[0], fleet__devices=devices)
    assert {row["status"] for row in table(run, "ledger")} == {"complete"}


def test_the_generated_pattern_has_nights_and_says_what_it_is(quick):
    settings = {"fleet.name": "phones", "fleet.trace": "generated-day-night", "rounds": 1}
    config, users = to_config(settings), [str(number) for number in range(500)]
    devices = ByUser(sorted(users), config.fleet.members, np.zeros(500, int))
    trace = Availability.of(config, devices, np.ones(500, bool))
    assert trace.present(3 * HOUR).mean() > 0.9 and 0.03 < trace.present(39 * HOUR).mean() < 0.2
    assert "is generated" in record(quick(settings))["notes"][-1]
