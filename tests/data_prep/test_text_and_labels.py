"""Preparing free text, several labels, masks and named arrays."""

import csv
import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import fedpace
from fedpace.common.data.agreement import outline, union
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import SPLITS
from fedpace.common.data.views import DatasetView, View
from fedpace.common.errors import InputError
from fedpace.data_prep.subset import write_subset
from tests.support.helpers import real_data
from tests.support.labelled import WARDS, outcomes, reviews, squares, wards


@pytest.fixture
def prepare(tmp_path_factory):
    def run(source, **options):
        data = fedpace.prepare(source, tmp_path_factory.mktemp("data"), **options)
        return Dataset.open(data.path)

    return run


def in_source_order(dataset, read=lambda data, user, split: data.stored(user, split).y):
    everyone = np.arange(len(dataset.users))
    rows = np.concatenate([dataset.annotations(split, everyone)["row"] for split in SPLITS])
    found = [item for split in SPLITS for u in dataset.users for item in read(dataset, u, split)]
    return [found[index] for index in rows.argsort()]


def texts_of(dataset, user, split):
    return dataset.texts(user, split)["text"]


@pytest.mark.parametrize("layout", ["users", "packed"])
def test_text_is_stored_as_it_is(prepare, tmp_path, layout):
    source = reviews()
    source["text"][:7] = "NA", "", 'a,  "b"\nc', "1,5", "=1+1", "天气好", "x" * 100_000
    with (file := tmp_path / "reviews.csv").open("w", newline="", encoding="utf-8") as out:
        csv.writer(out).writerows([source, *zip(*source.values(), strict=True)])
    dataset = prepare(file, text_column="text", layout=layout)
    assert in_source_order(dataset, texts_of) == source["text"]
    assert dataset.schema.default_model == "bag-of-words"
    # One long text does not make the others longer.
    assert sum(file.stat().st_size for file in Path(dataset.name).glob("*.h5")) < 500_000
    write_subset(dataset, ["u1"], tmp_path / "one")
    assert texts_of(Dataset.open(tmp_path / "one"), "u1", "train") == texts_of(
        dataset, "u1", "train"
    )


def test_a_changed_text_is_noticed(prepare, tmp_path):
    folder = shutil.copytree(prepare(reviews()).name, tmp_path / "changed")
    with h5py.File(folder / "train.h5", "r+") as file:
        file["annotations/text:0"][0] += 1
    with pytest.raises(InputError, match="texts of 'u0' have changed"):
        Dataset.open(folder).texts("u0", "train")


def test_text_beside_other_features_must_be_named_and_is_not_scaled(prepare):
    source = reviews() | {"price": np.arange(120) * 7 % 13 + 0.5}
    with pytest.raises(InputError, match="--text-column text if it is for the model"):
        prepare(source)
    schema = prepare(source, text_column="text").schema
    assert (schema.scaling.mean[:2], schema.fill[:2]) == ((0, 0), (0, 0))
    assert schema.scaling.mean[2] == pytest.approx(6.5, abs=0.5)


def test_copies_of_a_long_text_stay_on_one_side(prepare):
    source = reviews(60, users=1)
    source["text"] = [f"{text} and then a good deal more was said of it" for text in source["text"]]
    dataset = prepare({name: values * 2 for name, values in source.items()}, text_column="text")
    train, test = ({*texts_of(dataset, "u0", split)} for split in SPLITS)
    assert test and not train & test


def test_several_yes_no_columns(prepare):
    source = outcomes()
    words = [{1: "Yes", 0: "no"}.get(value, "") for value in source["cough"]]
    dataset = prepare(
        source | {"cough": words}, label_column=["fever", "cough"], skip_columns="stay,cost"
    )
    assert (dataset.schema.labels, dataset.schema.feature_names) == (("fever", "cough"), ["a", "b"])
    expected = np.nan_to_num(np.c_[source["fever"], source["cough"]], nan=-1)
    assert np.array_equal(in_source_order(dataset), expected)
    with pytest.raises(InputError, match=r"the label 'stay'.*neither yes nor no"):
        prepare(source, label_column=["fever", "stay"])


def test_each_number_is_scaled_by_its_own_known_values(prepare):
    options = {"task": "regression", "skip_columns": "fever,cough"}
    dataset = prepare(outcomes(), label_column=["stay", "cost"], **options)
    y = np.concatenate([dataset.stored(user, "train").y for user in dataset.users]).astype(float)
    assert dataset.schema.target_scaling.mean == pytest.approx(np.nanmean(y, axis=0))
    assert dataset.schema.target_scaling.std == pytest.approx(np.nanstd(y, axis=0))


def ward_rows(source):
    """Return the labels as they are stored: the ward one-hot, the stay, then no and yes."""
    ward = np.where(source["ward"] == "", np.nan, [source["ward"] == w for w in WARD_NAMES]).T
    return np.c_[ward, source["stay"], 1 - source["fever"], source["fever"]].astype(np.float32)


WARD_NAMES = "east", "north", "west"


