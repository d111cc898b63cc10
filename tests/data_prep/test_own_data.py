"""CSV, .npz, idx files and folders of images."""

import gzip

import numpy as np
import pytest
from PIL import Image

from fedpace.common.data.dataset import Dataset
from tests.data_prep.files import arrays, content, convert, encoded, refusal, write, write_zip
from tests.support.helpers import real_data

TABLE = "user,a,b,label\nzoë,1.5,2000,cat\nb/o,-3,0.25,dog\nzoë,5,6,dog\n"
ROWS = {"zoë": ([[1.5, 2000], [5, 6]], [0, 1]), "b/o": ([[-3, 0.25]], [1])}
HALVED = {"t": "user", "tf": 0.5, "scale": "none"}


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace(",", ";"),
        TABLE.replace(",", ";").replace(".", ",").replace("2000", "2.000,0"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , ").replace("label", "Label"),
        TABLE.replace("\n", ",\n\n,,,,\n"),
        TABLE.replace("2000", '"2,000"'),
        TABLE.replace("ë", "e\u0308", 1),
        "My export\n\n" + TABLE,
        "sep=;\n" + TABLE.replace(",", ";"),
        "," + TABLE.replace("\n", "\n7,", 3),
        TABLE.encode("cp1252"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace("dog\n", "dog\nuser,a,b,label\n", 1),
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    out = convert(write(tmp_path / "my table.csv", text), tmp_path, **HALVED)
    train, test = content(out)
    assert train | test == ROWS
    assert Dataset.open(out).schema.class_names == ("cat", "dog")


def test_labels_that_differ_only_in_case_are_one_class(tmp_path, capsys):
    out = convert(write(tmp_path / "t.csv", TABLE + "b/o,7,8,Dog\n"), tmp_path)
    assert Dataset.open(out).schema.class_names == ("cat", "dog")
    assert "look alike" in capsys.readouterr().err


def test_columns_can_be_named_and_skipped(tmp_path):
    source = write(tmp_path / "t.csv.gz", gzip.compress(b"id,who,v,y\nq,a,1,-1\nr,b,2,1\n"))
    options = {"label_column": "y", "user_column": "who", "skip_columns": ["id"]}
    train, test = content(convert(source, tmp_path, **HALVED, **options))
    assert train | test == {"a": ([[1]], [0]), "b": ([[2]], [1])}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.replace("label", "kind"), "--label-column"),
        (TABLE.replace("0.25", "1/4"), "line 3, column 'b': '1/4' is not a number"),
        (TABLE.replace("0.25", "1e300"), "line 3, column 'b': 1e+300 is too large"),
        (TABLE.replace("0.25,", ""), "line 3: the row has 3 cells"),
        (TABLE.replace("cat", "NA"), "line 2, the label: it is missing"),
        (TABLE + "Total,3.5,2006.25,3\n", "line 5 looks like a total"),
        (TABLE.replace("b/o", ""), "line 3: the user is missing"),
        ("a;label\n1,234;0\n2;1\n", "--decimal"),
        ("a,label\n" + "".join(f"1,{n}.5\n" for n in range(30)), "--task regression"),
        ("a,label\n", "no rows"),
    ],
)
def test_broken_or_ambiguous_tables(tmp_path, text, cause):
    message = refusal(write(tmp_path / "t.csv", text), tmp_path)
    assert "t.csv" in message
    assert cause in message


@pytest.mark.parametrize(("mark", "value"), [(",", 1.25), (".", 1250)])
def test_the_decimal_mark_can_be_given(tmp_path, mark, value):
    source = write(tmp_path / "t.csv", "user;a;label\nu;1,250;0\nu;1,250;1\n")
    assert content(convert(source, tmp_path, decimal=mark, scale="none"))[0]["u"][0] == [[value]]


