"""The measurements as Markdown."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks.speed.results import Results
from benchmarks.speed.rows import ROWS
from benchmarks.speed.workloads import WORKLOADS

OUTCOMES = {True: "met", False: "missed", None: "run too small to say"}


def report(results: Results, rows: list[str]) -> str:
    parts = _targets(results, rows), _runs(results), _setting(results)
    return "\n\n".join("\n".join(part) for part in parts)


def _line(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _head(*titles: str) -> str:
    return f"{_line(*titles)}\n{'|---' * len(titles)}|"


def _targets(results: Results, rows: list[str]) -> Iterator[str]:
    yield _head("work", "target", "median (range)", "repeats", "outcome")
    for row in (row for name, row in ROWS.items() if name in rows):
        for index, target in enumerate(row.targets):
            verdict = target.judge(results)
            cells = (verdict.figure, verdict.runs, OUTCOMES[verdict.met]) if verdict else None
            yield _line("" if index else row.work, target.text, *cells or ("", 0, "not measured"))


def _runs(results: Results) -> Iterator[str]:
    yield _head(
        "work",
        "contender",
        "runs",
        "start-up and first round, s",
        "steady round, s",
        "peak memory, MB",
        "test accuracy (round)",
    )
    groups = defaultdict(list)
    order = list(WORKLOADS)
    for run in sorted(results.measurements, key=lambda run: order.index(run.workload)):
        if run.round_seconds:
            groups[run.workload, ", ".join(filter(None, [run.contender, run.variant]))].append(run)
    for (workload, contender), runs in groups.items():
        accuracy = sorted({k: v for run in runs for k, v in run.accuracy.items()}.items())
        yield _line(
            workload,
            contender,
            len(runs),
            f"{median(run.startup_seconds for run in runs):.1f}",
            f"{median(run.steady_seconds() for run in runs):.4g}",
            f"{median(run.peak_bytes for run in runs) / 1e6:,.0f}",
            ", ".join(f"{value:.1%} ({number})" for number, value in accuracy),
        )


def _setting(results: Results) -> Iterator[str]:
    runs = results.measurements
    for machine in dict.fromkeys(run.machine for run in runs):
        yield f"- Machine: {machine}."
    if rates := [run.facts["core_flops"] for run in runs if run.contender == "sgemm"]:
        yield f"- SGEMM: {max(rates) / 1e9:.0f} GFLOP/s a core, the best of {len(rates)} run(s)."
    if cards := [run.facts for run in runs if run.contender == "card"]:
        flops, bandwidth = (max(card[key] for card in cards) for key in ("flops", "bandwidth"))
        yield f"- Card: {flops / 1e12:.0f} TFLOP/s, and {bandwidth / 1e12:.1f} TB/s."
    versions = (", ".join(map(" ".join, run.versions.items())) for run in runs if run.versions)
    for line in dict.fromkeys(versions):
        yield f"- Versions: {line}."
