"""The packed layout holds what TFF's does, and is chosen for many users."""

import json
import shutil
import zlib

import h5py
import numpy as np
import pytest

import fedpace
from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from tests.data_prep.files import arrays, content, convert, write_leaf
from tests.support import toy
from tests.support.helpers import command, real_data

# Small, so that a test's users are many, and cross every boundary.
FEW = {"MANY_USERS": 20, "BLOCK_USERS": 7}


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    for name, value in FEW.items():
        monkeypatch.setattr(f"fedpace.data_prep.layouts.{name}", value)
    monkeypatch.setattr("fedpace.common.data.packed.BLOCK_BYTES", 300)
    monkeypatch.setattr("fedpace.data_prep.layouts._BUFFER_BYTES", 200)


def unpacked(folder):
    """As `content`, by the manual's description alone."""
    found = []
    with h5py.File(folder / "train.h5") as file:
        users = json.loads(file["packed/users"][()].tobytes())
    for split in ("train", "test"):
        with h5py.File(folder / f"{split}.h5") as file:
            group, own = file["packed"], {}
            feature = next(name for name in ("x", "pixels", "tokens") if name in group)
            for user, (start, size, crc) in zip(users, group["index"][()].tolist(), strict=True):
                x, y = (group[name][start : start + size] for name in (feature, "label"))
                assert zlib.crc32(x.tobytes() + y.tobytes()) == crc
                own |= {user: (x.tolist(), y.tolist())} if size else {}
            found.append(own)
    return found


def table_of(users, seed=0):
    rng = np.random.default_rng(seed)
    names = ["=a", "é", "a/b", ".", 'q"\n', *map(str, range(users - 5))]
    owners = rng.permutation(np.repeat(names, rng.integers(2, 9, users)))
    x = rng.integers(0, 4, (len(owners), 3)) * [1.0, 30, 0.5]
    return {"x": x, "y": rng.integers(0, 4, len(owners)), "user": owners}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"t": "user"},
        {"scale": "standard", "task": "regression"},
        {"users": 40, "dirichlet": 0.5},
        {"s": "niid", "sf": 0.6, "user_prefix": "east-"},
    ],
)
def test_both_layouts_hold_the_same(tmp_path, options):
    grouped, packed = (
        convert(table_of(60), tmp_path, layout=k, **options) for k in ("users", None)
    )
    assert unpacked(packed) == content(grouped)
    assert content(convert(packed, tmp_path, layout="users")) == content(grouped)
    ours, theirs = (Dataset.open(folder) for folder in (packed, grouped))
    assert (ours.users, ours.schema) == (theirs.users, theirs.schema)
    some = np.arange(1, len(ours.users), 3)
    assert all(map(np.array_equal, ours.statistics(some), theirs.statistics(some)))
    facts, expected = (fedpace.Data(folder).facts for folder in (packed, grouped))
    assert (facts.pop("layout"), expected.pop("layout")) == ("packed", "users")
    for key in facts.keys() - {"origin"}:
        assert facts[key] == pytest.approx(expected[key]), key


def test_blocks_are_scaled_by_the_means_of_all(tmp_path):
    plain, scaled = (
        np.concatenate([x for x, _ in unpacked(folder)[0].values()])
        for folder in (convert(table_of(90), tmp_path, scale=s) for s in ("none", "standard"))
    )
    np.testing.assert_allclose(scaled, (plain - plain.mean(axis=0)) / plain.std(axis=0), atol=1e-6)


@pytest.mark.parametrize("name", ["leaf-femnist", "leaf-shakespeare"])
def test_real_images_and_text(tmp_path, name):
    grouped = convert(real_data(name), tmp_path)
    packed = Dataset.open(convert(grouped, tmp_path, layout="packed"))
    for split in ("train", "test"):
        for user, (x, y) in arrays(grouped, split).items():
            assert all(map(np.array_equal, packed.stored(user, split), (x, y)))


def test_the_number_of_users_chooses_the_layout(tmp_path, monkeypatch, capsys):
    assert [Dataset.open(convert(table_of(n), tmp_path)).layout for n in (20, 21)] == [
        "users",
        "packed",
    ]
    ahead = unpacked(convert(table_of(30), tmp_path))
    assert "Starting again" not in capsys.readouterr().err
    monkeypatch.setattr("fedpace.data_prep.layouts.LOOK_AHEAD_BYTES", 100)
    assert unpacked(convert(table_of(30), tmp_path)) == ahead
    assert "Starting again" in capsys.readouterr().err


def test_users_and_splits_without_samples(tmp_path):
    write_leaf(tmp_path / "in/train/a.json", {"some": ([[1, 2]], [1]), "none": ([], [])})
    write_leaf(tmp_path / "in/test/a.json", {"some": ([], []), "none": ([], [])})
    data = fedpace.prepare(tmp_path / "in", tmp_path / "data", layout="packed")
    assert [list(row.values()) for row in data.users] == [["none", 0, 0], ["some", 1, 0]]
    assert Dataset.open(data.path).read("stranger", "train").x.shape == (0, 2)


def test_a_run_is_the_same_on_either(quick, toy_data, tmp_path):
    packed = convert(toy_data, tmp_path, layout="packed")
    run = quick(toy.settings(toy_data, eval__validation=0.2))
    again = quick(toy.settings(packed, eval__validation=0.2))
    for key in ("dataset", "model_sha256", "guess"):
        assert len({str(json.loads((r / "run.json").read_text())[key]) for r in (run, again)}) == 1


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("x", "have changed since"),
        ("label", "have changed since"),
        ("users", "index is damaged"),
        ("digests", "index is damaged"),
    ],
)
def test_an_edit_never_passes_for_the_data_that_the_index_describes(tmp_path, path, cause):
    folder = convert(table_of(30), tmp_path)
    with h5py.File(folder / "train.h5", "r+") as file:
        file["packed"][path][5] += 1
    assert cause in command("inspect", folder, code=2).stderr
    dataset = Dataset.open(folder)
    with pytest.raises(InputError, match=cause):
        [dataset.read(user, "train") for user in dataset.users]


def test_files_of_two_datasets_are_no_pair(tmp_path):
    one, other = (convert(table_of(30, seed), tmp_path, labels="0,1,2,3") for seed in (0, 1))
    shutil.copy(other / "test.h5", one)
    assert "different datasets" in command("inspect", one, code=2).stderr
