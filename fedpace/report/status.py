"""How far a run has come and how its nodes are doing, as read from its folder."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Self

from fedpace.common.config.sections import ROUND_LIMIT
from fedpace.common.files import is_locked
from fedpace.common.tasks.metrics import column
from fedpace.server.storage import run_record, status, tables
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.status import NodeStatus
from fedpace.server.storage.tables import RoundRow

SHOWN_SCORES, RECENT_ROUNDS = 10, 50
# These states say something even when no server runs.
LASTING = "left", "refused"


@dataclass(frozen=True)
class RunStatus:
    """A run's status as text."""

    folder: Path
    headline: str
    details: list[str]
    scores: list[dict[str, str]]
    nodes: list[dict[str, str]]

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read a run's folder, or else that of the latest run within a folder."""
        if not (folder / run_record.FILE_NAME).exists():
            records = folder.glob(f"[!.]*/{run_record.FILE_NAME}")
            latest = max(records, key=lambda path: path.stat().st_mtime_ns, default=None)
            folder = latest.parent if latest else folder
        record = RunRecord.read(folder)
        rounds = tables.read_rounds(folder, record.rounds_done)
        is_live = record.status == "running" and is_locked(folder)
        nodes = status.read(folder) or [NodeStatus(name=n.name, state="-") for n in record.nodes]
        details = [record.error] if record.error else []
        if not (is_live or record.finished):
            details.append("`fedpace resume` continues it.")
        return cls(
            folder,
            _headline(record, rounds, is_live),
            details,
            _scores(record, rounds),
            [_node(node, is_live) for node in nodes],
        )


def _headline(record: RunRecord, rounds: list[RoundRow], is_live: bool) -> str:
    total, done = record.config.rounds, record.rounds_done
    position = f"{done:,}" + f" of {total:,}" * (total < ROUND_LIMIT) + " rounds"
    if not is_live:
        states = {
            "running": "was killed",
            "interrupted": "was interrupted",
            "complete": "is complete",
        }
        return f"The run {states.get(record.status, f'has {record.status}')} after {position}."
    if not rounds:
        return (
            "The run is in its first round."
            if record.dataset
            else "The run is waiting for its nodes."
        )
    recent = rounds[-RECENT_ROUNDS:]
    seconds = sum(row.seconds + (row.eval_seconds or 0) for row in recent)
    left = seconds / len(recent) * (total - done)
    budget, spent = record.config.stop.fleet_seconds, sum(row.fleet_seconds or 0 for row in recent)
    if budget and spent:
        left = min(left, seconds / spent * (budget - (record.fleet_seconds or 0)))
    shown = timedelta(seconds=round(min(left, 10**8)))
    return f"The run has done {position}, and has about {shown} left."


def _scores(record: RunRecord, rounds: list[RoundRow]) -> list[dict[str, str]]:
    """Return evaluations from the first to the latest, evenly spread."""
    metric, is_personal = record.score, record.config.has_personal_models
    scored = [
        row for row in rounds if getattr(row, column(metric.test, is_personal), None) is not None
    ]
    step = max(1, -(-(len(scored) - 1) // (SHOWN_SCORES - 1)))
    title = f"{'personal' if is_personal else 'test'} {metric.title}"
    return [
        {
            "round": f"{row.round:,}",
            title: metric.show(getattr(row, column(metric.test, is_personal))),
            "test samples": f"{row.test_samples or 0:,}",
        }
        for row in [*scored[:-1:step], *scored[-1:]]
    ]


def _node(node: NodeStatus, is_live: bool) -> dict[str, str]:
    return {
        "node": node.name,
        "state": node.state if is_live or node.state in LASTING else "-",
        "steps a second": "-" if node.step_rate is None else f"{node.step_rate:,.10g}",
        "last error": node.last_error or "",
    }