def test_classes_beside_a_number(prepare):
    dataset = prepare(source := wards(), **WARDS)
    assert [t.categories for t in dataset.schema.targets] == [WARD_NAMES, (), ("no", "yes")]
    np.testing.assert_array_equal(in_source_order(dataset), ward_rows(source))
    assert np.flatnonzero(dataset.schema.target_scaling.mean).tolist() == [3]
    with pytest.raises(InputError, match="--task multitask"):
        prepare(source, label_column=WARDS["label_column"])
    codes = source | {"ward": np.arange(120) % 3 + 1}
    assert prepare(codes, **WARDS).schema.targets[0].categories == ()
    coded = prepare(codes, category_columns="ward", **WARDS).schema
    assert coded.targets[0].categories == ("1", "2", "3")


def test_labels_by_name_in_arrays(prepare):
    source = wards()
    labels = {"a_ward": source["ward"], "b_stay": source["stay"], "c_fever": source["fever"]}
    dataset = prepare((np.c_[source["a"], source["b"]], labels), users=2)
    np.testing.assert_array_equal(in_source_order(dataset), ward_rows(source))


@pytest.mark.parametrize("gap", [None, np.nan, "NA"])
def test_a_gap_in_a_list_is_missing_and_minus_one_is_a_class(prepare, gap):
    labels = {"mood": np.arange(60) % 3 - 1, "risk": ["low", "high", gap] * 20}
    labels["stay"] = [None, 1.5, 2.5] * 20
    dataset = prepare((np.arange(60)[:, None] * 0.37, labels), users=2)
    found = [target.categories for target in dataset.schema.targets]
    assert found == [("-1", "0", "1"), ("high", "low"), ()]
    assert np.isnan(in_source_order(dataset)).sum(axis=0).tolist() == [0, 0, 0, 20, 20, 20]


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize("gap", ["nan", "NA", "?"])
def test_a_word_for_a_missing_label_is_a_class_only_if_listed(prepare, tmp_path, gap, as_json):
    def source(*names):
        x, y = np.random.default_rng(0).normal(size=(60, 2)), np.array(names * 20)
        leaf = {"users": ["a"], "user_data": {"a": {"x": x.tolist(), "y": y.tolist()}}}
        (path := tmp_path / "leaf.json").write_text(json.dumps(leaf | {"num_samples": [60]}))
        return path if as_json else (x, y, ["a"] * 60)

    for classes in (("low", "high"), ("0", "1")):
        with pytest.raises(InputError, match=f"'{re.escape(gap)}' stands for a missing value"):
            prepare(source(*classes, gap))
        listed = prepare(source(*classes, gap), labels=[*classes, gap])
        assert listed.schema.class_names == (*classes, gap)
    assert prepare(source("EU", "NA", "AS")).schema.class_names == ("AS", "EU", "NA")


@pytest.mark.parametrize(
    ("cells", "message"), [(["$1,400", "$90"], "is not a number"), (["", ""], "always missing")]
)
def test_a_label_that_is_neither_class_nor_number_is_refused(prepare, cells, message):
    with pytest.raises(InputError, match=message):
        prepare(wards() | {"stay": cells * 60}, **WARDS)


def test_a_site_that_lacks_a_class_has_the_others_places(prepare):
    source = wards()
    part = {name: np.array(values)[source["ward"] != "east"] for name, values in source.items()}
    whole, own = prepare(source, **WARDS), prepare(part, **WARDS)
    agreed = union({"own": outline(own.schema), "whole": outline(whole.schema)})
    for dataset in (DatasetView(own, View(agreed=agreed)), prepare(part, like=whole.name)):
        found = in_source_order(dataset)
        order = [dataset.schema.labels.index(name) for name in whole.schema.labels]
        np.testing.assert_array_equal(np.array(found)[:, order], ward_rows(part))
    with pytest.raises(InputError, match="'east', which is not among"):
        prepare(source, like=own.name)


def test_text_and_several_labels_are_partitioned_again(prepare):
    source = wards() | {"text": reviews()["text"]}
    again = prepare(prepare(source, text_column="text", **WARDS).name, users=5)
    assert len(again.users) == 5 and in_source_order(again, texts_of) == source["text"]
    np.testing.assert_array_equal(in_source_order(again), ward_rows(source))


LISTS = [["a"], ["b"], ["a", "c"], ["c"], [], ["a", "b", "c"]] * 10


@pytest.mark.parametrize(
    "form", [list, str, ",".join, "; ".join, "|".join, lambda c: str(np.array(c))]
)
def test_a_column_that_lists_labels(prepare, form):
    dataset = prepare({"size": np.arange(60) * 0.37 % 1, "label": list(map(form, LISTS))}, users=2)
    assert (dataset.schema.task, dataset.schema.labels) == ("multilabel", ("a", "b", "c"))
    assert np.array_equal(in_source_order(dataset), [[n in cell for n in "abc"] for cell in LISTS])


