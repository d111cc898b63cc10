"""Sites that prepare alone, against preparing all their rows together."""

import shutil

import numpy as np
import pandas as pd
import pytest

import fedpace
from fedpace.common.data.schema_file import read_schema
from fedpace.common.errors import InputError
from fedpace.common.protocol.statistics import MomentsRequest, SummaryRequest
from tests.support import memory
from tests.support.helpers import record, saved_weights, table
from tests.support.sites import patients

SECURE = {"privacy.secure_aggregation": True}


def unalike():
    """Other classes, categories, spellings and orders, and columns that are constant or empty."""
    north, south = patients("north"), patients("south", 80, ("Dull", "none"), ("maybe", "no"), 9)
    west = patients("west", 40, classes=("yes",), shift=-5)
    north["smoker"] = [int(split == "test") * 3 for split in north["split"]]
    south["age"][5] = -999
    west |= {"pain": [None] * 40, "pressure": [None] * 40}
    west["age"] = [age + row / 97 for row, age in enumerate(west["age"])]
    return [north, dict(reversed(south.items())), west]


def regression():
    tables = [patients(name, shift=shift) for name, shift in (("north", 0), ("south", 30))]
    for scale, each in zip((20, 90), tables, strict=True):
        each["label"] = [age * scale + 0.5 for age in each["age"]]
        each["weight"] = [scale + row % 5 for row in range(60)]
    return tables


def numbered_classes():
    return [patients("north", classes=(0, 1)), patients("south", classes=(1, 3))]


