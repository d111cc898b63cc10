"""What stays on one side of a split, and the splits that a source comes with."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedpace
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.validation import held_out, held_out_sizes
from fedpace.common.errors import InputError
from tests.data_prep.files import (
    convert,
    encoded,
    feature_names,
    from_table,
    refusal,
    sides,
    sizes,
    source_rows,
    write,
)

ROWS = 400
RNG = np.random.default_rng(0)
TABLE = {name: RNG.normal(size=ROWS).round(4) for name in "abc"}
TABLE["label"] = RNG.integers(2, size=ROWS)
COUNT, SHUFFLED = np.arange(ROWS), RNG.permutation(ROWS)


def three_sides(folder, share=0.25, seed=0):
    """The source's rows that are trained on, validated on and tested."""
    dataset, users = Dataset.open(folder), source_rows(folder, "train")
    masks = [held_out(dataset, user, len(rows), share, seed) for user, rows in users.items()]
    counts = np.array(list(map(len, masks)))
    at_once = held_out_sizes(dataset, dataset.indices_of(list(users)), counts, share, seed)
    assert at_once.tolist() == [mask.sum() for mask in masks]
    rows, held = np.concatenate([*users.values()]), np.concatenate(masks)
    return rows[~held], rows[held], sides(folder)[1]


