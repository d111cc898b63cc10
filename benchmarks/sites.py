"""What real sites cost. usage: python -m benchmarks.sites overhead|memory FEMNIST_DATA OUT

`overhead` times rounds of `cnn` with and without mutual TLS and a policy, in turns.
`memory` follows one `client --keep-running -o` through 50 runs.
"""

import subprocess
import sys
from pathlib import Path
from statistics import median

import pandas as pd
import psutil

from fedpace.cli import execute

FEDPACE = [sys.executable, "-m", "fedpace"]
PAIRS, ROUNDS, RUNS = 4, 7, 50


def client(data, out, *flags):
    words = *FEDPACE, "client", "--data", data, "--state", out / "state", *flags
    return subprocess.Popen(words, stdout=subprocess.DEVNULL)


def serve(out, *words):
    assert not execute(["server", "--nodes=1", "-o", str(out), *map(str, words)])


def overhead(data, out):
    execute(["credentials", str(secrets := out / "secrets"), "--site=site"])
    (policy := out / "policy.toml").write_text("min_rows = 5\nallowed_code = []\n")
    modes = {
        "plain": ([], []),
        "protected": (
            ["--credentials", secrets / "server"],
            ["--credentials", secrets / "site", "--policy", policy],
        ),
    }
    for pair in range(PAIRS):
        seconds = {}
        for mode, (for_server, for_client) in list(modes.items())[:: 1 if pair % 2 else -1]:
            with client(data, out, *for_client):
                serve(
                    run := out / f"{mode}-{pair}", "model.name=cnn", f"rounds={ROUNDS}", *for_server
                )
            seconds[mode] = median(pd.read_csv(run / "rounds.csv").seconds[1:])
        print(f"RESULT {seconds} ratio {seconds['protected'] / seconds['plain']:.3f}")


def memory(data, out):
    process = client(data, out, "--keep-running", "-o", out / "result")
    try:
        for number in range(1, RUNS + 1):
            serve(out / f"run-{number}", "model.name=mlp", "rounds=2", f"seed={number}")
            if number == 1 or number % 5 == 0:
                held = psutil.Process(process.pid).memory_info().rss
                print(f"RESULT run {number}: {held >> 20} MiB")
    finally:
        process.kill()


if __name__ == "__main__":
    (folder := Path(sys.argv[3])).mkdir(parents=True)
    {"overhead": overhead, "memory": memory}[sys.argv[1]](sys.argv[2], folder)