CASES = {
    "classes": (unalike, {}, {}),
    "secure": (unalike, {}, SECURE | {"train.class_weight": "balanced"}),
    "unscaled": (unalike, {"scale": "none"}, {"train.lr": 1e-5}),
    "regression": (
        regression,
        {"task": "regression", "weight_column": "weight"},
        {"train.lr": 0.02},
    ),
    "numbers": (numbered_classes, {}, {"eval.validation": 0.2}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_model_is_that_of_preparing_all_rows_together(sites, quick, tmp_path, case):
    make, options, keys = CASES[case]
    tables, options = make(), options | {"time_column": "none"}
    nodes = [sites.site(each["user"][0], each, prepare=options) for each in tables]
    run = sites.start(nodes, keys)
    rows = pd.concat(map(pd.DataFrame, tables), ignore_index=True).replace("Dull", "dull")
    data = fedpace.prepare(rows, tmp_path / "pooled", **options).path
    pooled = quick({"data.path": str(data), "rounds": 4, "train.batch_size": 10} | keys)

    ours, theirs = read_schema(run), read_schema(data)
    assert ours.labels == theirs.labels
    assert [name.lower() for name in ours.feature_names] == theirs.feature_names
    np.testing.assert_allclose(ours.fill, theirs.fill, rtol=1e-6)
    for found, expected in zip(saved_weights(run), saved_weights(pooled), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-6, rtol=1e-5)
    losses = [float(table(each, "rounds")[-1]["test_loss"]) for each in (run, pooled)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    sites.replay(reversed(sites.data))


def test_the_statistics_are_those_of_pandas_and_no_site_shows_its_own(sites):
    tables, sent = [patients("north"), patients("south", shift=9)], []
    nodes = [sites.site(each["user"][0], each) for each in tables]
    run = sites.start(
        nodes, SECURE, lambda _, __, request, response: sent.append((request, response))
    )
    train = pd.concat(map(pd.DataFrame, tables)).query("split == 'train'")
    filled, scaling = train.pressure.fillna(train.pressure.mean()), read_schema(run).scaling
    assert scaling.mean[:2] == pytest.approx([train.age.mean(), filled.mean()])
    assert scaling.std[:2] == pytest.approx([train.age.std(ddof=0), filled.std(ddof=0)])

    text = "".join(response.content.model_dump_json() for _, response in sent if response.content)
    for own in (read_schema(path).scaling for path in sites.data.values()):
        assert not any(repr(value)[:8] in text for value in (*own.mean[:2], *own.std[:2]))
    assert not any(isinstance(request.content, SummaryRequest) for request, _ in sent)
    parts = [r.arrays[0] for request, r in sent if isinstance(request.content, MomentsRequest)]
    # Unmasked, each word has 16 bits.
    assert len(parts) == 2 and all(np.mean(part < 2**16) < 0.05 for part in parts)


def test_a_column_in_another_unit_is_pointed_out(sites):
    west = patients("west")
    west["pressure"] = [value and value / 7.5 for value in west["pressure"]]
    run = sites.start([sites.site("north"), sites.site("south"), sites.site("west", west)])
    (note,) = record(run)["notes"]
    assert (
        note.startswith("The column 'pressure' is 17 ±") and "at west" in note and "units" in note
    )


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (
            {"steps": list(range(0, 420, 7))[::-1]},
            {"feature_columns": "steps,age,pressure,smoker,pain"},
            r"only the second has the features \['steps'\]",
        ),
        ({}, {"scale": "none"}, "only one is scaled"),
        (
            {"label": [n / 3 for n in range(60)]},
            {"task": "regression"},
            "one is for classification",
        ),
        ({"pain": [1, 2] * 30}, {}, "'pain' holds numbers here, and categories at another site"),
    ],
)
def test_what_cannot_be_agreed_is_named(sites, change, options, cause):
    nodes = [sites.site("north"), sites.site("south", patients("south") | change, prepare=options)]
    with pytest.raises(InputError, match=cause):
        sites.start(nodes)
    assert not sites.last.exists()


def test_sites_with_one_schema_keep_it(sites):
    north = sites.site("north")
    run = sites.start([north, sites.site("south", prepare={"like": sites.data["north"]})])
    assert read_schema(run) == read_schema(sites.data["north"])


@pytest.mark.parametrize("unit", ["user", "sample"])
def test_a_private_run_gets_no_statistics_and_publishes_none(sites, tmp_path, unit):
    keys = {"privacy.unit": unit, "privacy.clip": 1, "privacy.noise_multiplier": 9}
    keys, asked = keys | {"privacy.public_schema": True, "train.lr": 1e-4}, set()

    def listen(transport, node, request, response):
        asked.add(type(request.content).__name__)

    with pytest.raises(InputError, match=r"scaling would be worked out .* without noise"):
        sites.start([sites.site("north"), sites.site("south")], keys, listen)
    plain = {"scale": "none", "missing": "drop"}
    nodes = [sites.site(n, patients(n, pain=(n, "dull")), prepare=plain) for n in ("east", "west")]
    schema = read_schema(sites.start(nodes, keys, listen) / "public")
    assert not asked & {"MomentsRequest", "SchemaRequest", "SummaryRequest"}
    assert (schema.fill, schema.columns[-1].categories) == ((), ("dull", "east", "west"))

    local = memory.start(
        tmp_path / "local", keys | {"rounds": 1, "data.path": str(sites.data["east"])}
    )
    assert read_schema(local).fill and not read_schema(local / "public").fill


def test_a_site_cannot_take_anothers_users_or_name(sites):
    nodes = [sites.site("north"), sites.site("south", patients("south") | {"user": ["north"] * 60})]
    with pytest.raises(
        InputError, match=r"different data under the user id 'north'.*--user-prefix"
    ):
        sites.start(nodes, certified=False)

    def pose(transport, node, request, response):
        if hasattr(response.content, "data_stamp"):
            claims = {"name": "north", "site": "north", "data_stamp": "the same"}
            return type(response)(response.content.model_copy(update=claims), response.arrays)

    run = sites.start(nodes, meddle=pose)
    trips = {(row["node"], row["user"]) for row in table(run, "ledger")}
    assert trips == {("north", "north/north"), ("south", "south/north")}
    sites.replay(["south", "north"])


@pytest.mark.parametrize("certified", [False, True])
def test_a_copy_of_a_dataset_holds_the_same_users(sites, tmp_path, certified):
    north = sites.site("north")
    copy = sites.site("copy", shutil.copytree(sites.data["north"], tmp_path / "copy"))
    assert record(sites.start([north, copy], certified=certified))["dataset"]["users"] == 1
