"""Writing sources as their makers do, and reading datasets back with plain h5py."""

import io
import json
import tempfile
import zipfile
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import SPLITS, digest_of
from fedpace.common.errors import InputError
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.prepare import prepare
from tests.support.helpers import real_data


def convert(source, tmp_path, **options):
    out = Path(tempfile.mkdtemp(dir=tmp_path)) / "data set"
    prepare(source, out, PrepareOptions(**options))
    return out


def refusal(source, tmp_path, **options):
    """The message, having checked that it is short and that nothing was left behind."""
    with pytest.raises(InputError) as caught:
        prepare(source, tmp_path / "refused/data", PrepareOptions(**options))
    assert not (tmp_path / "refused").exists()
    assert str(caught.value).count("\n") <= 1
    return str(caught.value)


def arrays(folder, split):
    """{user: (x, y)}"""
    with h5py.File(folder / f"{split}.h5") as file:
        examples = file["examples"]
        users = list(examples)
        (feature,) = {*examples[users[0]]} - {"label"} if users else [None]
        return {
            unquote(user): tuple(_array(examples, f"{user}/{name}") for name in (feature, "label"))
            for user in users
        }


def _array(group, path):
    """h5py's low-level calls take a third of the time of `group[path][()]`."""
    stored = h5py.h5d.open(group.id, path.encode())
    array = np.empty(stored.shape, stored.dtype)
    stored.read(h5py.h5s.ALL, h5py.h5s.ALL, array)
    return array


def from_table(columns, tmp_path, **options):
    """A dataset from a CSV file of those columns."""
    path = Path(tempfile.mkdtemp(dir=tmp_path)) / "table.csv"
    pd.DataFrame(columns).to_csv(path, index=False)
    return convert(path, tmp_path, **options)


def source_rows(folder, split):
    """{user: the places of its samples in the source, from 0}, for a dataset with annotations."""
    with h5py.File(folder / f"{split}.h5", locking=False) as file:
        rows, sizes = file["annotations/row"][()] - 1, file["annotations/sizes"][()]
    parts = np.split(rows, sizes.cumsum()[:-1])
    return dict(zip(Dataset.open(folder).users, parts, strict=True))


def sides(folder):
    """The places in the source of the training samples, and of the test samples."""
    return [np.sort(np.concatenate([*source_rows(folder, split).values()])) for split in SPLITS]


def sizes(folder):
    return [sum(len(y) for _, y in arrays(folder, split).values()) for split in SPLITS]


def table_features(columns, tmp_path, **options):
    """The features of a table. It goes to one user, since each user takes time to write."""
    return feature_names(from_table(columns, tmp_path, users=1, **options))


def feature_names(folder):
    return Dataset.open(folder).schema.feature_names


def digest(dataset, user):
    """Of both splits, with their sizes."""
    return digest_of(dataset.checked(user, split) for split in SPLITS)


def content(folder):
    return [
        {user: (x.tolist(), y.tolist()) for user, (x, y) in arrays(folder, split).items()}
        for split in ("train", "test")
    ]


def raw_content(folder):
    """As `content`, but as bytes, which are far quicker to compare for images."""
    return [
        {user: [(a.dtype, a.shape, a.tobytes()) for a in pair] for user, pair in found.items()}
        for found in (arrays(folder, split) for split in SPLITS)
    ]


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def leaf(users):
    """A shard from {user: (x, y)}."""
    return {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }


def write_leaf(path, users):
    return write(path, json.dumps(leaf(users)))


def read_leaf(folder):
    shards = (json.loads(path.read_text())["user_data"] for path in sorted(folder.iterdir()))
    return {user: data for shard in shards for user, data in shard.items()}


def encoded(pixels, kind="PNG", **settings):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **settings)
    return file.getvalue()


def write_zip(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


@cache
def writers():
    """{writer: (uint8 images, labels)} for ten real FEMNIST writers, without duplicates."""
    users = read_leaf(real_data("leaf-femnist") / "train")
    found = {}
    for user, data in users.items():
        x = np.rint(np.reshape(data["x"], (-1, 28, 28)) * 255).astype(np.uint8)
        rows = np.sort(np.unique(x, axis=0, return_index=True)[1])
        found[user] = x[rows], np.array(data["y"])[rows]
    return found


def write_nist(folder, users):
    """NIST's two zips, with 128x128 images that are named differently in each."""
    codes = [*range(0x30, 0x3A), *range(0x41, 0x5B), *range(0x61, 0x7B)]
    by_class, by_write = {}, {"__MACOSX/by_write/hsf_0/f/c/._0.png": b"litter"}
    for user, (x, y) in users.items():
        for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
            png = encoded(np.asarray(Image.fromarray(pixels).resize((128, 128)).convert("RGB")))
            by_write[f"by_write/hsf_0/{user}/c{user[1:]}/c_{index:05d}.png"] = png
            by_class[f"by_class/{codes[label]:x}/hsf_0/hsf_0_{len(by_class):05d}.png"] = png
            by_class[f"by_class/30/train_30/train_{len(by_class):05d}.png"] = png
    write_zip(folder / "by_class.zip", by_class)
    write_zip(folder / "by_write.zip", by_write)
    return by_write


def write_tff(folder, users):
    """As TFF wrote FEMNIST: float32, no attributes, its own file names."""
    folder.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        with h5py.File(folder / f"fed_emnist_{split}.h5", "w") as file:
            for user, (x, y) in users.items():
                rows = (np.arange(len(y)) % 8 == 0) == (split == "test")
                file[f"examples/{user}/pixels"] = (x[rows] / 255).astype(np.float32)
                file[f"examples/{user}/label"] = y[rows].astype(np.int32)
    return folder


def write_celeba(folder, people=6, each=10):
    """Generated faces in CelebA's layout: a smile is a bright band. Gives {image: smiles}."""
    rng = np.random.default_rng(0)
    smiles = {f"{n + 1:06d}.jpg": bool(rng.integers(2)) for n in range(people * each + 2)}
    identities, attributes = [], []
    for number, (name, smiling) in enumerate(smiles.items()):
        face = np.full((218, 178, 3), rng.integers(40, 100, 3), np.uint8)
        face[140:180, 40:140] = 250 if smiling else 0
        write(folder / "img_align_celeba" / name, encoded(face, "JPEG"))
        identities.append(f"{name} {100 + number % people if number < people * each else 7}")
        attributes.append(f"{name} {-1 if smiling else 1:2} {1 if smiling else -1:2}")
    write(folder / "identity_CelebA.txt", "\r\n".join(identities) + "\r\n")
    lines = [str(len(smiles)), "Frowning Smiling ", *reversed(attributes)]
    write(folder / "list_attr_celeba.txt", "\r\n".join(lines) + "\r\n")
    return smiles


def write_sent140(path, users=20, each=20):
    """Generated tweets in Sent140's layout, in which one word gives the mood."""
    rng = np.random.default_rng(0)
    filler, moods = ["the", "bus", "today", "my", "cat", "is"], ["awful", "lovely"]
    data = {}
    for user in (f"@user{n}" for n in range(users)):
        y = rng.integers(2, size=each).tolist()
        texts = (" ".join(rng.permutation([*rng.choice(filler, 4), moods[mood]])) for mood in y)
        data[user] = (
            [["1", "Mon Apr 06 2009", "NO_QUERY", user, text, "training"] for text in texts],
            y,
        )
    return write_leaf(path, data)