@pytest.mark.parametrize(
    "names", [["Smith, J", "Jones, K", "Other"], ["1", "1,5", "2", "5", "2,5"]]
)
def test_a_class_with_a_comma_stays_one_class(prepare, names):
    source = {"size": np.arange(60) * 0.37 % 1, "label": (names * 20)[:60]}
    assert prepare(source, users=2).schema.classes == len(names)


def test_goemotions(prepare):
    folder = real_data("goemotions")
    names = (folder / "emotions.txt").read_text().split()
    dataset = prepare(folder / "dev.tsv", text_column=1, label_column=2, labels=names, users=5)
    with (folder / "dev.tsv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    assert dataset.schema.labels == tuple(names)
    found = [",".join(map(str, np.flatnonzero(y))) for y in in_source_order(dataset)]
    assert found == [row[1] for row in rows]
    assert in_source_order(dataset, lambda d, u, s: d.texts(u, s)["1"]) == [
        row[0].strip() for row in rows
    ]


def test_sites_agree_on_their_labels(prepare):
    sizes = {"size": np.arange(60) * 0.37 % 1}
    first, second = (
        prepare(sizes | {"label": [cell, cell[:1]] * 30}, users=2)
        for cell in (["b", "c"], ["a", "b"])
    )
    agreed = union({"first": outline(first.schema), "second": outline(second.schema)})
    assert agreed.labels == ("a", "b", "c")
    view = DatasetView(first, View(agreed=agreed))
    assert {tuple(y) for y in view.stored(view.users[0], "train").y} == {(0, 1, 1), (0, 1, 0)}


@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        lambda m: m * 255,
        lambda m: m[..., None],
        lambda m: m[:, None],
        lambda m: np.eye(2)[m],
    ],
)
def test_masks_as_arrays(prepare, form):
    images, masks = squares()
    dataset = prepare((images, form(masks)), users=2)
    assert (dataset.schema.task, dataset.schema.classes) == ("segmentation", 2)
    assert np.array_equal(in_source_order(dataset), masks)


def test_255_beside_other_classes_is_no_class(prepare):
    images, masks = squares()
    masks[:, 0] = 255
    found = in_source_order(prepare((images, masks), users=2))
    assert np.array_equal(found, np.where(masks == 255, -1, masks.astype(int)))


def test_a_tag_for_each_token(prepare):
    x = np.random.default_rng(0).integers(1, 50, (40, 8)) * (
        np.arange(8) < np.arange(40)[:, None] % 6 + 3
    )
    dataset = prepare((x, np.where(x == 0, -100, x % 3)), users=2)
    assert (dataset.schema.task, dataset.schema.id_ranges[0]) == ("segmentation", 50)
    assert np.array_equal(in_source_order(dataset), np.where(x == 0, -1, x % 3))


@pytest.mark.parametrize(
    ("picture", "mask", "users"),
    [
        ("images/{n}.png", "masks/{n}.png", None),
        ("{n}.png", "{n}_mask.png", None),
        ("{site}/{split}/images/{n}.png", "{site}/{split}/labels/{n}.png", ["a", "b"]),
        ("images/{split}/{n}.png", "annotations/{split}/{n}.png", None),
        ("{split}_images/{n}.png", "{split}_masks/{n}_mask.png", None),
    ],
)
@pytest.mark.parametrize("colour", [255, (200, 0, 0)])
def test_masks_in_folders(prepare, tmp_path, picture, mask, users, colour):
    images, masks = squares()
    for n, pair in enumerate(
        zip(images, np.multiply.outer(masks, colour).astype(np.uint8), strict=True)
    ):
        for form, pixels in zip((picture, mask), pair, strict=True):
            file = tmp_path / form.format(n=n, site="ab"[n % 2], split=SPLITS[n % 3 == 0])
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(file)
    dataset = prepare(tmp_path)
    assert dataset.schema.labels == (("0", "255") if colour == 255 else ("#000000", "#c80000"))
    assert not users or dataset.users == users
    found = [dataset.stored(user, split) for split in SPLITS for user in dataset.users]
    expected = {image.tobytes(): mask.tolist() for image, mask in zip(images, masks, strict=True)}
    assert {
        x.tobytes(): y.tolist() for pair in found for x, y in zip(*pair, strict=True)
    } == expected
    if "split" in picture:
        assert sum(len(dataset.stored(user, "test").y) for user in dataset.users) == 8
    (tmp_path / mask.format(n=1, site="b", split="train")).unlink()
    with pytest.raises(InputError, match=r"1\.png has no mask"):
        prepare(tmp_path)


def test_named_arrays(prepare):
    images, _ = squares()
    inputs = {"scan": images, "item_id": np.arange(24) % 7, "age": 40.5 + np.arange(24) * 5 % 11}
    dataset = prepare((inputs, np.arange(24) % 2), users=2)
    spans = {column.name: span for column, span in dataset.schema.spans}
    x = np.array(in_source_order(dataset, lambda data, user, split: data.stored(user, split).x))
    assert np.allclose(x[:, spans["scan"]], images.reshape(24, -1) / 255)
    assert x[:, spans["item_id"]].ravel().tolist() == inputs["item_id"].tolist()
    assert abs(x[:, spans["age"]].mean()) < 0.3