def assert_apart(groups, parts):
    found = [set(np.asarray(groups)[part]) for part in parts]
    assert all(found) and sum(map(len, found)) == len(set(groups))


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("patient_id", SHUFFLED // 5, {}),
        ("patient_id", SHUFFLED // 5, {"skip_columns": "patient_id"}),
        ("Subject", [f"S{n // 5}" for n in SHUFFLED], {"users": 4, "dirichlet": 0.5}),
        ("zz", [f"K-{n // 5:04}" for n in SHUFFLED], {"users": 3}),
        ("patient_id", SHUFFLED // 10, {"users": 18}),
        ("litter", SHUFFLED // 5, {"group_column": "litter", "stratify": True}),
    ],
)
def test_a_subject_stays_on_one_side(tmp_path, name, values, options):
    out = from_table({name: values} | TABLE, tmp_path, **options)
    assert feature_names(out) == ["a", "b", "c"]
    assert_apart(values, three_sides(out))


@pytest.mark.parametrize("form", ["P{:03}_visit{}", "data/p{}/rec{}.wav", "{}-{}"])
def test_a_subject_at_the_start_of_a_rows_name(tmp_path, form):
    table = {"id": [form.format(*divmod(n, 5)) for n in SHUFFLED]} | TABLE
    assert_apart(SHUFFLED // 5, three_sides(from_table(table, tmp_path, users=2)))


@pytest.mark.parametrize(
    ("each", "options", "stay"), [(4, {}, 1), (4, {"group_column": "none"}, 0), (40, {}, 0)]
)
def test_a_subject_at_the_start_of_an_images_name(tmp_path, each, options, stay):
    for n in range(80):
        pixels = RNG.integers(256, size=(3, 3), dtype=np.uint8)
        write(tmp_path / f"in/{n // 40}/case{n // each:02}_slice{n:02}.png", encoded(pixels))
    train, test = sides(convert(tmp_path / "in", tmp_path, users=1, **options))
    assert (len(test), set(train // each).isdisjoint(test // each)) == (8, stay)


PARTITIONS = [{}, {"t": "user", "tf": 0.6}, {"mix": 0.5}, {"users": 3}, {"stratify": True}]
PARTITIONS += [{"s": "iid", "sf": 1, "iu": 0.5}, {"users": 3, "dirichlet": 1}]


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.integers(0, 99), st.sampled_from(PARTITIONS), st.sampled_from([0.02, 1]))
def test_groups_and_copies_stay_whole_whoever_holds_them(seed, options, moving):
    rng = np.random.default_rng(seed)
    drawn = rng.integers(ROWS, size=ROWS)
    patients = drawn // 3
    users = np.where(rng.random(ROWS) < moving, rng.integers(6, size=ROWS), patients % 6)
    table = {name: values[drawn] for name, values in TABLE.items()} | {"user": users}
    for groups, columns in ((drawn, {}), (patients, {"patient_id": patients})):
        with tempfile.TemporaryDirectory() as folder:
            try:
                parts = three_sides(from_table(table | columns, Path(folder), **options), seed=seed)
            except InputError as error:
                assert options.get("t") == "user" and "-t sample" in str(error)
                continue
        found = [set(groups[part]) for part in parts]
        assert sum(map(len, found)) == len(set.union(*found))
        assert sum(map(len, parts)) == ROWS or "s" in options or "t" in options


def test_answers_that_repeat_by_chance_are_no_copies(tmp_path, capsys):
    answers = {name: RNG.choice(["yes", "no"], ROWS) for name in "abcd"}
    out = from_table(answers | {"label": TABLE["label"]}, tmp_path, users=2)
    assert sizes(out) == [360, 40] and "copies" not in capsys.readouterr().err


def test_copied_images_stay_on_one_side(tmp_path):
    pictures = RNG.integers(256, size=(30, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x=pictures[COUNT % 30], y=COUNT % 2, user=COUNT // 100)
    assert_apart(COUNT % 30, sides(convert(tmp_path / "a.npz", tmp_path)))


DAYS = pd.date_range("2024-01-01", periods=ROWS)


@pytest.mark.parametrize(
    ("name", "times", "options"),
    [
        ("date", DAYS[SHUFFLED].strftime("%Y-%m-%d"), {}),
        ("seen", DAYS[SHUFFLED].strftime("%d/%m/%Y"), {}),
        ("seen", DAYS[SHUFFLED].strftime("%m/%d/%Y %I:%M %p"), {"skip_columns": "seen"}),
        ("visit date", np.where(SHUFFLED, 45_000 + SHUFFLED, np.nan), {}),
        ("timestamp", 1_700_000_000 + 60 * SHUFFLED, {}),
        ("age of plant", SHUFFLED / 3, {"time_column": "age of plant"}),
    ],
)
def test_each_users_latest_rows_are_tested_and_validated_on(tmp_path, name, times, options):
    out = from_table({name: times, "user": COUNT % 2} | TABLE, tmp_path, **options)
    assert feature_names(out) == ["a", "b", "c"]
    for user in range(2):
        early, middle, late = (SHUFFLED[rows[rows % 2 == user]] for rows in three_sides(out))
        assert early.max() < middle.min() and middle.max() < late.min()
        assert (len(early), len(middle), len(late)) == (135, 45, 20)


def test_classes_that_were_recorded_in_turn_are_each_tested_on_their_latest_rows(tmp_path):
    out = from_table(TABLE | {"date": DAYS, "label": COUNT // 100}, tmp_path, users=1)
    assert sides(out)[1].tolist() == COUNT[COUNT % 100 >= 90].tolist()


def test_a_series_with_no_dates_is_split_in_its_order(tmp_path):
    walks = {name: RNG.normal(size=ROWS).cumsum().round(3) for name in ("a", "b", "label")}
    options = {"task": "regression", "users": 1}
    assert sides(from_table(walks, tmp_path, **options))[1].tolist() == list(range(360, 400))
    assert sides(from_table(walks, tmp_path, time_column="none", **options))[1].min() < 200


@pytest.mark.parametrize(
    ("name", "words", "options"),
    [
        ("part", ("Train", "Test"), {}),
        ("usage", ("TRAINING", "validation"), {}),
        ("is_train", (1, 0), {}),
        ("is_test", (False, True), {}),
        ("set", ("train", "holdout"), {"skip_columns": "set"}),
        ("stage", ("train", "test"), {"split_column": "stage", "users": 4, "dirichlet": 1}),
    ],
)
def test_a_column_can_name_the_split(tmp_path, name, words, options):
    out = from_table({name: np.array(words)[(SHUFFLED < 100) * 1]} | TABLE, tmp_path, **options)
    assert feature_names(out) == ["a", "b", "c"]
    assert sides(out)[1].tolist() == np.flatnonzero(SHUFFLED < 100).tolist()


def save(folder, names, test=None):
    frame = pd.DataFrame(TABLE)
    for name, rows in zip(names, (frame[:300], frame[300:].assign(**test or {})), strict=True):
        write(folder / name, rows.to_csv(index=False))
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ("KDDTrain+.csv", "KDDTest+.csv"),
        ("adult.data", "adult.test"),
        ("mnisttrain.csv", "mnisttest.csv"),
        ("UNSW_training-set.csv", "UNSW_testing-set.csv"),
        ("loans.csv", "loans holdout.csv"),
        ("train-00000-of-00001.csv", "validation-00000-of-00001.csv"),
        ("Training Data/a.csv", "Test Data/a.csv"),
        ("north/train.csv", "north/test.csv"),
        ("digits.tra", "digits.tes"),
    ],
)
def test_files_and_folders_can_name_the_split(tmp_path, names):
    assert sizes(convert(save(tmp_path / "in", names), tmp_path)) == [300, 100]


def test_resplitting_pools_the_validation_set_too(tmp_path):
    table = TABLE | {"split": np.array(["train", "train", "val", "test"])[COUNT % 4]}
    assert sizes(from_table(table, tmp_path)) == [200, 100]
    assert sizes(from_table(table, tmp_path, resplit=True)) == [360, 40]


def test_a_name_that_only_holds_the_word_makes_no_split(tmp_path):
    out = convert(save(tmp_path / "in", ("latest.csv", "restraint.csv")), tmp_path)
    assert (Dataset.open(out).users, sizes(out)) == (["latest", "restraint"], [360, 40])


@pytest.mark.parametrize("placeholder", [-1, "?", "unknown", None])
def test_withheld_labels_are_no_class(tmp_path, capsys, placeholder):
    out = convert(
        save(tmp_path / "in", ("train.csv", "test.csv"), {"label": placeholder}), tmp_path
    )
    assert Dataset.open(out).schema.classes == 2
    assert sum(sizes(out)) == 300 and sizes(out)[1] >= 30
    assert "fedpace predict" in capsys.readouterr().err


def test_a_test_set_of_one_class_is_refused(tmp_path):
    source = save(tmp_path / "in", ("train.csv", "test.csv"), {"label": 0})
    assert "--missing drop" in refusal(source, tmp_path)
    assert sum(sizes(convert(source, tmp_path, missing="drop"))) == 300
    assert sizes(convert(source, tmp_path, labels="0,1")) == [300, 100]


def test_a_given_split_that_parts_a_subject_is_refused(tmp_path):
    table = TABLE | {"patient_id": COUNT // 4, "split": np.where(COUNT % 4, "train", "test")}
    with pytest.raises(InputError, match=r"100 values .* --resplit .* --group-column none"):
        from_table(table, tmp_path)
    assert_apart(COUNT // 4, sides(from_table(table, tmp_path, resplit=True)))
    assert sizes(from_table(table, tmp_path, group_column="none")) == [300, 100]


@pytest.mark.parametrize(
    ("picture", "mask"),
    [
        ("images/{}.png", "masks/{}.png"),
        ("train/imagesTr/{}.png", "train/labelsTr/{}.png"),
        ("benign/{}.png", "benign/{}_mask.png"),
        ("left/{}.png", "right/{}.png"),
    ],
)
def test_masks_are_no_class(tmp_path, picture, mask):
    for number in range(6):
        pixels = RNG.integers(256, size=(12, 12), dtype=np.uint8)
        write(tmp_path / "in" / picture.format(number), encoded(pixels))
        write(tmp_path / "in" / mask.format(number), encoded(pixels // 128 * 255))
    facts = fedpace.prepare(tmp_path / "in", tmp_path / "out").facts
    assert (facts["task"], facts["train_samples"] + facts["test_samples"]) == ("segmentation", 6)


def test_masks_of_another_size_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=RNG.random((9, 8, 8)), y=RNG.integers(2, size=(9, 4, 8)))
    assert "no class for each pixel" in refusal(tmp_path / "a.npz", tmp_path)


def test_a_regression_target_is_partitioned_by_its_quantiles(tmp_path):
    table, spreads = TABLE | {"label": RNG.lognormal(12, 1, ROWS).round(1)}, []
    for alpha in (0.05, 1, 1000):
        out = from_table(table, tmp_path, task="regression", users=5, dirichlet=alpha)
        assert sum(sizes(out)) == ROWS
        ranks = table["label"].argsort().argsort()
        spreads.append(np.std([ranks[rows].mean() for rows in source_rows(out, "train").values()]))
    assert spreads[0] > spreads[1] > 3 * spreads[2]
