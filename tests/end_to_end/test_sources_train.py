"""Each source, from its input files to a model that has learnt."""

import re
import zipfile

import numpy as np
import pytest

from fedpace.common.data.schema import Schema
from tests.data_prep import files
from tests.support.helpers import built, command, real_data, record, table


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
    for index in range(200):
        pixels = rng.integers(100, size=(8, 8, 3), dtype=np.uint8)
        pixels[..., index % 2] += 150
        files.write(folder / f"{['red', 'green'][index % 2]}/{index}.png", files.encoded(pixels))
    return [folder]


def mnist(_):
    return [real_data("mnist"), "--resplit", "-s", "iid", "--sf", 0.02]


def leaf_synthetic(_):
    return ["leaf-synthetic", "--users", 30, "-t", "user"]


def shakespeare(name, *flags):
    return lambda _: [real_data(name), "--resplit", "-s", "niid", *flags]


# The arguments of `prepare`, the learning rate, and an accuracy that chance cannot reach.
# A few steps are too few for that on 62 or 80 classes, so there the loss must fall.
ON_KERAS = {
    "leaf-femnist": (lambda _: [real_data("leaf-femnist")], 0.1, None),
    "celeba": (celeba, 0.1, 0.9),
    "leaf-shakespeare": (shakespeare("leaf-shakespeare", "--sf", 0.04), 0.8, None),
    "tff-shakespeare": (shakespeare("tff-shakespeare", "--sf", 0.002, "--tf", 0.85), 0.8, None),
    "sent140": (lambda folder: [files.write_sent140(folder / "all_data.json")], 2, 0.9),
    "csv": (csv, 0.1, 0.85),
    "images": (images, 0.1, 0.9),
}
# These default to a model that trains above, on samples of the same kind. So it is enough that they
# name that model, and that NumPy's linear model learns from them.
ON_NUMPY = {
    "nist": (nist, 0.01, None, "cnn"),
    "idx": (mnist, 0.1, 0.4, "cnn"),
    "synthetic-iid": (lambda _: ["synthetic-iid"], 0.5, None, "softmax"),
    "leaf-synthetic": (leaf_synthetic, 0.01, None, "softmax"),
    "npz": (npz, 0.1, 0.85, "softmax"),
}


def prepare(folder, arguments):
    (folder / "in").mkdir()
    command("prepare", *arguments(folder / "in"), "-o", folder / "data")
    return folder / "data"


def settings(data, lr, steps=12):
    train = {"lr": lr, "steps": steps, "batch_size": 10, "clients_per_round": 1}
    return {"data.path": str(data), "rounds": 3} | {f"train.{k}": v for k, v in train.items()}


def assert_learnt(run, accuracy=None):
    rounds = table(run, "rounds")
    assert float(rounds[-1]["test_loss"]) < float(rounds[0]["test_loss"])
    assert accuracy is None or float(rounds[-1]["test_accuracy"]) >= accuracy


@pytest.mark.parametrize("name", ON_KERAS)
def test_the_default_model_learns(tmp_path, name):
    arguments, lr, accuracy = ON_KERAS[name]
    keys = settings(prepare(tmp_path, arguments), lr, 3 if "shakespeare" in name else 12)
    command("run", *(f"{key}={value}" for key, value in keys.items()), "-o", tmp_path / "run")
    assert_learnt(tmp_path / "run", accuracy)


@pytest.mark.parametrize("name", ON_NUMPY)
def test_other_sources_can_be_learnt(quick, tmp_path, name):
    arguments, lr, accuracy, model = ON_NUMPY[name]
    run = quick(settings(prepare(tmp_path, arguments), lr))
    assert record(run)["config"]["model"]["name"] == model
    assert_learnt(run, accuracy)


def test_tff_files_train_with_no_conversion(train, tmp_path):
    assert_learnt(train(settings(files.write_tff(tmp_path / "tff", files.writers()), 0.1)))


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
