"""Time `fedpace prepare` beside `json.load` plus h5py, and opening a small and a large dataset.

usage: python benchmarks/prepare.py FOLDER_OF_FEMNIST_JSON [--shards N] [--scratch FOLDER]
"""

import argparse
import json
import os
import platform
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from fedpace.common.data.dataset import Dataset
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.prepare import prepare

FEDPACE = Path(sys.executable).with_name("fedpace")


def plain_converter(shards: Path, out: Path) -> None:
    """What people write for themselves. It skips the split and the checks, to its advantage."""
    out.mkdir()
    with h5py.File(out / "all.h5", "w") as file:
        for path in sorted(shards.iterdir()):
            with path.open() as text:
                users = json.load(text)["user_data"]
            for name, user in users.items():
                group = file.create_group(f"examples/{name}")
                group["pixels"] = np.array(user["x"], np.float32).reshape(-1, 28, 28)
                group["label"] = np.array(user["y"], np.int32)
            del users


def convert(title: str, command: list, shards: list[Path], scratch: Path) -> float:
    """Run `command SHARDS -o OUT` in a process of its own, and print a row of the table."""
    folder, out = scratch / "shards", scratch / "out"
    folder.mkdir()
    for shard in shards:
        (folder / shard.name).symlink_to(shard.resolve())
        # Read once beforehand, so that neither converter pays for the disk.
        with shard.open("rb") as file:
            while file.read(1 << 20):
                pass
    start = time.perf_counter()
    process = subprocess.Popen([*command, folder, "-o", out], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status:
        sys.exit(f"{title} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    read, written = (sum(f.stat().st_size for f in d.iterdir()) for d in (folder, out))
    print(
        f"| {title} | {len(shards)} | {read / 1e9:.2f} | {seconds:.1f} "
        f"| {usage.ru_utime + usage.ru_stime:.1f} | {peak / 1e6:.0f} | {written / 1e6:.0f} |",
        flush=True,
    )
    shutil.rmtree(folder)
    shutil.rmtree(out)
    return seconds


def compare_converters(shards: list[Path], scratch: Path) -> None:
    print("| converter | shards | JSON, GB | seconds | CPU seconds | peak memory, MB | HDF5, MB |")
    print("|---|---|---|---|---|---|---|")
    convert("`fedpace prepare`", [FEDPACE, "prepare"], shards[:3], scratch)
    ours = convert("`fedpace prepare`", [FEDPACE, "prepare"], shards, scratch)
    plain = convert("`json.load` and h5py", [sys.executable, __file__], shards, scratch)
    print(f"\n`fedpace prepare` is {plain / ours:.1f} times as fast.\n")


def compare_opening(counts: list[int], scratch: Path) -> None:
    rng = np.random.default_rng(0)
    for count in counts:
        rows = np.arange(2 * count)
        source = scratch / f"{count}.npz"
        np.savez(source, x=rng.random((len(rows), 8)), y=rows % 2, user=rows // 2)
        prepare(source, scratch / str(count), PrepareOptions())
    timings = {count: [] for count in counts}
    for _ in range(500):
        for count in counts:
            user = str(rng.integers(count))
            start = time.perf_counter()
            dataset = Dataset.open(scratch / str(count))
            samples = dataset.read(user, "train")
            timings[count].append(time.perf_counter() - start)
            dataset.close()
            if len(samples.y) != 1:
                sys.exit(f"user {user} was not read")
    print("| users | open and read one user, median of 500, ms |\n|---|---|")
    for count, seconds in timings.items():
        print(f"| {count:,} | {1000 * statistics.median(seconds):.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="LEAF's all_data folder for FEMNIST")
    parser.add_argument("--shards", type=int, help="use only the first N")
    parser.add_argument("--scratch", type=Path, help="where to write; needs 3 GB")
    parser.add_argument("-o", type=Path, help="only run the plain converter, into this folder")
    args = parser.parse_args()
    if args.o:
        plain_converter(args.folder, args.o)
        return
    if not (shards := sorted(args.folder.glob("*.json"))[: args.shards]):
        parser.error(f"{args.folder} has no JSON files")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        compare_converters(shards, Path(scratch))
        compare_opening([1_000, 100_000], Path(scratch))


if __name__ == "__main__":
    main()
