"""Each source, from its input files through `fedpace run` with its default model."""

import re
import zipfile

import numpy as np
import pytest

from fedpace.common.data.schema import Schema
from tests.data_prep import files
from tests.support.helpers import built, command, real_data, table


def nist(folder):
    files.write_nist(folder, {u: (x[::3], y[::3]) for u, (x, y) in files.writers().items()})
    return [folder]


def celeba(folder):
    files.write_celeba(folder, each=20)
    return [folder, "--tf", 0.7]


def blobs():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=600)
    return rng.normal(3 * np.eye(3)[y]), y


def npz(folder):
    x, y = blobs()
    np.savez(folder / "blobs.npz", x=x, y=y, user=np.arange(len(y)) % 6)
    return [folder / "blobs.npz"]


def csv(folder):
    rows = [f"{a};{b};{c};{'xyz'[y]}" for (a, b, c), y in zip(*blobs(), strict=True)]
    return [files.write(folder / "blobs.csv", "\n".join(["a;b;c;label", *rows]))]


def images(folder):
    rng = np.random.default_rng(0)
    for number in range(200):
        pixels = rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., number % 2] += 150
        files.write(folder / f"{['red', 'green'][number % 2]}/{number}.png", files.encoded(pixels))
    return [folder]


def shakespeare(name, *flags):
    return lambda _: [real_data(name), "--resplit", "-s", "niid", *flags]


# The arguments of `prepare`, the learning rate, and an accuracy that guessing cannot reach.
# A few steps are too few for that on 62 or 80 classes, so there the loss must fall.
SOURCES = {
    "leaf-femnist": (lambda _: [real_data("leaf-femnist")], 0.1, None),
    "nist": (nist, 0.1, None),
    "celeba": (celeba, 0.1, 0.9),
    "leaf-shakespeare": (shakespeare("leaf-shakespeare", "--sf", 0.04), 0.8, None),
    "tff-shakespeare": (shakespeare("tff-shakespeare", "--sf", 0.002, "--tf", 0.85), 0.8, None),
    "sent140": (lambda folder: [files.write_sent140(folder / "all_data.json")], 2, 0.9),
    "synthetic-iid": (lambda _: ["synthetic-iid"], 0.5, None),
    "leaf-synthetic": (lambda _: ["leaf-synthetic", "--users", 30, "-t", "user"], 0.01, None),
    "idx": (lambda _: [real_data("mnist"), "--resplit", "-s", "iid", "--sf", 0.02], 0.1, 0.4),
    "npz": (npz, 0.1, 0.85),
    "csv": (csv, 0.1, 0.85),
    "images": (images, 0.1, 0.9),
}


def train(data, run, lr, steps=12):
    settings = [f"train.lr={lr}", f"train.steps={steps}", "train.batch_size=10", "rounds=3"]
    command("run", f"data.path={data}", *settings, "train.clients_per_round=1", "-o", run)
    rounds = table(run, "rounds")
    assert float(rounds[-1]["test_loss"]) < float(rounds[0]["test_loss"])
    return float(rounds[-1]["test_accuracy"])


@pytest.mark.parametrize("name", SOURCES)
def test_the_default_model_learns(tmp_path, name):
    arguments, lr, accuracy = SOURCES[name]
    (tmp_path / "in").mkdir()
    command("prepare", *arguments(tmp_path / "in"), "-o", tmp_path / "data")
    reached = train(tmp_path / "data", tmp_path / "run", lr, 3 if "shakespeare" in name else 12)
    assert accuracy is None or reached >= accuracy


def test_tff_files_train_with_no_conversion(tmp_path):
    train(files.write_tff(tmp_path / "tff", files.writers()), tmp_path / "run", 0.1)


@pytest.mark.parametrize(
    ("name", "kind", "shape", "classes", "size"),
    [
        ("celeba-cnn", "image", (84, 84, 3), 2, 31_202),
        ("char-lstm", "text", (80,), 80, 817_872),
        ("bag-of-words", "text", (25,), 2, 80 * 32 + 32 * 2 + 2),
    ],
)
def test_the_models_have_leafs_sizes_and_load_in_plain_keras(
    tmp_path, name, kind, shape, classes, size
):
    vocabulary = map(str, range(80))
    schema = Schema(
        kind=kind, shape=shape, classes=classes, default_model=name, vocabulary=vocabulary
    )
    built(name, schema, 0).save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        modules = re.findall(r'"module": "(\w+)', archive.read("config.json").decode())
    assert set(modules) == {"keras"}
    import keras

    model = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    assert sum(weight.numpy().size for weight in model.trainable_weights) == size
