"""Running the installed command, and finding the real data."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from common.environment import load_tensorflow

ROOT = Path(__file__).parents[1]
FEDPACE = str(Path(sys.executable).with_name("fedpace"))
# Only a guard against a hang. Stock SuperNodes need over 240 s for two rounds on two slow cores.
PATIENCE = 600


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


def table(run, name):
    with (run / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def examples(page, language):
    """The code blocks of a page of the manual."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def saved_weights(run):
    load_tensorflow()
    import keras

    return keras.saving.load_model(run / "model.keras").get_weights()


def record(run):
    return json.loads((run / "run.json").read_text())
