import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpace.common.data.dataset import Dataset
from fedpace.data_prep import limits
from fedpace.data_prep.sources.json_stream import JsonStream, plain
from tests.data_prep.files import (
    arrays,
    content,
    convert,
    leaf,
    read_leaf,
    refusal,
    write,
    write_leaf,
)
from tests.support.helpers import real_data

USERS = {
    name: ([[index, row + 0.5] for row in range(4)], [0, 1, 2, 1])
    for index, name in enumerate(["zoë", "a/b", "50%2F", ".", 'x"}{\\'])
}
CLEAN = leaf(USERS)
SAMPLE_ALL = {"s": "niid", "sf": 1}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    return content(convert(write_leaf(folder / "clean.json", USERS), folder, **SAMPLE_ALL))


def test_real_femnist_keeps_every_pixel_and_its_split(tmp_path):
    source = real_data("leaf-femnist")
    compact, floats = convert(source, tmp_path), convert(source, tmp_path, pixels="float32")
    for split in ("train", "test"):
        expected, stored = read_leaf(source / split), arrays(compact, split)
        assert stored.keys() == expected.keys()
        for user, (x, y) in stored.items():
            assert (x.dtype, x.shape[1:]) == (np.uint8, (28, 28))
            assert (x.reshape(-1, 784) / 255).tolist() == expected[user]["x"]
            assert y.tolist() == expected[user]["y"]
    assert arrays(floats, "test")[user][0].dtype == np.float32
    ink = 1 - np.float32(expected[user]["x"]).reshape(-1, 28, 28, 1)
    for folder in (compact, floats):
        assert np.array_equal(Dataset.open(folder).read(user, "test").x, ink)


def test_real_float_labels(tmp_path):
    source = real_data("fedprox-synthetic")
    out, expected = convert(source, tmp_path, t="user"), read_leaf(source)
    stored = arrays(out, "train") | arrays(out, "test")
    assert len(stored) == 30
    for user, (x, y) in stored.items():
        assert np.array_equal(x, np.float32(expected[user]["x"]))
        assert y.tolist() == expected[user]["y"]


def test_pixels_that_uint8_would_change_are_stored_as_floats(tmp_path):
    users = {"a": ([[1.0] * 784] * 2, [0, 1]), "b": ([[0.123] * 784] * 2, [0, 1])}
    stored = arrays(convert(write_leaf(tmp_path / "x.json", users), tmp_path), "train")
    assert [x[0, 0, 0] for x, _ in stored.values()] == [1, np.float32(0.123)]
    assert {x.dtype.name for x, _ in stored.values()} == {"float32"}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bom.json", json.dumps(CLEAN, ensure_ascii=False).encode("utf-8-sig")),
        ("crlf.JSON", json.dumps(CLEAN, indent=2).replace("\n", "\r\n") + "\r\n"),
        ("a.json.gz", gzip.compress(json.dumps(CLEAN).encode(), mtime=0)),
        ("sorted keys.json", json.dumps(CLEAN, sort_keys=True, separators=(",", ":"))),
        ("floats.json", json.dumps(CLEAN).replace("[0, 1, 2, 1]", "[0.0, 1.0, 2e0, 1.0]")),
        ("quoted.json", json.dumps(CLEAN).replace("0.5", '"0.5"')),
        ("counts.json", json.dumps(CLEAN | {"num_samples": [9] * 5})),
        ("extra.json", json.dumps({"hierarchies": [], "note": {"a": {"b": "}"}}} | CLEAN)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_files_as_people_have_them(tmp_path, capsys, clean, name, data):
    for junk in (".DS_Store", "._a.json", "__MACOSX/._a.json"):
        write(tmp_path / "my data" / junk, b"\0\5\26\7")
    write(tmp_path / "my data" / name, data)
    out = convert(tmp_path / "my data", tmp_path, **SAMPLE_ALL)
    assert content(out) == clean
    assert Dataset.open(out).users == sorted(USERS)
    assert ("num_samples is wrong" in capsys.readouterr().err) == (name == "counts.json")


@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        ([[1, 2], [3, 4]], [0], "x has 2 samples and y has 1"),
        ([[1, 2, 3], [4]], [0, 1], "ragged: sample 1 has 1 values"),
        ([[1, 2, 3]], [0], "3 values where 2 are expected"),
        ([[1, 2], [float("nan"), 2]], [0, 1], "sample 1 has a NaN"),
        ([[1, None]], [0], "NaN"),
        ([[1, 1e300]], [0], "infinite"),
        ([[1, "two"]], [0], "not a number"),
        ([[1, 2]], [None], "a label is NaN, null"),
        ([[1, 2]], [[1, 1]], "a row with a single 1"),
    ],
)
def test_a_broken_user_is_named(tmp_path, x, y, cause):
    message = refusal(write_leaf(tmp_path / "x.json", USERS | {"eve": (x, y)}), tmp_path)
    assert "x.json, user 'eve'" in message
    assert cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        (json.dumps(CLEAN)[:-30], "cut short"),
        (json.dumps(CLEAN) * 2, "more text follows"),
        (json.dumps(CLEAN).replace("0.5]", "0.5,]", 1), "not valid JSON"),
        ("[1, 2]", "does not start with {"),
        ('{"a": 1}', "no `user_data`"),
        (json.dumps(CLEAN | {"users": ["eve", *USERS]}), "'eve' is in `users` but not"),
        (json.dumps(CLEAN | {"users": ["a/b"]}), "'zoë' is in `user_data` but not"),
    ],
    ids=range(8),
)
def test_a_broken_file_is_named(tmp_path, text, cause):
    message = refusal(write(tmp_path / "x.json", text), tmp_path)
    assert "x.json" in message
    assert cause in message


