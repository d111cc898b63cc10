"""The commands that should not wait for TensorFlow."""

import re
import subprocess
import sys
import time

from benchmarks.speed.processes import TrialError
from benchmarks.speed.results import Measurement
from benchmarks.speed.run_fedpace import FEDPACE
from benchmarks.speed.trial import Trial


def measure(trial: Trial) -> Measurement:
    commands = {
        "--help": (["--help"], 0),
        "inspect": (["inspect", trial.data], 0),
        "config error": (["run", "train.lr=-1", "-o", trial.folder / "run"], 2),
    }
    facts = {}
    for name, (words, code) in commands.items():
        start = time.monotonic()
        ended = subprocess.run(
            [sys.executable, "-X", "importtime", *FEDPACE[1:], *words],
            capture_output=True,
            text=True,
            timeout=300,
        )
        seconds = time.monotonic() - start
        imported = set(re.findall(r"^import time:.*\| +(\w+)", ended.stderr, re.MULTILINE))
        if ended.returncode != code or "fedpace" not in imported:
            raise TrialError(f"{name} ended with {ended.returncode}:\n{ended.stderr[-1000:]}")
        facts[name] = {"seconds": seconds, "tensorflow": "tensorflow" in imported}
    return Measurement(facts=facts)
