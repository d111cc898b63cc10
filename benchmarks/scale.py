"""What a million users cost beside 3,000, and what a large cohort costs the server's memory.

usage: python -m benchmarks.scale users [--users N] [--repeats N] [--runs NAME ...]
       python -m benchmarks.scale cohort FEMNIST
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

FEDPACE = Path(sys.executable).with_name("fedpace")
FEW_USERS, SAMPLES, FEATURES = 3000, 5, 4
# Evaluations come in the first and the last round alone, which are no steady ones.
ROUNDS, WARM_ROUNDS = 300, 30
PHONES = "fleet.name=phones fleet.trace=generated-day-night"
RUNS = {
    "fedavg": "",
    "availability": "fleet.file=fleet.csv",
    "trace": PHONES,
    "fedbuff": f"{PHONES} algorithm.name=fedbuff",
    "power-of-choice": f"{PHONES} selection.name=power-of-choice",
    "oort": f"{PHONES} selection.name=oort",
}
COHORTS = {
    "FedAvg": "",
    "SCAFFOLD": "algorithm.name=scaffold",
    "the median": "algorithm.aggregate=median",
    "one slow node of two": "--slow-nodes 1 --step-rate 2",
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The command's own peak."""
    round_ends: dict[int, float]


def measure(folder: Path, *words: object, run: Path | None = None) -> Cost:
    """With `run`, it also notes when that run's rounds.csv grows."""
    start, ends, peak = time.monotonic(), {}, 0
    with tempfile.TemporaryFile() as log:
        command = [FEDPACE, *map(str, words), *(["-o", run] if run else [])]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        while process.poll() is None:
            if run and (table := run / "rounds.csv").exists():
                ends.setdefault(table.read_bytes().count(b"\n") - 1, time.monotonic() - start)
            status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2]
            peak = int(status.split()[0]) if status else peak
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return Cost(time.monotonic() - start, peak * 1024 / 1e6, ends)


def write_source(path: Path, users: int) -> None:
    """Each user's samples lie around a centre of its own."""
    rng, owners = np.random.default_rng(0), np.repeat(np.arange(users), SAMPLES)
    x = rng.normal(0, 0.5, (users, FEATURES))[owners] + rng.normal(0, 1, (len(owners), FEATURES))
    np.savez(path, x=x.astype(np.float32), y=x[:, :3].argmax(axis=1), user=owners)


def startup_and_round_seconds(cost: Cost) -> tuple[float, float]:
    """The seconds until the first round has ended, and those of a steady round."""
    steady = [number for number in cost.round_ends if WARM_ROUNDS <= number < ROUNDS]
    seconds = cost.round_ends[max(steady)] - cost.round_ends[min(steady)]
    return cost.round_ends[min(filter(None, cost.round_ends))], seconds / np.ptp(steady)


def compare(pairs: list[tuple[float, float]], unit: str, scale: int = 1) -> str:
    few, many = (scale * median(side) for side in zip(*pairs, strict=True))
    ratios = [b / a for a, b in pairs]
    spread = f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"{few:.1f} and {many:.1f} {unit}: {spread}"


def users(folder: Path, count: int, repeats: int, names: list[str]) -> None:
    (folder / "fleet.csv").write_text("name,step_rate,availability\nfast,50,0.5\nslow,5,0.1\n")
    for size in (FEW_USERS, count):
        write_source(folder / f"{size}.npz", size)
        # Both packed, so that the number of users is all that differs.
        costs = {
            "prepare": measure(folder, "prepare", f"{size}.npz", "-o", size, "--layout=packed")
        }
    costs["inspect"] = measure(folder, "inspect", count)
    stored = sum(path.stat().st_size for path in (folder / str(count)).iterdir())
    print(f"{count:,} users take {stored / count:.0f} bytes each.\n")
    print("| run | start-up | steady round | peak memory |\n|---|---|---|---|")
    for name in names:
        words = f"run rounds={ROUNDS} eval.every={ROUNDS} eval.users=1000 {RUNS[name]}".split()
        turns = [
            [
                measure(folder, *words, f"data.path={size}", run=folder / f"{name}-{size}-{turn}")
                for size in (FEW_USERS, count)
            ]
            for turn in range(repeats)
        ]
        starts, rounds = zip(
            *(zip(*map(startup_and_round_seconds, pair), strict=True) for pair in turns),
            strict=True,
        )
        peak = max(many.megabytes for _, many in turns)
        cells = name, compare(starts, "s"), compare(rounds, "ms", 1000), f"{peak:,.0f} MB"
        print(f"| {' | '.join(cells)} |", flush=True)
    last = f"{names[-1]}-{count}-0"
    costs |= {command: measure(folder, command, last) for command in ("report", "replay")}
    print("\n| command | seconds | peak memory |\n|---|---|---|")
    for command, cost in costs.items():
        print(f"| `{command}` | {cost.seconds:.1f} | {cost.megabytes:,.0f} MB |")


def cohort(folder: Path, data: Path) -> None:
    print("| the server's peak memory | 10 users | 100 users | 300 users |\n|---|---|---|---|")
    words = f"run data.path={data.resolve()} rounds=2 train.steps=1 eval.users=1".split()
    for index, (name, keys) in enumerate(COHORTS.items()):
        given = [*words, *keys.split(), "--on=cluster", "--nodes=2"]
        costs = (
            measure(folder, *given, f"train.clients_per_round={n}", run=folder / f"{index}-{n}")
            for n in (10, 100, 300)
        )
        print(f"| {name} | {' | '.join(f'{c.megabytes:,.0f} MB' for c in costs)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = parser.add_subparsers(dest="part", required=True)
    many = parts.add_parser("users")
    many.add_argument("--users", type=int, default=1_000_000)
    many.add_argument("--repeats", type=int, default=3)
    many.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parts.add_parser("cohort").add_argument("data", type=Path, help="a prepared part of FEMNIST")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores\n")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "users":
            users(Path(scratch), arguments.users, arguments.repeats, arguments.runs)
        else:
            cohort(Path(scratch), arguments.data)


if __name__ == "__main__":
    main()