def test_keras_style_npz_keeps_its_split(tmp_path):
    x, y = np.random.default_rng(0).integers(256, size=(9, 4, 5, 3)), np.arange(9)
    np.savez(tmp_path / "a.npz", x_train=x[:6], y_train=y[:6, None], x_test=x[6:], y_test=y[6:])
    out = convert(tmp_path / "a.npz", tmp_path, users=1)
    for split, rows in (("train", y[:6]), ("test", y[6:])):
        pixels, labels = arrays(out, split)["0"]
        assert (pixels.dtype, sorted(labels)) == (np.uint8, rows.tolist())
        assert np.array_equal(pixels, x[labels])


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"x": np.array([[1], [1, 2]], object), "y": [0, 1]}, "Python objects"),
        ({"x": [[1], [2]], "y": [0]}, "x has 2 samples and y has 1"),
        ({"x": [[1], [np.nan]], "y": [0, 1]}, "sample 1 has a NaN"),
        ({"data": [[1]]}, "it holds ['data']"),
    ],
)
def test_broken_npz(tmp_path, saved, cause):
    np.savez(tmp_path / "a.npz", **saved)
    assert cause in refusal(tmp_path / "a.npz", tmp_path)


def test_real_mnist(tmp_path):
    out = convert(real_data("mnist"), tmp_path, classes_per_user=2)
    test = arrays(out, "test")
    counts = np.bincount(np.concatenate([y for _, y in test.values()]))
    assert counts.tolist() == [980, 1135, 1032, 1010, 982, 892, 958, 1028, 974, 1009]
    raw = gzip.decompress((real_data("mnist") / "t10k-images-idx3-ubyte.gz").read_bytes())[16:]
    expected = sorted(raw[start : start + 784] for start in range(0, len(raw), 784))
    assert sorted(image.tobytes() for x, _ in test.values() for image in x) == expected
    assert len(test) == 100
    assert not Dataset.open(out).schema.light_background


def test_broken_idx_files(tmp_path):
    write(tmp_path / "in/train-images.idx3-ubyte", bytes([0, 0, 8, 3, *[0, 0, 0, 2] * 3, 1, 2]))
    assert "labels file is missing" in refusal(tmp_path / "in", tmp_path)
    write(tmp_path / "in/train-labels.idx1-ubyte", bytes([0, 0, 8, 1, 0, 0, 0, 2, 0, 1]))
    assert "idx3-ubyte: it was cut short" in refusal(tmp_path / "in", tmp_path)


def grey(level, size=(2, 3)):
    return encoded(np.full(size, level, np.uint8))


def test_a_folder_or_zip_of_images(tmp_path):
    members = {
        "pets/train/zoë/cat/1.png": grey(10),
        "pets/train/zoë/dog/2.PNG": grey(20),
        "pets/test/zoë/dog/1.png": grey(30),
        "pets/train/al/dog/1.png": grey(40),
        "pets/train/.DS_Store": b"litter",
        "__MACOSX/pets/train/al/dog/._1.png": b"litter",
    }
    for name, data in members.items():
        write(tmp_path / "in" / name, data)
    images = {level: [[level] * 3] * 2 for level in (10, 20, 30, 40)}
    for source in (tmp_path / "in", write_zip(tmp_path / "in.zip", members)):
        assert content(convert(source, tmp_path)) == [
            {"zoë": ([images[10], images[20]], [0, 1]), "al": ([images[40]], [1])},
            {"zoë": ([images[30]], [1])},
        ]


def test_images_are_read_as_they_are_shown(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 3  # Upside down.
    write(tmp_path / "in/0/a.png", encoded(np.uint8([[1, 2]]), exif=turned))
    write(tmp_path / "in/2/a.png", encoded(np.zeros((1, 2, 2), np.uint8)))
    write(tmp_path / "in/10/a.png", encoded(np.uint16([[0x8000, 0xFFFF]])))
    train, test = content(convert(tmp_path / "in", tmp_path, users=1))
    found = dict(zip(train["0"][1] + test["0"][1], train["0"][0] + test["0"][0], strict=True))
    assert found == {0: [[2, 1]], 1: [[255, 255]], 2: [[128, 255]]}


def test_images_of_other_sizes_or_damaged(tmp_path):
    for name, size in (("a/1", (2, 3)), ("a/2", (2, 3)), ("b/1", (5, 5))):
        write(tmp_path / f"in/{name}.png", grey(9, size))
    assert "--shape" in refusal(tmp_path / "in", tmp_path)
    assert Dataset.open(convert(tmp_path / "in", tmp_path, shape="4x6x3")).schema.shape == (4, 6, 3)
    write(tmp_path / "in/b/1.png", b"not a picture")
    assert "b/1.png: it is damaged" in refusal(tmp_path / "in", tmp_path, shape="4x4")
