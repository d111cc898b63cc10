"""FLamby's Fed-Heart-Disease at four sites. usage: python -m benchmarks.flamby HEART_FOLDER OUT

The folder has UCI's four files processed.SITE.data, and flamby_split.csv.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd

import fedpace

HERE, SEEDS = Path(__file__).parent, range(42, 47)
MODEL, FEDPACE = f"{HERE / 'model.py'}:build", [sys.executable, "-m", "fedpace"]
COLUMNS = [
    "age",
    "sex",
    "cp",
    "trestbps",
    "chol",
    "fbs",
    "restecg",
    "thalach",
    "exang",
    "oldpeak",
    "slope",
    "ca",
    "thal",
    "num",
]


def read(folder):
    """Return FLamby's rows and its 13 features, unscaled."""
    split, parts = pd.read_csv(folder / "flamby_split.csv"), []
    for site, chosen in split.groupby("site"):
        (file,) = folder.glob(f"processed.{site[:4]}*.data")
        rows = pd.read_csv(file, names=COLUMNS, na_values="?").iloc[chosen.row]
        parts.append(rows.assign(user=site, split=chosen.split.to_numpy()))
    table = pd.concat(parts, ignore_index=True).drop(columns=["slope", "ca", "thal"])
    table = pd.get_dummies(table, columns=["cp", "restecg"], drop_first=True, dtype=float)
    return table.assign(label=(table.pop("num") > 0).astype(int))


def scaled(table):
    features = table.columns.difference(["user", "split", "label"])
    train = table.loc[table.split == "train", features]
    return table.assign(**(table[features] - train.mean()) / (train.std() + 1e-9))


def prepare(table, out):
    roles = {"split_column": "split", "group_column": "none", "time_column": "none"}
    return fedpace.prepare(table, out, scale="none", labels="0,1", **roles)


def pooled(table, at_sites, out):
    """One model on all training rows, scored on each site's test rows as that site scales them."""
    train = scaled(table).query("split == 'train'").assign(user="pooled")
    data = prepare(pd.concat([train, at_sites.query("split == 'test'")]), out / "data/pooled")
    keys = {"data.path": data, "model.name": MODEL, "rounds": 1, "train.epochs": 50}
    keys |= {"train.optimizer": "adam", "train.lr": 0.001, "train.batch_size": 4}
    for seed in SEEDS:
        run = fedpace.run(keys | {"seed": seed}, out=out / f"pooled-{seed}")
        yield pd.read_csv(run.path / "users.csv").test_accuracy.mean()


def federated(at_sites, out):
    """Yield each arm's scores from a study at four client processes, over mutual TLS."""
    sites, secrets = sorted(set(at_sites.user)), out / "secrets"
    subprocess.run([*FEDPACE, "credentials", secrets, *(f"--site={s}" for s in sites)], check=True)
    clients = []
    for site in sites:
        data = prepare(at_sites[at_sites.user == site], out / "data" / site).path
        flags = "--data", data, "--credentials", secrets / site, "--state", out / "state" / site
        clients.append(
            subprocess.Popen([*FEDPACE, "client", "--model", MODEL, "--wait=120", *flags])
        )
    flags = "--nodes=4", "--credentials", secrets / "server", "-o", out / "study"
    subprocess.run([*FEDPACE, "study", HERE / "study.toml", *flags], check=True)
    for client in clients:
        client.wait(60)
    for arm in ("FedAvg", "FedAdam"):
        files = sorted((out / "study").glob(f"{arm.lower()}-*/sites.csv"))
        yield arm, [pd.read_csv(file).score.mean() for file in files]


def main(folder, out):
    table = read(folder)
    at_sites = pd.concat(scaled(rows) for _, rows in table.groupby("user"))
    scores = {"pooled": list(pooled(table, at_sites, out))} | dict(federated(at_sites, out))
    for name, values in scores.items():
        print(f"{name}: {np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}", np.round(values, 3))
    train, test = (table[table.split == split] for split in ("train", "test"))
    guesses = test.user.map(train.groupby("user").label.mean() > 0.5)
    print(f"commoner class: {(test.label == guesses).groupby(test.user).mean().mean():.3f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
