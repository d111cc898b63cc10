"""The rules that every source shares."""

import h5py
import numpy as np
import pytest

from fedpace.common.data.dataset import Dataset
from tests.data_prep.files import arrays, convert, encoded, refusal, write, write_leaf

CLASSES = np.arange(12) % 3


def as_csv(folder, x, y):
    rows = [f"u,{value},{label}" for (value,), label in zip(x, y, strict=True)]
    return write(folder / "t.csv", "\n".join(["user,a,label", *rows]))


def as_npz(folder, x, y):
    np.savez(folder / "a.npz", x=x, y=y, user=["u"] * len(y))
    return folder / "a.npz"


def as_leaf(folder, x, y):
    """In two users, the first of whom has not seen every label."""
    x, y = np.asarray(x).tolist(), np.asarray(y).tolist()
    return write_leaf(folder / "a.json", {"u": (x[:2], y[:2]), "v": (x[2:], y[2:])})


def as_hdf5(folder, x, y):
    (folder / "h5").mkdir()
    y = np.asarray(y)
    for split, rows in (("train", slice(2, None)), ("test", slice(2))):
        with h5py.File(folder / f"h5/{split}.h5", "w") as file:
            file["examples/u/x"] = x[rows]
            file["examples/u/y"] = y[rows].astype(bytes) if y.dtype.kind == "U" else y[rows]
    return folder / "h5"


def in_order(out):
    """Every sample as a model gets it, by its first value."""
    dataset = Dataset.open(out)
    parts = [dataset.read(user, split) for user in dataset.users for split in ("train", "test")]
    x, y = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(x.reshape(len(x), -1)[:, 0])
    return x[order], y[order], dataset.schema


ROWS = np.arange(12.0)[:, None] / 10
every_source = pytest.mark.parametrize("saved", [as_csv, as_npz, as_leaf, as_hdf5])
array_sources = pytest.mark.parametrize("saved", [as_npz, as_leaf, as_hdf5])


@every_source
@pytest.mark.parametrize(
    "labels",
    [
        ("ant", "bee", "cat"),
        (-1, 0, 1),
        (1, 2, 3),
        (200, 404, 500),
        (9, 10115, 80331),
        (0.5, 1, 1.5),
    ],
)
def test_labels_become_classes_under_their_own_names(tmp_path, saved, labels):
    _, y, schema = in_order(convert(saved(tmp_path, ROWS, [labels[k] for k in CLASSES]), tmp_path))
    assert (y.tolist(), schema.class_names) == (CLASSES.tolist(), tuple(map(str, labels)))


@every_source
def test_class_numbers_stay_and_an_empty_class_is_named(tmp_path, saved, capsys):
    numbers = np.array([0, 1, 3])[CLASSES]
    _, y, schema = in_order(convert(saved(tmp_path, ROWS, numbers), tmp_path))
    assert (y.tolist(), schema.classes, schema.class_names) == (numbers.tolist(), 4, ())
    assert "1 of 4 classes have no training sample: '2'" in capsys.readouterr().err


@every_source
def test_stated_classes_keep_their_order(tmp_path, saved):
    source = saved(tmp_path, ROWS, np.array(["a", "b", "c"])[CLASSES])
    _, y, schema = in_order(convert(source, tmp_path, labels="z,c,b,a"))
    assert (y.tolist(), schema.classes) == ((3 - CLASSES).tolist(), 4)
    assert "'c' is not among the classes a, b" in refusal(source, tmp_path, labels="a,b")


@every_source
def test_regression_keeps_the_numbers(tmp_path, saved):
    source = saved(tmp_path, ROWS, targets := np.arange(12) * -1000.5)
    _, y, schema = in_order(convert(source, tmp_path, task="regression"))
    assert (y.tolist(), schema.task, schema.classes) == (targets.tolist(), "regression", 1)


@array_sources
def test_one_hot_labels_and_channels_first(tmp_path, saved):
    pixels = np.random.default_rng(0).integers(256, size=(12, 3, 4, 5))
    pixels[:, 0, 0, 0] = np.arange(12)
    x, y, _ = in_order(convert(saved(tmp_path, pixels, np.eye(3)[CLASSES]), tmp_path))
    np.testing.assert_allclose(x, pixels.transpose(0, 2, 3, 1) / 255, atol=1e-7)
    assert y.tolist() == CLASSES.tolist()


def test_another_site_is_read_in_the_first_ones_layout_and_range(tmp_path):
    rows = np.arange(12 * 3 * 2 * 2.0).reshape(12, -1)
    first = convert(as_npz(tmp_path, rows - 5, CLASSES), tmp_path, shape="3x2x2")
    x, _, _ = in_order(convert(as_npz(tmp_path, rows, CLASSES), tmp_path, like=str(first)))
    assert np.array_equal(x, rows.reshape(12, 3, 2, 2).transpose(0, 2, 3, 1))


@array_sources
def test_sequences_keep_their_shape_and_values(tmp_path, saved, capsys):
    pulses = 60 + np.arange(12 * 9 * 2).reshape(12, 9, 2) // 2
    source = saved(tmp_path, pulses, CLASSES)
    for options, is_said in (({"kind": "sequence"}, False), ({}, True)):
        x, _, schema = in_order(convert(source, tmp_path, scale="none", **options))
        assert np.array_equal(x, pulses) and schema.kind == "sequence"
        assert ("steps by channels" in capsys.readouterr().err) == is_said
    out = convert(source, tmp_path, kind="sequence", scale="standard")
    trained = np.concatenate([x for x, _ in arrays(out, "train").values()]).reshape(-1, 2)
    np.testing.assert_allclose(
        [trained.mean(axis=0), trained.std(axis=0)], [[0, 0], [1, 1]], atol=1e-5
    )


