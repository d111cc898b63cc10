"""Time fedpace, pfl and Flower in turn on the same users, and print the table of targets.

usage: python -m benchmarks.speed run --femnist DATA --femnist-all DATA --celeba DATA \\
           --shakespeare DATA [--rows ROW ...]
       python -m benchmarks.speed setup
       python -m benchmarks.speed report RESULTS.jsonl ...

It needs Linux and the extra [dev], and micromamba to install pfl's PyTorch.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from benchmarks.speed import environments
from benchmarks.speed.report import report
from benchmarks.speed.results import Results
from benchmarks.speed.rows import CPU_ROWS, ROWS
from benchmarks.speed.schedule import Schedule
from benchmarks.speed.workloads import WORKLOADS
from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError

DATASETS = {
    "femnist": "a tenth of FEMNIST's writers",
    "femnist_all": "all of FEMNIST",
    "celeba": "CelebA",
    "shakespeare": "LEAF's Shakespeare",
}
PEERS = ("pfl", "flower")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SUMMARY = __doc__.splitlines()[0]


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def _flag(dataset: str) -> str:
    return f"--{dataset.replace('_', '-')}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=SUMMARY)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("setup", help="only create the peers' environments, under build/")
    run = commands.add_parser("run", help="measure, and print the table")
    for name, what in DATASETS.items():
        run.add_argument(_flag(name), type=Path, metavar="DATA", help=f"{what}, prepared")
    run.add_argument("--repeats", type=count, default=3, help="default: 3")
    run.add_argument(
        "--long-repeats",
        type=int,
        default=1,
        help="how many repeats include Flower and the rows server-memory, cohort and evaluation; "
        "default: 1",
    )
    run.add_argument("--rounds", type=count, help="for fedpace and pfl; default: each row's own")
    run.add_argument("--flower-rounds", type=count, default=3, help="default: 3")
    run.add_argument("-o", type=Path, help="the file to append to; default: a new one in build/")
    again = commands.add_parser("report", help="print the table from saved measurements")
    again.add_argument("files", type=Path, nargs="+")
    for command in (run, again):
        command.add_argument("--rows", nargs="+", choices=ROWS, default=CPU_ROWS)
    return parser


def _interrupt_once(*_: object) -> None:
    """`timeout` signals twice, and the second must not break off ending the contenders."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _run(args: argparse.Namespace) -> int:
    needs = (need for row in args.rows for target in ROWS[row].targets for need in target.needs)
    entries, datasets = list(dict.fromkeys(needs)), {}
    for name in dict.fromkeys(WORKLOADS[workload].data for workload, _ in entries):
        if getattr(args, name) is None:
            raise InputError(f"These rows need {_flag(name)}.")
        datasets[name] = getattr(args, name).resolve()
        Dataset.open(datasets[name]).close()
    out = args.o or environments.BUILD / time.strftime("results-%Y%m%d-%H%M%S.jsonl")
    environments.BUILD.mkdir(parents=True, exist_ok=True)
    out.touch()
    schedule = Schedule(
        entries, datasets, args.repeats, args.long_repeats, args.rounds, args.flower_rounds, out
    )
    for peer in PEERS:
        on_cpu = (who for _, name, who in schedule.turns() if not WORKLOADS[name].gpu)
        if any(contender.startswith(peer) for contender in on_cpu):
            environments.create(peer)
    print(f"Saving measurements to {out}.", file=sys.stderr)
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt_once)
    try:
        code = 0 if schedule.run() else 1
    except KeyboardInterrupt:
        code = 130
    print(report(Results.read([out]), args.rows))
    return code


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    try:
        if args.command == "run":
            sys.exit(_run(args))
        elif args.command == "report":
            print(report(Results.read(args.files), args.rows))
        else:
            for peer in PEERS:
                environments.create(peer)
    except (InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
