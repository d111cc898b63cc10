"""Runs against their recorded tables and weights. FEDPACE_TEST_RECORD=1 records missing ones."""

import json
import os
import tomllib

import numpy as np
import pytest

from fedpace.client.engines.registry import keras_engine
from fedpace.common import environment
from fedpace.common.config.settings import anchor_paths, flatten
from fedpace.common.model.keras_model import KerasModel
from fedpace.runs.replay import prepare_replay
from tests.support import memory
from tests.support.helpers import ROOT, saved_weights, table

GOLDEN = ROOT / "tests/fixtures/golden"
CONFIGS = tomllib.loads((GOLDEN / "configs.toml").read_text())
MACHINE = json.loads((GOLDEN / "machine.json").read_text())
SAME_NUMERICS = (
    # NumPy's products, in the tests' own engine, depend on its number of threads.
    (MACHINE["cpu"], MACHINE["cores"]) == (environment.cpu(), environment.cores())
    and MACHINE["versions"].items() <= environment.versions().items()
)
# The others are counts, names and modelled times, which are the same on any machine.
LOW_BITS = ("loss", "dissimilarity", "inexactness")
WALL_CLOCK = {"rounds": ("seconds", "eval_seconds")}


def run_config(name, folder, request):
    settings = anchor_paths(flatten(CONFIGS[name]), GOLDEN)
    if data := CONFIGS[name].get("data", {}).get("path"):
        fixture = {"toy": "toy_data", "many": "many_users"}[data]
        data = settings["data.path"] = str(request.getfixturevalue(fixture))
    on_numpy, rates = settings.pop("numpy", False), settings.pop("step_rates", None)
    if original := settings.pop("replay_of", None):
        replay = prepare_replay(run_config(original, folder, request), settings, folder / name)
        return memory.finish(replay.run)
    if on_numpy:
        return memory.start(folder / name, settings, rates and memory.devices(data, *rates))
    code = {
        "custom_model": settings.get("model.name"),
        "custom_objective": settings.get("train.objective"),
    }
    nodes = [memory.node(data, engine=keras_engine, **code)]
    return memory.start(folder / name, settings, nodes, model=KerasModel)


def results_of(run):
    """Each table by column, without the users who were not scored."""
    results = {}
    for title in ("ledger", "rounds", "users"):
        rows = [row for row in table(run, title) if title != "users" or row["test_accuracy"]]
        for column in (
            name for row in rows[:1] for name in row if name not in WALL_CLOCK.get(title, ())
        ):
            if any(cells := [row[column] for row in rows]):
                results[f"{title}.{column}"] = cells
    weights = np.concatenate([array.ravel() for array in saved_weights(run)])
    return results | {"weights": [f"{value:.6g}" for value in weights]}


def numbers(cells):
    return [float(cell or "nan") for cell in cells]


@pytest.mark.parametrize("name", CONFIGS)
def test_the_same_tables_and_weights(name, tmp_path, request):
    ours, path = results_of(run_config(name, tmp_path, request)), GOLDEN / f"{name}.json"
    # BatchNorm on tiny batches makes much of the low bits, which wider vectors change.
    if "avx512f" in environment.cpu() and (wider := GOLDEN / f"{name}.avx512f.json").exists():
        path = wider
    if os.environ.get("FEDPACE_TEST_RECORD") and not path.exists():
        lines = (f"{json.dumps(key)}: {json.dumps(cells)}" for key, cells in ours.items())
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for key, cells in json.loads(path.read_text()).items():
        if SAME_NUMERICS or not key.endswith((*LOW_BITS, "sha256", "weights")):
            assert ours[key] == cells, key
        elif not key.endswith("sha256"):
            atol = 1e-4 if key == "weights" else 0
            np.testing.assert_allclose(numbers(ours[key]), numbers(cells), 1e-3, atol, err_msg=key)