@pytest.mark.parametrize(("top", "white"), [(1, 1), (200.5, 255), (4000, 4095), (60000, 65535)])
def test_arrays_of_any_depth_reach_a_model_from_0_to_1(tmp_path, top, white):
    pixels = np.linspace(0, top, 12 * 4).reshape(12, 2, 2)
    x, _, _ = in_order(convert(as_npz(tmp_path, pixels, CLASSES), tmp_path))
    np.testing.assert_allclose(x[..., 0], pixels / white, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (np.uint16([0, 2048, 4095]), "PNG"),
        (np.uint16([0, 128, 255]), "PNG"),
        (np.float32([0, 0.5, 1]), "TIFF"),
        (np.int32([-1000, 1001, 3000]), "TIFF"),
    ],
)
def test_image_files_of_any_depth_are_not_blank(tmp_path, values, name):
    for label, step in (("a", 1), ("b", -1)):
        write(tmp_path / f"in/{label}/1.{name.lower()}", encoded(values[None, ::step], name))
    x, _, _ = in_order(convert(tmp_path / "in", tmp_path, users=1))
    assert np.rint(x * 255).reshape(2, 3).tolist() == [[0, 128, 255], [255, 128, 0]]


@pytest.mark.parametrize(
    ("layout", "names", "tested"),
    [
        ("{split}/{label}", ["Training", "Testing"], 1),
        ("{split}/{label}", ["train", "val", "test"], 2),
        ("{split}/{label}", ["train", "valid"], 1),
        ("{split}/{split}/{label}", ["seg_train", "seg_test"], 1),
        ("ann/{split}/{label}", ["train", "test"], 1),
    ],
)
def test_split_folders_under_their_usual_names(tmp_path, layout, names, tested):
    for level, split in enumerate(names):
        for label in "ab":
            folder = layout.format(split=split, label=label)
            write(tmp_path / f"in/{folder}/1.png", encoded(np.uint8([[level, 9]])))
    out = convert(tmp_path / "in", tmp_path, users=1)
    assert [arrays(out, s)["0"][0][:, 0, 0].tolist() for s in ("train", "test")] == [
        [0, 0],
        [tested] * 2,
    ]


def test_images_in_a_format_that_is_not_read_are_named(tmp_path, capsys):
    for name in ("a/1.png", "b/1.png", "b/2.heic"):
        write(tmp_path / "in" / name, encoded(np.uint8([[0, 9]])))
    convert(tmp_path / "in", tmp_path, users=1)
    assert "not read: b/2.heic" in capsys.readouterr().err


def test_an_npz_file_for_each_user(tmp_path):
    write(tmp_path / "in/config.json", "{}")
    for split, start in (("train", 0), ("test", 10)):
        (tmp_path / "in" / split).mkdir()
        for user in range(2):
            np.savez(tmp_path / f"in/{split}/{user}.npz", x=[[start + user]], y=[user])
    tested = arrays(convert(tmp_path / "in", tmp_path), "test")
    assert {user: x.item() for user, (x, _) in tested.items()} == {"0": 10, "1": 11}
    np.savez(tmp_path / "in/train/0.npz", data={"x": [[1]]})
    assert "0.npz: 'data' holds Python objects" in refusal(tmp_path / "in", tmp_path)


def test_blank_images_copies_and_a_dominant_label_are_named(tmp_path, capsys):
    x, y = np.arange(40).reshape(10, 2, 2), np.arange(10) == 9
    x[:2] = 7
    np.savez(
        tmp_path / "a.npz",
        x_train=x,
        y_train=y,
        x_test=x[4:7] + np.array([0, 0, 1])[:, None, None],
        y_test=y[4:7],
    )
    tested = arrays(convert(tmp_path / "a.npz", tmp_path, users=2), "test")
    assert [image.tolist() for x, _ in tested.values() for image in x] == [(x[6] + 1).tolist()]
    said = capsys.readouterr().err
    assert "2 images are blank" in said and "2 test rows are copies" in said
    assert "90% of the training samples are '0'" in said


@pytest.mark.parametrize("seed", range(5))
def test_a_stratified_split_gives_each_class_its_share(tmp_path, seed):
    y = np.random.default_rng(seed).permutation(np.repeat(range(3), [80, 15, 5]))
    source = as_npz(tmp_path, np.arange(100.0)[:, None], y)
    out = convert(source, tmp_path, stratify=True, tf=0.8, spltseed=seed)
    assert np.bincount(arrays(out, "test")["u"][1]).tolist() == [16, 3, 1]
    assert in_order(out)[1].tolist() == y.tolist()


def test_another_sites_texts_take_the_first_ones_vocabulary(tmp_path):
    texts = {"u": (["good good film", "a bad film", "good film"], ["up", "down", "up"])}
    first = convert(write_leaf(tmp_path / "a.json", texts), tmp_path)
    theirs = write_leaf(tmp_path / "b.json", {"v": (["odd film"] * 2, ["up"] * 2)})
    x, y, schema = in_order(convert(theirs, tmp_path, like=str(first)))
    assert schema == Dataset.open(first).schema and schema.class_names[y[0]] == "up"
    assert [schema.vocabulary[token] for token in x[0, :3]] == ["<unknown>", "film", "<pad>"]
