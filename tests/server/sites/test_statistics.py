"""`fedpace statistics`, against pandas."""

import numpy as np
import pandas as pd
import pytest

from fedpace.common.data.summaries import without_small
from fedpace.common.errors import InputError
from fedpace.common.protocol.statistics import SummaryRequest
from tests.support.helpers import command
from tests.support.sites import figures, patients


def training(*tables):
    return pd.concat(map(pd.DataFrame, tables)).query("split == 'train'")


def test_each_sites_figures_and_no_small_cell(sites):
    tables = {"=north": patients("north", 200), "south": patients("south", 200, shift=5)}
    tables["south"]["pain"][1:3] = ["rare"] * 2
    tables["south"]["smoker"] = [0] * 197 + [1] * 3
    tables["south"]["pressure"] = [value and value / 7.5 for value in tables["south"]["pressure"]]
    found, rows = figures([sites.site(name, each) for name, each in tables.items()])
    north, (low, middle, _) = training(tables["=north"]), found.edges[0]
    expected = {
        ("", "training rows"): 150,
        ("label", "is yes"): (north.label == "yes").sum(),
        ("pressure", "missing"): north.pressure.isna().sum(),
        ("pressure", "mean"): north.pressure.mean(),
        ("pressure", "standard deviation"): north.pressure.std(ddof=0),
        ("age", f"from {low:g} to {middle:g}"): north.age.between(low, middle, "left").sum(),
        ("pain", "is rare"): 0,
    }
    assert {key: float(rows[key]["'=north"]) for key in expected} == pytest.approx(expected)
    # The rare category, the next smallest, and all that would tell the three smokers.
    withheld = {key for key, row in rows.items() if not row["south"]}
    assert {
        ("pain", "is rare"),
        ("pain", "is dull"),
        ("smoker", "mean"),
        ("smoker", "under 1"),
    } <= withheld
    counts = [
        row["south"] for key, row in rows.items() if key[1] not in ("mean", "standard deviation")
    ]
    assert not set(counts) & set("1234")
    (finding,) = found.findings
    assert "'pressure'" in finding and "units may differ" in finding


def test_under_secure_aggregation_only_sums_travel(sites):
    tables, sent = [patients("north"), patients("south", shift=5)], []

    def listen(transport, node, request, response):
        sent.extend([response] * isinstance(request.content, SummaryRequest))

    nodes = [sites.site(t["user"][0], t, {"require_secure_aggregation": True}) for t in tables]
    _, rows = figures(nodes, listen, **{"privacy.secure_aggregation": True})
    both = training(*tables)
    assert rows["pressure", "missing"] == {"all sites": str(both.pressure.isna().sum())}
    deviation = float(rows["pressure", "standard deviation"]["all sites"])
    assert deviation == pytest.approx(both.pressure.std(ddof=0))
    assert len(sent) == 2
    assert all(not r.content.columns and np.mean(r.arrays[0] < 2**16) < 0.05 for r in sent)
    with pytest.raises(InputError, match="require_secure_aggregation"):
        figures(nodes)


def test_under_differential_privacy_there_are_none(sites):
    words = "privacy.clip=1", "privacy.epsilon=3", "--nodes", 2
    assert "no noise" in command("statistics", *words, code=2).stderr
    with pytest.raises(InputError, match="epsilon = 3: statistics have no noise"):
        figures([sites.site("north", rules={"epsilon": 3})])


def test_no_withheld_count_follows_from_the_total():
    rng = np.random.default_rng(0)
    for _ in range(300):
        counts = rng.integers(0, 12, rng.integers(2, 6)).tolist()
        shown = without_small(counts, 5)
        assert all(
            value is None or (value == count and not 0 < count < 5)
            for value, count in zip(shown, counts, strict=True)
        )
        assert shown.count(None) != 1 or sum(counts) < 5


def test_a_sum_does_not_give_away_what_a_policy_withholds(sites):
    tables = [patients("north", pain=("dull", "sharp")), patients("south", pain=("sharp",))]
    tables[0]["pain"] = [None] * 6 + list(tables[0]["pain"][6:])
    nodes = [sites.site(t["user"][0], t, {"min_rows": 10}) for t in tables]
    _, apart = figures(nodes)
    _, summed = figures(nodes, **{"privacy.secure_aggregation": True})
    withheld = [key for key, row in apart.items() if key[0] == "pain" and "" in row.values()]
    assert len(withheld) >= 2 and all(summed[key] == {"all sites": ""} for key in withheld)
