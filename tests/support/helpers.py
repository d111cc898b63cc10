"""Running the command, reading a run's folder, and finding the real data."""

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
# A timeout in seconds, which only guards against a hang.
TIMEOUT = 600
# A process has one backend, so tests/end_to_end/test_jax.py starts a second pytest for JAX.
ENGINE = os.environ.get("FEDPACE_TEST_ENGINE", "tensorflow")
DEVICE = os.environ.get("FEDPACE_TEST_DEVICE", "cpu")
# For what depends on the arithmetic of a local step.
on_both_engines = pytest.mark.parametrize("runner", ["quick", "train"], indirect=True)


def load_keras():
    """Import the backend under test with fedpace's settings."""
    load_backend(ENGINE, DEVICE == "gpu")


def unavailable(reason):
    """Skip the test for lack of a tool or data, or fail it in CI, where everything must run."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def real_data(name):
    """Return the path of a real dataset."""
    path = Path(os.environ.get("FEDPACE_TEST_DATA", ROOT.parent / "shared/data")) / name
    if not path.exists():
        unavailable(f"real data not found at {path}; set FEDPACE_TEST_DATA")
    return path.resolve()


def fedpace(*args, code=0, timeout=TIMEOUT, **options):
    """Run the installed command, and check its exit code and that it printed no traceback."""
    done = subprocess.run(
        [FEDPACE, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options
    )
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def command(*args, code=0):
    """Run a command in this process, which has TensorFlow loaded, and check its exit code."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        returned = execute(list(map(str, args)))
    assert returned == code, out.getvalue() + err.getvalue()
    return subprocess.CompletedProcess(args, code, out.getvalue(), err.getvalue())


def table(run, name):
    """Return the rows of one of a run's CSV files."""
    with (run / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def examples(page, language):
    """Return the code blocks of a page of the manual."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def saved_weights(run):
    """Return the weights of the model that a run saved."""
    if record(run)["engine"]["name"] == "numpy":
        with np.load(run / "model.keras") as arrays:
            return list(arrays.values())
    load_keras()
    import keras

    return keras.saving.load_model(run / "model.keras").get_weights()


def record(run):
    """Return the content of a run's run.json."""
    return json.loads((run / "run.json").read_text())


def built(name, schema, seed=0):
    """Return the Keras model with which a run of that seed starts."""
    return build_learner(
        name, schema, seed, EngineId(name=ENGINE, arithmetic=NUMERICS_VERSION)
    ).model
