"""Tables with words, gaps and no header, as files, folders and frames."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import fedpace
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.schema_file import read_schema
from tests.data_prep.files import arrays, content, convert, from_table, refusal, write

TRAIN = """user,age,smoker,pain,label
a,60,TRUE,sharp,ill
a,40,FALSE,none,well
b,,true,dull,ill
b,20,,none,well
b,80,FALSE,?,ill
"""
TEST = "user,age,smoker,pain,label\nb,NA,TRUE,sharp,well\na,1000,FALSE,dull,ill\n"
# Age, smoker, then dull, none and sharp. The means are 50, 1/2, and 1/4, 1/2, 1/4.
EXPECTED = [
    {
        "a": ([[60, 1, 0, 0, 1], [40, 0, 0, 1, 0]], [0, 1]),
        "b": ([[50, 1, 1, 0, 0], [20, 0.5, 0, 1, 0], [80, 0, 0.25, 0.5, 0.25]], [0, 1, 0]),
    },
    {"a": ([[1000, 0, 1, 0, 0]], [0]), "b": ([[50, 1, 0, 0, 1]], [1])},
]


def frame(text):
    return pd.read_csv(io.StringIO(text), na_values="?")


@pytest.fixture
def split(tmp_path):
    write(tmp_path / "in/train.csv", TRAIN)
    return write(tmp_path / "in/test.csv", TEST).parent


def test_words_truth_and_gaps(split, tmp_path, capsys):
    out = convert(split, tmp_path, scale="none")
    assert content(out) == EXPECTED
    names = ["age", "smoker", "pain=dull", "pain=none", "pain=sharp"]
    assert read_schema(out / "schema.json").feature_names == names
    assert "2 in 'age', 1 in 'smoker', 1 in 'pain'" in capsys.readouterr().err


def test_parquet_and_a_file_for_each_user(tmp_path):
    for folder, text in (("Training", TRAIN), ("Testing", TEST), ("val", TEST)):
        (tmp_path / "in" / folder).mkdir(parents=True)
        (_, a), (_, b) = frame(text).groupby("user")
        a = a.drop(columns="user").astype({"pain": "category"})
        a.to_parquet(tmp_path / "in" / folder / "a.parquet")
        other_order = ["label", "pain", "smoker", "age"]
        b[other_order].to_csv(tmp_path / "in" / folder / "b.csv", sep=";", decimal=",", index=False)
    assert content(convert(tmp_path / "in", tmp_path, scale="none")) == EXPECTED


def test_a_pair_of_files_for_each_user(tmp_path):
    (tmp_path / "in").mkdir()
    for name, text in (("train", TRAIN), ("test", TEST)):
        for user, rows in frame(text).groupby("user"):
            rows.drop(columns="user").to_csv(tmp_path / f"in/{user}_{name}.csv", index=False)
    assert content(convert(tmp_path / "in", tmp_path, scale="none")) == EXPECTED


def test_a_frame_gives_what_its_file_gives(tmp_path):
    expected, table = content(convert(write(tmp_path / "t.csv", TRAIN), tmp_path)), frame(TRAIN)
    beside = table[["age", "smoker", "pain"]], table["label"], table["user"]
    for number, source in enumerate([table, table.set_index("user"), beside]):
        assert content(fedpace.prepare(source, tmp_path / str(number)).path) == expected


def test_arrays_in_memory_give_what_their_file_gives(tmp_path):
    given = {"x": np.arange(16.0).reshape(8, 2), "y": list("ab") * 4, "user": [7] * 4 + [8] * 4}
    np.savez(tmp_path / "a.npz", **given)
    expected = content(convert(tmp_path / "a.npz", tmp_path))
    for number, source in enumerate([given, tuple(given.values())]):
        assert content(fedpace.prepare(source, tmp_path / str(number)).path) == expected


def test_a_table_is_scaled_by_its_training_rows_alone(split, tmp_path, capsys):
    out = convert(split, tmp_path)
    train, test = (
        np.concatenate([x for x, _ in arrays(out, s).values()]) for s in ("train", "test")
    )
    filled = np.array(EXPECTED[0]["a"][0] + EXPECTED[0]["b"][0])
    scaled = (filled - filled.mean(axis=0)) / filled.std(axis=0)
    np.testing.assert_allclose(train, np.c_[scaled[:, :2], filled[:, 2:]], atol=1e-6)
    assert test[:, 0].tolist() == [(1000 - 50) / 20, 0]
    assert "note: The features are scaled" in capsys.readouterr().err


def test_rows_with_gaps_can_be_dropped(split, tmp_path, capsys):
    write(split / "train.csv", TRAIN + "a,1,TRUE,dull,\n")
    train, test = content(convert(split, tmp_path, missing="drop", scale="none"))
    assert (train, test) == ({"a": EXPECTED[0]["a"]}, {"a": EXPECTED[1]["a"]})
    said = capsys.readouterr().err
    assert "4 of 7 rows have missing values" in said and "1 rows have no label" in said


def test_one_error_lists_every_column_at_fault(tmp_path):
    rows = [f"p{n},2020-01-0{n % 3 + 1},{n}%,{'70 kg' if n == 4 else n},{n % 2}" for n in range(12)]
    source = write(tmp_path / "t.csv", "\n".join(["id,seen,share,weight,label", *rows]))
    message = refusal(source, tmp_path)
    for cause in ("line 2, column 'share': '0%' is not", "line 6, column 'weight'"):
        assert cause in message


def test_codes_can_be_categories(tmp_path):
    source = write(tmp_path / "t.csv", "ward,label\n10,0\n9,1\n10,1\n")
    out = convert(source, tmp_path, category_columns="ward")
    assert Dataset.open(out).schema.feature_names == ["ward=9", "ward=10"]


@pytest.mark.parametrize(
    ("text", "place", "features"),
    [("34, 3, low\n51, ?, high\n29, 3, low\n", 3, 2), ("p,x\ne,x\np,y\n", 1, 2)],
)
def test_a_table_with_no_header(tmp_path, text, place, features):
    source = write(tmp_path / "survey.data", text)
    assert "has no header. Name the label by position" in refusal(source, tmp_path)
    facts = fedpace.prepare(source, tmp_path / "out", label_column=place, users=1).facts
    assert (sum(facts["class_counts"]), facts["classes"], facts["shape"]) == (3, 2, [features])


def test_a_header_is_no_sample_when_the_label_is_named_by_position(tmp_path):
    source = write(tmp_path / "t.csv", "age,2020,risk\n34,1,low\n51,2,high\n")
    assert fedpace.prepare(source, tmp_path / "out", label_column=3, users=1).facts["classes"] == 2


def test_files_that_differ_in_their_columns_are_named(split, tmp_path):
    write(split / "test.csv", TEST.replace("age", "years"))
    assert "has the columns ['age', 'years']" in refusal(split, tmp_path)


def test_another_site_matches_the_schema_file(split, tmp_path, capsys):
    first = convert(split, tmp_path, scale="standard")
    assert "1000" not in (first / "schema.json").read_text()
    theirs = "Pain;LABEL;smoker;age;ward\nSharp;well;1;70,0;x\nburning;well;0;;y\n"
    source = write(tmp_path / "theirs.csv", theirs)
    out = convert(source, tmp_path, like=str(first / "schema.json"), users=1, user_prefix="s-")
    assert Dataset.open(out).schema == Dataset.open(first).schema
    train, test = content(out)
    unit = 0.5 / np.std([1, 0, 1, 0.5, 0])
    expected = [[0, -unit, 0.25, 0.5, 0.25], [1, unit, 0, 0, 1]]
    np.testing.assert_allclose(sorted(train["s-0"][0] + test["s-0"][0]), expected, atol=1e-6)
    assert train["s-0"][1] == test["s-0"][1] == [1]
    said = capsys.readouterr().err
    assert "'burning'" in said and "['ward']" in said


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("age,pain,label\n1,dull,ill\n", "lacks columns that the schema has: ['smoker']"),
        (TEST.replace("well", "unsure"), "'unsure' is not among the classes ill, well"),
        (TEST.replace("1000", "old"), "'old' is not a number"),
    ],
)
def test_a_site_that_cannot_match_is_told_why(split, tmp_path, text, cause):
    like = str(convert(split, tmp_path))
    assert cause in refusal(write(tmp_path / "theirs.csv", text), tmp_path, like=like)


def test_a_schema_file_that_was_edited_out_of_shape_is_refused(split, tmp_path):
    schema = json.loads((convert(split, tmp_path) / "schema.json").read_text())
    like = write(tmp_path / "schema.json", json.dumps(schema | {"fill": [1, 2]}))
    assert "schema.json is damaged" in refusal(split, tmp_path, like=str(like))


def test_a_frames_own_types(tmp_path):
    table = pd.DataFrame({"ward": pd.Categorical([10, 20, None, 10]), "label": list("+-+-")})
    table["band"] = pd.cut([1, 2, 3, 4], [0, 2, 4])
    facts = fedpace.prepare(table, tmp_path / "a").facts
    assert facts["feature_names"] == ["ward=10", "ward=20", "band=(0, 2]", "band=(2, 4]"]
    assert facts["class_names"] == ["+", "-"]
    table["stay"], table["month"] = (
        pd.to_timedelta(range(4), "D"),
        pd.period_range("2020", periods=4),
    )
    with pytest.raises(fedpace.InputError, match=r"'stay': it holds duration.*'month': it holds"):
        fedpace.prepare(table, tmp_path / "b")
    assert fedpace.prepare(table, tmp_path / "c", skip_columns="stay,month").facts["shape"] == [4]


def test_an_odd_cell_makes_no_header_of_a_first_sample(tmp_path):
    source = write(tmp_path / "a.data", "<0.1,0.5,1\n0.2,0.6,0\n0.3,0.7,1\n")
    assert "line 1, column '1': '<0.1' is not" in refusal(source, tmp_path, label_column=3)


def test_unread_files_and_a_column_that_counts_rows_are_named(tmp_path, capsys):
    rows = "".join(f"{n},-,{n * 7 % 5},{n % 2}\n" for n in range(12))
    write(tmp_path / "in/adult.csv", "id,a,b,label\n" + rows)
    write(tmp_path / "in/adult.sav", "")
    assert Dataset.open(convert(tmp_path / "in", tmp_path)).schema.feature_names == ["a", "b"]
    said = capsys.readouterr().err
    assert "not read: adult.sav" in said and "'id'" in said and "12 in 'a'" in said


def test_a_competitions_test_file_is_for_predicting(split, tmp_path, capsys):
    write(split / "test.csv", "user,age,smoker,pain\na,1,TRUE,dull\n")
    write(split / "sample_submission.csv", "id,label\n1,ill\n")
    assert content(convert(split, tmp_path)) == content(convert(split / "train.csv", tmp_path))
    said = capsys.readouterr().err
    assert "`fedpace predict` takes them" in said and "not read: sample_submission.csv" in said


def test_a_second_header_is_named_as_that(tmp_path):
    source = write(tmp_path / "t.csv", "age,bmi,label\nYour age?,Your BMI?,Ill?\n3,4,0\n5,6,1\n")
    assert "line 2 has words above the numbers of ['age', 'bmi']" in refusal(source, tmp_path)


def test_codes_that_are_equal_only_as_numbers(tmp_path):
    codes = ["250.1", "250.10", "8", "008"] * 3
    table = {"dx": codes, "label": codes}
    with pytest.raises(fedpace.InputError, match=r"may be one class or two.*--labels"):
        from_table(table, tmp_path, category_columns="dx")
    out = from_table(table, tmp_path, category_columns="dx", labels=codes[:4], users=1)
    again = from_table(table, tmp_path, like=str(out), users=1)
    names, (x, y) = Dataset.open(out).schema.feature_names, arrays(again, "train")["0"]
    assert [names[row.argmax()] for row in x] == [f"dx={codes[label]}" for label in y]
    assert len(names) == len(set(y)) == 4
