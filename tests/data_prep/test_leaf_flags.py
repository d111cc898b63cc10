"""The expected picks are what LEAF's own scripts (at 09ec454) gave for these two shards."""

import itertools

import pytest

from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from fedpace.data_prep.options import PrepareOptions
from tests.data_prep.files import arrays, content, convert, refusal, write_leaf
from tests.support.helpers import command

SIZES = [{"d": 5, "a": 1, "c": 7, "b": 2, "e": 4}, {"h": 6, "f": 3, "g": 8}]


@pytest.fixture
def shards(tmp_path):
    """Each sample's one feature is its own number."""
    number = itertools.count()
    for index, sizes in enumerate(SIZES):
        users = {u: ([[next(number)] for _ in range(n)], [0] * n) for u, n in sizes.items()}
        write_leaf(tmp_path / f"leaf/all_data/all_data_{index}.json", users)
    return tmp_path / "leaf"


def picks(folder):
    splits = (arrays(folder, split) for split in ("train", "test"))
    return [{user: x.ravel().tolist() for user, (x, _) in split.items()} for split in splits]


@pytest.mark.parametrize(("flags", "train", "test"), [
    ("-s niid --sf 0.75",
     {"b": [13], "c": [11, 8, 10, 6, 7], "d": [0, 2, 3, 4], "f": [25, 27], "g": [*range(28, 35)]},
     {"b": [14], "c": [9], "d": [1], "f": [26], "g": [35]}),
    ("-s niid --sf 0.5 -k 3 -t sample --tf 0.6 --smplseed 1 --spltseed 2",
     {"c": [6, 10, 11, 12], "h": [20, 21, 24]},
     {"c": [7, 8, 9], "h": [19, 22, 23]}),
    ("-s iid --sf 0.5 --iu 0.5",
     {"0": [10, 9, 11], "1": [8, 0, 16, 12], "2": [25, 30, 19], "3": [28, 27, 22]},
     {"0": [4], "1": [3], "2": [32], "3": [35]}),
    ("-s niid --sf 1.0 -t user --tf 0.7",
     {"a": [5], "d": [*range(5)], "e": [15, 16, 17, 18], "f": [25, 26, 27], "h": [*range(19, 25)]},
     {"b": [13, 14], "c": [*range(6, 13)], "g": [*range(28, 36)]}),
])  # fmt: skip
def test_the_same_seeds_pick_what_leaf_picks(shards, tmp_path, flags, train, test):
    command("prepare", shards, "-o", tmp_path / "out", *flags.split())
    assert picks(tmp_path / "out") == [train, test]


def test_the_recorded_options_make_the_same_files_again(shards, tmp_path):
    first = convert(shards, tmp_path, s="niid", sf=0.75, mix=0.5)
    options = Dataset.open(first).origin["options"]
    assert (options["smplseed"], options["seed"]) == (1549786595, 0)
    assert content(convert(shards, tmp_path, **options)) == content(first)


def test_options_survive_a_dump():
    options = PrepareOptions(s="iid", sf=0.5, shape="28x28")
    assert PrepareOptions.model_validate(options.model_dump()) == options


def test_a_split_is_kept_unless_asked_to_split_again(tmp_path):
    write_leaf(tmp_path / "leaf/train/a.json", {"u": ([[0], [1], [2]], [0, 1, 0])})
    write_leaf(tmp_path / "leaf/test/z.json", {"v": ([[9]], [1]), "u": ([[3]], [1])})
    source = tmp_path / "leaf"
    assert picks(convert(source, tmp_path)) == [{"u": [0, 1, 2]}, {"u": [3], "v": [9]}]
    assert picks(convert(source, tmp_path, k=4)) == [{"u": [0, 1, 2]}, {"u": [3]}]
    assert "--resplit" in refusal(source, tmp_path, tf=0.5)
    train, test = picks(convert(source, tmp_path, tf=0.5, resplit=True))
    assert len(test["u"]) == 2
    assert sorted(train["u"] + test["u"]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sf": 0.5}, "--sf does nothing without -s"),
        ({"s": "niid", "iu": 0.5}, "--iu does nothing"),
        ({"s": "niid", "sf": 1.5}, "--sf 1.5"),
        ({"s": "niid", "sf": float("nan")}, "--sf nan"),
        ({"s": "noniid"}, "'iid' or 'niid'"),
        ({"spltseed": -1}, "--spltseed -1"),
        ({"smpseed": 1}, "Did you mean smplseed"),
        ({"mix": 0.5, "dirichlet": 1}, "Give one"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(InputError, match=cause):
        PrepareOptions(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"k": 99}, "no user is left with training samples with -k 99"),
        ({"s": "niid", "sf": 0.01}, "--sf 0.01"),
        ({"t": "user", "tf": 0.1}, "--tf 0.1"),
        ({"attribute": "Male"}, "--attribute does not apply"),
        ({"pixels": "float32"}, "--pixels does not apply"),
        ({"seed": 3}, "--seed is for partitions"),
        ({"resplit": True}, "no test set to pool"),
        ({"mix": 1, "users": 3}, "--mix needs the source's own users"),
    ],
)
def test_options_that_leave_nobody_or_do_nothing(shards, tmp_path, options, cause):
    assert cause in refusal(shards, tmp_path, **options)


def test_a_flag_with_one_dash_is_not_ignored(shards, tmp_path):
    done = command("prepare", shards, "-o", tmp_path / "out", "-s", "niid", "-sf", "0.5", code=2)
    assert "--sf" in done.stderr
