"""What each site takes home, and the report's tables of sites, against plain NumPy."""

import json

import numpy as np
import pytest

from fedpace.client.results import ResultFolder
from fedpace.common.data.schema_file import read_schema
from fedpace.common.errors import InputError
from fedpace.common.protocol.results import OwnModelRequest
from fedpace.report.sites import SiteTables
from fedpace.studies.analysis import Analysis
from tests.support.helpers import record, saved_weights, table
from tests.support.sites import at_rounds, patients

SHARES = {"share_own_model": True}


def result(sites, name):
    return json.loads((sites.folder / "out" / name / "result.json").read_text())


def kept_weights(folder):
    with np.load(folder / "model.keras") as arrays:
        return list(arrays.values())


def accuracy(weights, rows, schema):
    """From the raw table, as the schema describes it."""
    rows = [dict(zip(rows, cells, strict=True)) for cells in zip(*rows.values(), strict=True)]
    rows = [row for row in rows if row["split"] == "test"]
    x = [
        [
            r["age"],
            r["pressure"] or schema.fill[1],
            r["smoker"],
            r["pain"] == "dull",
            r["pain"] == "sharp",
        ]
        for r in rows
    ]
    logits = (np.array(x) - schema.scaling.mean) / schema.scaling.std @ weights[0] + weights[1]
    return np.mean(np.array(schema.labels)[logits.argmax(axis=1)] == [r["label"] for r in rows])


def test_each_site_gets_the_model_and_only_a_sharers_own_model_leaves(sites):
    tables = {
        name: patients(name, 120, shift=shift)
        for name, shift in (("north", 0), ("south", 25), ("west", 0))
    }
    nodes = [
        sites.site(name, rows, SHARES if name != "west" else None, keeps=name != "south")
        for name, rows in tables.items()
    ]
    own = {}

    def listen(transport, node, request, response):
        if isinstance(request.content, OwnModelRequest):
            own[node.name] = response.arrays
            assert request.content.training.steps == 10 * 9

    run = sites.start(nodes, {"rounds": 10}, listen)
    schema, models = read_schema(run), {"": saved_weights(run)} | own
    assert [name for name, arrays in own.items() if arrays] == ["north", "south"]
    scores = {(row["trained_at"], row["site"]): float(row["score"]) for row in table(run, "sites")}
    assert scores == pytest.approx(
        {
            (at, name): accuracy(models[at], rows, schema)
            for at in ("", "north", "south")
            for name, rows in tables.items()
        }
    )
    assert not (sites.folder / "out/south").exists()
    for name in ("north", "west"):
        assert all(map(np.array_equal, kept_weights(sites.folder / "out" / name), models[""]))
        assert read_schema(sites.folder / "out" / name) == schema
        assert result(sites, name)["scores"]["federated"] == scores["", name]
    found = result(sites, "north")["scores"]
    assert found["alone"] == scores["north", "north"]
    assert np.mean(found["interval"]) == pytest.approx(found["federated"] - found["alone"])

    shown = SiteTables.of(Analysis.read(run).scenarios[0])
    assert [row["alone"] for row in shown.by_site] == [
        f"{scores[n, n]:.1%}" for n in ("north", "south")
    ] + ["-"]
    assert shown.matrix[1]["scored at north"] == f"{scores['south', 'north']:.1%}"


def test_a_site_that_is_unlike_the_others_learns_that_joining_did_not_pay(sites):
    odd = patients("odd", 200, classes=("yes", "no"))
    nodes = [sites.site("odd", odd, keeps=True), *(sites.site(n, patients(n, 400)) for n in "ab")]
    sites.start(nodes, {"rounds": 10, "eval.metric": "auc"})
    scores = result(sites, "odd")["scores"]
    assert scores["federated"] < 0.3 < 0.8 < scores["alone"] and scores["interval"][1] < 0
    assert scores["verdict"] == "The site's own model is better here."


def test_under_secure_aggregation_sites_learn_their_scores_and_the_server_does_not(sites):
    nodes = [sites.site(name, rules=SHARES, keeps=True) for name in ("north", "south")]
    run = sites.start(nodes, {"privacy.secure_aggregation": True})
    scores = [result(sites, name)["scores"]["federated"] for name in ("north", "south")]
    assert np.mean(scores) == pytest.approx(float(table(run, "rounds")[-1]["test_accuracy"]))
    assert not (run / "sites.csv").exists()


def test_a_site_with_one_user_keeps_its_personal_model(sites):
    nodes = [sites.site(name, keeps=True) for name in ("north", "south")]
    run = sites.start(nodes, {"algorithm.name": "ditto", "eval.finetune_epochs": 1})
    (row, _), folder = table(run, "users"), sites.folder / "out/north"
    assert not np.array_equal(kept_weights(folder)[0], saved_weights(run)[0])
    expected = accuracy(kept_weights(folder), patients("north"), read_schema(run))
    assert (
        result(sites, "north")["scores"]["federated"] == float(row["personal_accuracy"]) == expected
    )


def test_an_earlier_result_is_kept_and_a_strangers_files_are_not_touched(sites, tmp_path):
    nodes = [sites.site("north", keeps=True)]
    first, second = (sites.start(nodes, {"seed": seed}) for seed in (1, 2))
    earlier = sites.folder / "out/north/earlier" / record(first)["id"]
    assert np.array_equal(kept_weights(earlier)[0], saved_weights(first)[0])
    assert result(sites, "north")["run"] == record(second)["id"]
    with pytest.raises(InputError, match=r"already holds model.keras"):
        ResultFolder(first, None)


@pytest.mark.parametrize("returns", [True, False])
def test_a_site_that_is_away_at_the_end_is_waited_for_a_while(sites, returns):
    nodes = [sites.site("north"), sites.site("south", keeps=True)]

    def drop(transport):
        transport.leave("south")
        if returns:
            transport.join(nodes[1])

    run = sites.start(nodes, {}, at_rounds(r4=drop))
    assert (sites.folder / "out/south/model.keras").exists() == returns
    assert any("south has not received the model" in n for n in record(run)["notes"]) != returns
