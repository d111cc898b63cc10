"""Which columns become features, with and without flags."""

import uuid

import numpy as np
import pandas as pd
import pytest

from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from tests.data_prep.files import (
    arrays,
    content,
    convert,
    feature_names,
    from_table,
    sides,
    sizes,
    table_features,
    write,
)
from tests.support.helpers import command

ROWS = 300
RNG = np.random.default_rng(0)
NOISE = {"a": RNG.normal(size=ROWS).round(3), "b": RNG.normal(size=ROWS).round(3)}
# Sorted by label, so that whatever numbers the rows gives the label away.
SORTED = NOISE | {"label": np.arange(ROWS) >= ROWS // 2}
COUNT, SHUFFLED = np.arange(ROWS), RNG.permutation(ROWS)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("id", COUNT),
        ("Unnamed: 0", COUNT),
        ("RecordID", 10**9 + 7 * SHUFFLED),
        ("case no", np.sort(RNG.choice(10**6, ROWS, replace=False))),
        ("lfd", COUNT + 1001),
        ("zz", SHUFFLED + 1),
        ("ticket", [f"T-{n:05}" for n in COUNT]),
        ("key", [uuid.UUID(bytes=RNG.bytes(16)).hex for _ in COUNT]),
    ],
)
def test_a_column_that_identifies_rows_is_no_feature(tmp_path, capsys, name, values):
    assert table_features({name: values} | SORTED, tmp_path) == ["a", "b"]
    said = capsys.readouterr().err
    assert "warning" not in said and (repr(name) in said or name.startswith("Unnamed"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("income", RNG.choice(200_000, ROWS, replace=False)),
        ("income", np.sort(RNG.lognormal(10, 1, ROWS).astype(int))),
        ("x7", RNG.choice(200_000, ROWS, replace=False)),
        ("age", RNG.integers(18, 90, ROWS)),
        ("weight", RNG.normal(70, 9, ROWS).round(1)),
        ("time", RNG.integers(1, 2000, ROWS)),
        ("year", RNG.integers(1970, 1983, ROWS)),
        ("paid", RNG.integers(2, size=ROWS)),
        ("test", RNG.integers(2, size=ROWS)),
        ("number of rooms", RNG.integers(1, 15, ROWS)),
    ],
)
def test_a_measurement_is_a_feature(tmp_path, name, values):
    table = {name: values} | NOISE | {"label": SHUFFLED % 2}
    assert table_features(table, tmp_path) == [name, "a", "b"]


@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("reading", np.cumsum(RNG.integers(5, 9, ROWS)), ("--id-columns", "--feature-columns")),
        ("tree", RNG.permutation(900)[COUNT // 5], ("--group-column", "--feature-columns")),
        ("remark", [f"it was the {n}th of its kind here" for n in COUNT], ("--skip-columns",)),
        ("split", np.array(["train", "test", "later"])[COUNT % 3], ("--split-column",)),
    ],
)
def test_an_unclear_column_is_refused_with_the_flags_that_resolve_it(tmp_path, name, values, flags):
    with pytest.raises(InputError) as refused:
        from_table({name: values} | SORTED, tmp_path)
    assert all(f"{flag} {name}" in str(refused.value) for flag in flags)
    for flag in set(flags) - {"--split-column"}:
        option = {flag[2:].replace("-", "_"): name}
        found = table_features({name: values} | SORTED, tmp_path, **option)
        assert found == [name] * (flag == "--feature-columns") + ["a", "b"]


def test_flags_override_detection(tmp_path):
    table = {"id": COUNT} | SORTED | {"c": SHUFFLED / 7}
    assert table_features(table, tmp_path, feature_columns="id") == ["id", "a", "b", "c"]
    assert table_features(table, tmp_path, feature_columns="c,a") == ["a", "c"]
    assert table_features(table, tmp_path, id_columns="a") == ["b", "c"]
    with pytest.raises(InputError, match="both --feature-columns and --id-columns"):
        from_table(table, tmp_path, id_columns="a", feature_columns="a")
    with pytest.raises(InputError, match="no column 'nobody'"):
        from_table(table, tmp_path, group_column="nobody")


def test_item_ids_stay_whole_while_the_rest_is_scaled(tmp_path):
    out = from_table({"item_id": COUNT % 60, "price": 100 + SHUFFLED * 1.5} | SORTED, tmp_path)
    x = np.concatenate([x for x, _ in arrays(out, "train").values()])
    assert set(x[:, 0]) == set(range(60)) and x[:, 1].std() == pytest.approx(1, abs=1e-5)
    assert Dataset.open(out).schema.id_ranges == (60, 0, 0, 0)


def test_a_category_called_na_stays_one_and_a_gap_stays_a_gap(tmp_path):
    regions = np.array(["EU", "NA", "AS", "SA"])[SHUFFLED % 4]
    answers = np.array(["often", "NA", "seldom"])[COUNT % 3]
    out = from_table({"region": regions, "sport": answers} | SORTED, tmp_path)
    expected = ["region=AS", "region=EU", "region=NA", "region=SA", "sport=often", "sport=seldom"]
    assert feature_names(out)[:-2] == expected