def test_one_user_in_two_shards(tmp_path):
    for name in ("one", "two"):
        write_leaf(tmp_path / f"in/{name}.json", USERS)
    message = refusal(tmp_path / "in", tmp_path)
    assert all(part in message for part in ("'zoë'", "one.json", "two.json"))


@pytest.mark.parametrize(("name", "limit"), [("x.json", 8), ("x.csv", 2)])
def test_a_file_past_the_limit_is_refused_unread(tmp_path, name, limit):
    with (tmp_path / name).open("wb") as file:
        file.truncate(limit * limits.GB + 1)
    assert f"over the limit of {limit} GB" in refusal(tmp_path / name, tmp_path)


def test_empty_users_are_ordinary(tmp_path):
    write_leaf(tmp_path / "in/train/a.json", {"none": ([], []), "some": ([[1, 2]], [1])})
    write_leaf(tmp_path / "in/test/a.json", {"none": ([], []), "some": ([], [])})
    for options in ({}, {"mix": 1}):
        dataset = Dataset.open(convert(tmp_path / "in", tmp_path, **options))
        assert dataset.statistics([0, 1]).sizes.tolist() == [
            [0, 0],
            [1, 0],
        ]
        assert dataset.read("none", "train").x.shape == (0, 2)


def test_dropping_duplicates_removes_leafs_copies(tmp_path):
    source = real_data("leaf-femnist")
    out = convert(source, tmp_path, drop_duplicates=True)
    given_train, given_test = (read_leaf(source / split) for split in ("train", "test"))
    train, test = arrays(out, "train"), arrays(out, "test")
    for user in given_train:
        distinct = {tuple(x) for x in given_train[user]["x"]}
        assert len(train[user][1]) == len(distinct)
        assert len(test[user][1]) == len({tuple(x) for x in given_test[user]["x"]} - distinct)
    assert sum(len(y) for split in (train, test) for _, y in split.values()) == 1334 + 152 - 10


class Dribble(io.BytesIO):
    """Every token gets cut by the end of a read."""

    def read(self, size):
        return super().read(3)


TEXT = st.text('a"\\{}[],: é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**9), 10**9) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.dictionaries(TEXT, VALUES, max_size=4), st.sampled_from([None, 1]))
def test_the_stream_reads_what_json_wrote(document, indent):
    stream = JsonStream(Dribble(json.dumps(document, indent=indent).encode()))
    assert {key: plain(stream.value()) for key in stream.keys()} == document  # noqa: SIM118
