"""One table or set of images, in each format that holds it."""

import numpy as np
import pandas as pd
import pytest

from fedpace.common.data.dataset import Dataset
from tests.data_prep.files import arrays, content, convert, encoded, refusal, write, write_zip

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "user": np.repeat(["zoë", "björn"], 20),
        "größe": RNG.normal(size=40).round(3),
        "place": RNG.choice(["café", "école", "home"], 40),
        "smoker": RNG.random(40) < 0.5,
        "label": RNG.choice(["ill", "well"], 40),
    }
)
CSV = FRAME.to_csv(index=False)


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as file:
        for name, rows in sheets.items():
            rows.to_excel(file, sheet_name=name, index=False)


WRITERS = {
    "t.xlsx": lambda path: workbook(path, data=FRAME, empty=pd.DataFrame()),
    "merged.xlsx": lambda path: FRAME.set_index(["user", "größe"]).to_excel(path),
    "t.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "t.zip": lambda path: write_zip(path, {"export/t.csv": CSV, "__MACOSX/export/._t.csv": "?"}),
    "parquet.zip": lambda path: write_zip(path, {"t.parquet": FRAME.to_parquet()}),
    "windows.csv": lambda path: FRAME.to_csv(path, index=False, encoding="cp1252", sep=";"),
    "unicode.txt": lambda path: FRAME.to_csv(path, index=False, encoding="utf-16", sep="\t"),
    "joined.csv": lambda path: write(path, "".join(g.to_csv(index=False) for g in halves())),
}


def halves():
    return FRAME[:20], FRAME[20:]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    return convert(write(folder / "plain.csv", CSV), folder)


def assert_same(folder, other):
    assert content(folder) == content(other)
    assert Dataset.open(folder).schema == Dataset.open(other).schema


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_what_the_csv_gives(tmp_path, plain, name):
    WRITERS[name](tmp_path / name)
    assert_same(convert(tmp_path / name, tmp_path), plain)
    assert "place=café" in Dataset.open(plain).schema.feature_names


def test_an_encoding_can_be_named(tmp_path, plain):
    source = write(tmp_path / "mac.csv", CSV.encode("mac_roman"))
    assert_same(convert(source, tmp_path, encoding="mac_roman"), plain)
    assert "--encoding" in refusal(source, tmp_path, encoding="utf-8")


def test_sheets(tmp_path, plain):
    workbook(tmp_path / "two.xlsx", old=FRAME[:30], new=FRAME)
    assert "--sheet" in refusal(tmp_path / "two.xlsx", tmp_path)
    assert_same(convert(tmp_path / "two.xlsx", tmp_path, sheet="new"), plain)
    workbook(tmp_path / "split.xlsx", Train=FRAME[:35], Test=FRAME[35:])
    assert len(arrays(convert(tmp_path / "split.xlsx", tmp_path), "test")["björn"][1]) == 5


@pytest.mark.parametrize("name", ["t.xlsx", "t.jsonl", "t.zip"])
def test_a_file_that_was_cut_short_is_named(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    assert name in refusal(write(path, path.read_bytes()[:-30]), tmp_path)


@pytest.mark.parametrize("cell", ["inf", "-Infinity"])
def test_an_infinite_cell_is_a_gap(tmp_path, cell):
    first = f",{FRAME['größe'][0]},"
    gap, odd = (write(tmp_path / f"{len(c)}.csv", CSV.replace(first, f",{c},")) for c in ("", cell))
    assert_same(convert(odd, tmp_path), convert(gap, tmp_path))


@pytest.mark.parametrize("wrapped", [bytes, lambda data: {"bytes": data, "path": "a.png"}])
def test_images_in_parquet(tmp_path, wrapped):
    pixels = RNG.integers(256, size=(40, 5, 6, 3), dtype=np.uint8)
    images = [wrapped(encoded(image)) for image in pixels]
    FRAME[["user", "label"]].assign(image=images).to_parquet(tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", x=pixels, y=list(FRAME["label"]), user=list(FRAME["user"]))
    assert content(convert(tmp_path / "a.parquet", tmp_path)) == content(
        convert(tmp_path / "a.npz", tmp_path)
    )


@pytest.mark.parametrize(
    ("shape", "stored"), [((8, 8, 8), (8, 8, 8, 1)), ((8, 8, 8, 1),) * 2, ((2, 3, 4, 5, 6),) * 2]
)
def test_arrays_of_any_shape(tmp_path, shape, stored):
    x = RNG.random((10, *shape), np.float32)
    np.savez(tmp_path / "a.npz", x_train=x[:8], y_train=[0, 1] * 4, x_test=x[8:], y_test=[0, 1])
    dataset = Dataset.open(convert(tmp_path / "a.npz", tmp_path, users=1))
    found, labels = dataset.read("0", "test")
    assert np.array_equal(found, x[8 + labels].reshape(2, *stored))


def test_tokens_are_never_scaled(tmp_path):
    tokens = RNG.integers(1, 500, size=(40, 12)) * (np.arange(12) < RNG.integers(4, 13, (40, 1)))
    np.savez(tmp_path / "a.npz", x=tokens, y=np.arange(40) % 2)
    ((x, _),) = arrays(convert(tmp_path / "a.npz", tmp_path, users=1), "train").values()
    assert {tuple(row) for row in x} < {tuple(row) for row in tokens}
