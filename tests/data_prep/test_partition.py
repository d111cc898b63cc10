import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpace.common.data.dataset import Dataset
from fedpace.data_prep.summary import Summary
from tests.data_prep.files import arrays, content, convert, refusal

PARTITIONS = st.one_of(
    st.fixed_dictionaries({"mix": st.floats(0, 1)}),
    *(
        st.fixed_dictionaries(
            {"users": st.integers(4, 8)} | way, optional={"power_law": st.floats(0, 3)}
        )
        for way in ({}, {"dirichlet": st.floats(1e-6, 100)}, {"classes_per_user": st.just(1)})
    ),
)


def everything(split):
    return sorted(
        (row[0], label) for x, y in split.values() for row, label in zip(x, y, strict=True)
    )


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.lists(st.integers(2, 20), min_size=4, max_size=8), PARTITIONS, st.integers(0, 99))
def test_partitions_are_disjoint_and_lose_nothing(sizes, options, seed):
    rows = np.arange(sum(sizes))
    with tempfile.TemporaryDirectory() as name:
        folder, y = Path(name), np.random.default_rng(seed).integers(4, size=len(rows))
        np.savez(folder / "in.npz", x=rows[:, None], y=y, user=np.repeat(range(len(sizes)), sizes))
        as_given = {"scale": "none", "labels": "0,1,2,3"}
        natural = content(convert(folder / "in.npz", folder, **as_given))
        assigned = content(convert(folder / "in.npz", folder, seed=seed, **as_given, **options))
    assert sorted(everything(assigned[0]) + everything(assigned[1])) == list(enumerate(y))
    for before, after in zip(natural, assigned, strict=True):
        assert everything(after) == everything(before)
        if "mix" in options:
            assert all(len(after[user][1]) == len(y) for user, (_, y) in before.items())


@pytest.fixture
def one_class_each(tmp_path):
    y = np.repeat(range(10), 500)
    np.savez(tmp_path / "in.npz", x=np.arange(len(y))[:, None], y=y, user=y)
    return tmp_path / "in.npz"


def summary(source, **options):
    return Summary(Dataset.open(convert(source, source.parent, **options)))


def test_mix_goes_evenly_from_natural_to_iid(one_class_each, tmp_path):
    natural, unmixed = (convert(one_class_each, tmp_path, mix=mix) for mix in (None, 0))
    assert content(natural) == content(unmixed)
    # One class in ten is 0.9 from uniform, and only the unmixed share keeps that distance.
    for mix in (0, 0.25, 0.5, 0.75):
        skew = summary(one_class_each, mix=mix).label_skew
        assert skew == pytest.approx(0.9 * (1 - mix), abs=0.02)
    assert summary(one_class_each, mix=1).label_skew < 0.07


@pytest.mark.parametrize("alpha", [0.1, 1, 10])
def test_dirichlet_shares_have_the_textbook_variance(one_class_each, alpha):
    variances = []
    for seed in range(4):
        found = convert(one_class_each, one_class_each.parent, dirichlet=alpha, seed=seed)
        counts = Counter(
            (user, label)
            for split in ("train", "test")
            for user, (_, y) in arrays(found, split).items()
            for label in y
        )
        shares = np.array(list(counts.values())) / 500
        variances.append((shares**2).sum() / 100 - 0.1**2)
    assert np.mean(variances) == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.25)


def test_k_classes_are_the_same_in_train_and_test(one_class_each, tmp_path):
    out = convert(one_class_each, tmp_path, classes_per_user=3, users=25)
    train, test = arrays(out, "train"), arrays(out, "test")
    assert len(train) == 25
    assert all(len({*y}) == 3 and {*test[user][1]} == {*y} for user, (_, y) in train.items())


def test_power_law_sizes(one_class_each):
    sizes = summary(one_class_each, power_law=1, users=4).sizes[:, 0]
    assert sizes.tolist() == [2160, 1080, 720, 540]  # 4,500 as 1 : 1/2 : 1/3 : 1/4


def test_new_users_can_be_held_out(one_class_each, tmp_path):
    out = convert(one_class_each, tmp_path, users=20, t="user")
    train, test = content(out)
    assert (len(train), len(test), len(train | test)) == (18, 2, 20)
    assert len({*everything(train), *everything(test)}) == 5000


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"classes_per_user": 11}, "has 10 classes"),
        ({"classes_per_user": 2, "users": 4}, "cannot hold all 10 classes"),
        ({"users": 5001}, "too few samples (5000) for 5001 users"),
    ],
)
def test_impossible_partitions(one_class_each, tmp_path, options, cause):
    assert cause in refusal(one_class_each, tmp_path, **options)