def test_users_with_one_row_are_kept(tmp_path):
    users = np.r_[np.arange(200), 200 + np.arange(100) // 20]
    train, test = sides(from_table(SORTED | {"user": users}, tmp_path))
    assert sorted([*train, *test]) == list(COUNT)
    assert (np.count_nonzero(test < 200), len(test)) == (20, 30)


def test_a_flag_that_takes_one_value_drops_no_other(tmp_path):
    source = write(tmp_path / "t.csv", "a,fever,cough\n1,0,1\n2,1,0\n")
    words = "prepare", source, "-o", tmp_path / "out", "--label-column", "fever"
    assert "with 2 yes/no labels" in command(*words, "--label-column", "cough").stdout
    assert "--tf" in command(*words, "--tf", "0.5", "--tf", "0.6", code=2).stderr


@pytest.mark.parametrize(
    ("name", "options"), [("sample_weight", {}), ("n", {"weight_column": "n"})]
)
def test_weights_are_stored_and_are_no_feature(tmp_path, name, options):
    weights = 0.5 + SHUFFLED % 3 / 2
    out = from_table({name: weights} | SORTED, tmp_path, users=1, **options)
    dataset = Dataset.open(out)
    rows, stored = (dataset.annotation(n, dataset.indices_of(["0"])) for n in ("row", "weight"))
    assert feature_names(out) == ["a", "b"] and np.array_equal(stored, weights[rows - 1])


@pytest.mark.parametrize("cell", ["-1", "heavy", "", "inf"])
def test_a_bad_weight_is_named(tmp_path, cell):
    with pytest.raises(InputError, match="line 4"):
        from_table({"w": [1, 2, cell] * 100} | SORTED, tmp_path, weight_column="w")


def test_a_column_that_was_constant_at_the_first_site_cannot_swamp_the_rest(tmp_path):
    first = from_table({"dose": np.zeros(ROWS)} | SORTED, tmp_path)
    second = from_table({"dose": 500.0 * SHUFFLED} | SORTED, tmp_path, like=str(first))
    x = np.concatenate([x for x, _ in arrays(second, "train").values()])
    assert np.abs(x[:, 0]).max() <= 1 < np.abs(x[:, 1]).max()
    with pytest.raises(InputError, match=r"a is about .* standard deviations .* one unit"):
        from_table(
            {"dose": COUNT * 0} | SORTED | {"a": 1000 * NOISE["a"]}, tmp_path, like=str(first)
        )


def test_a_second_site_inherits_the_roles(tmp_path):
    table = {"who": COUNT // 5, "n": 1 + COUNT % 2} | SORTED
    first = from_table(table, tmp_path, group_column="who", weight_column="n")
    pd.DataFrame(table).iloc[:, ::-1].to_csv(tmp_path / "theirs.csv", index=False)
    second = convert(tmp_path / "theirs.csv", tmp_path, like=str(first))
    train, test = sides(second)
    assert not set(train // 5) & set(test // 5) and sum(sizes(second)) == ROWS
    assert Dataset.open(second).schema == Dataset.open(first).schema


@pytest.mark.parametrize("code", [9999, -999, -99])
def test_a_missing_value_code_is_found_at_every_site(tmp_path, code):
    glucose = (100 + 15 * NOISE["b"]).round(1)
    coded, empty = ({"glucose": np.where(COUNT % 50, glucose, c)} | SORTED for c in (code, np.nan))
    first, clean = (from_table(table, tmp_path, users=2) for table in (coded, empty))
    others = (from_table(coded, tmp_path, like=str(d), users=2) for d in (first, clean))
    for found in (first, *others):
        assert content(found) == content(clean)
    kept = arrays(from_table(coded, tmp_path, scale="none", users=1), "train")["0"][0]
    assert code in kept[:, 0]


def test_nines_among_the_other_values_are_values(tmp_path):
    table = {"price": np.array([0, 9, 99])[COUNT % 3], "gain": np.minimum(999, 7 * SHUFFLED % 1100)}
    columns = Dataset.open(from_table(table | {"label": COUNT % 2}, tmp_path)).schema.columns
    assert [column.gap_code for column in columns] == [None, None]


def test_leading_zeros_mark_codes(tmp_path):
    zips = np.array(["02134", "10001", "94110"])[SHUFFLED % 3]
    expected = ["zip=2134", "zip=10001", "zip=94110", "a", "b"]
    assert table_features({"zip": zips} | SORTED, tmp_path) == expected
    with pytest.raises(InputError, match=r"leading zeros.*--category-columns zip"):
        from_table({"zip": [f"{n % 80:05}" for n in SHUFFLED]} | SORTED, tmp_path)


def test_an_unnamed_subject_is_refused_in_regression_too(tmp_path):
    numbers, levels = RNG.choice(10**6, 50)[COUNT // 6], RNG.normal(size=50)[COUNT // 6]
    table = {"nip": numbers} | NOISE
    with pytest.raises(InputError, match="--group-column nip"):
        from_table(table | {"label": levels + NOISE["a"] / 10}, tmp_path, task="regression")
    smooth = table | {"label": np.sin(numbers / 2e5) + NOISE["a"] / 50}
    assert table_features(smooth, tmp_path, task="regression") == ["nip", "a", "b"]
