"""A small dataset with awkward users, written with h5py alone, and settings that train on it."""

import json

import h5py
import numpy as np

from tests.support.helpers import DEVICE, ENGINE, ROOT

# Train and test samples: none, one, fewer than a batch, no test data, and a spreadsheet formula.
SIZES = {"empty": (0, 2), "one": (1, 1), "=few": (3, 0), "b": (12, 4), "c": (12, 5), "é": (41, 140)}


def model(function):
    return f"{ROOT / 'tests/fixtures/models.py'}:{function}"


def make_users(seed=0):
    rng = np.random.default_rng(seed)

    def samples(count):
        x = rng.uniform(0, 5, (count, 4)).astype(np.float32)
        return x, x[:, :3].argmax(axis=1).astype(np.int32)

    return {user: [samples(count) for count in counts] for user, counts in SIZES.items()}


USERS = make_users()


def write(folder, users=USERS, width=4):
    folder.mkdir(exist_ok=True)
    schema = {"kind": "vector", "shape": [width], "classes": 3, "default_model": "softmax"}
    for index, split in enumerate(("train", "test")):
        with h5py.File(folder / f"{split}.h5", "w") as file:
            file.attrs.update(fedpace_format=1, fedpace_schema=json.dumps(schema))
            for user, splits in users.items():
                file[f"examples/{user}/x"], file[f"examples/{user}/label"] = splits[index]
    return folder


def settings(data, **changes):
    """`train__lr=1` stands for the key train.lr."""
    base = {"data.path": str(data), "rounds": 3, "train.clients_per_round": 5}
    base |= {"train.batch_size": 5, "train.lr": 0.05}
    if ENGINE == "jax":
        # Fewer lanes than users, so that a round has a full call and one with empty lanes.
        base |= {"train.engine": ENGINE, "train.device": DEVICE, "train.lanes": 3}
    if str(changes.get("algorithm__name")).lower() == "fedsgd":
        del base["train.batch_size"]
    return base | {key.replace("__", "."): value for key, value in changes.items()}


def words(data, **changes):
    return [f"{key}={value}" for key, value in settings(data, **changes).items()]


def exacting(data):
    """A run in which every random stream and every kind of model state has a part."""
    return settings(
        data,
        model__name=model("stateful"),
        algorithm__name="fedprox",
        algorithm__mu=0.5,
        train__epochs=2,
        train__clients_per_round=4,
        stragglers__share=0.5,
        eval__validation=0.2,
    )


def personal():
    """With all that runs on a node, or that it is handed for one user."""
    objective = f"{ROOT / 'tests/fixtures/objectives.py'}:Cautious"
    return {
        "algorithm.personal": "fedper",
        "eval.finetune_epochs": 1,
        "train.objective": objective,
        "train.options.towards": "global",
        "measure.inexactness": "false",
    }


def hurried():
    """FedBuff on the phones, with every message and every file that only it or a selector has."""
    return {
        "algorithm.name": "fedbuff",
        "train.concurrency": 3,
        "train.clients_per_round": 2,
        "selection.name": "power-of-choice",
        "fleet.name": "phones",
        "compression.method": "topk",
        "compression.error_feedback": "true",
    }


def laden(data):
    """The same on a modelled fleet, with every part that keeps state or changes a message."""
    return exacting(data) | {
        "model.name": model("partly_frozen"),
        "stragglers.share": 0,
        "stragglers.deadline": 1,
        "fleet.file": str(ROOT / "tests/fixtures/fleet.csv"),
        "algorithm.name": "scaffold",
        "algorithm.server": "yogi",
        "algorithm.normalize": "true",
        "algorithm.mu_rule": "adaptive",
        "train.momentum": 0.5,
        "train.lr_schedule": "cosine",
        "compression.method": "int8",
        "measure.dissimilarity": "true",
        "measure.inexactness": "true",
    }
