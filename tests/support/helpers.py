"""Running the installed command, and finding the real data."""

import csv
import io
import json
import os
import re
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import pytest

from fedpace.cli import execute
from fedpace.common.model.backends import load_backend
from fedpace.common.model.keras_model import build_learner
from fedpace.common.protocol.messages import NUMERICS_VERSION, EngineId

ROOT = Path(__file__).parents[2]
FEDPACE = str(Path(sys.executable).with_name("fedpace"))
# Only a guard against a hang.
PATIENCE = 600
# A process has one backend, so tests/end_to_end/test_jax.py starts a second pytest for JAX.
ENGINE = os.environ.get("FEDPACE_TEST_ENGINE", "tensorflow")
DEVICE = os.environ.get("FEDPACE_TEST_DEVICE", "cpu")
# For what depends on the arithmetic of a local step.
on_both_engines = pytest.mark.parametrize("runner", ["quick", "train"], indirect=True)


def load_keras():
    load_backend(ENGINE, DEVICE == "gpu")


def unavailable(reason):
    """Skip on a developer's machine; in CI everything must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def real_data(name):
    path = Path(os.environ.get("FEDPACE_TEST_DATA", ROOT.parent / "shared/data")) / name
    if not path.exists():
        unavailable(f"real data not found at {path}; set FEDPACE_TEST_DATA")
    return path.resolve()


def fedpace(*args, code=0, timeout=PATIENCE, **options):
    """Run the command, check its exit code, and that it printed no traceback."""
    done = subprocess.run(
        [FEDPACE, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def command(*args, code=0):
    """As `fedpace`, but in this process, where TensorFlow has started already."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        returned = execute(list(map(str, args)))
    assert returned == code, out.getvalue() + err.getvalue()
    return subprocess.CompletedProcess(args, code, out.getvalue(), err.getvalue())


def table(run, name):
    with (run / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def examples(page, language):
    """The code blocks of a page of the manual."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def saved_weights(run):
    if record(run)["engine"]["name"] == "numpy":
        with np.load(run / "model.keras") as arrays:
            return list(arrays.values())
    load_keras()
    import keras

    return keras.saving.load_model(run / "model.keras").get_weights()


def record(run):
    return json.loads((run / "run.json").read_text())


def built(name, schema, seed=0):
    """The Keras model with which a run of that seed starts."""
    return build_learner(
        name, schema, seed, EngineId(name=ENGINE, arithmetic=NUMERICS_VERSION)
    ).model
