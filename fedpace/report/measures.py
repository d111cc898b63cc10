"""What one run came to, as numbers under the names that the CSV files use."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from statistics import fmean

from server.storage.run_record import RunRecord
from server.storage.tables import LedgerRow, RoundRow, UserRow

Measures = dict[str, float | None]

PERCENTILES = ("test_accuracy_p10", "test_accuracy_p50", "test_accuracy_p90")
SCORES = ("test_accuracy", "test_loss", "validation_accuracy", *PERCENTILES)
COSTS = ("rounds", "fleet_seconds", "bytes")
TO_TARGET = tuple(f"{cost}_to_target" for cost in COSTS)
WORK = ("steps_planned", "steps_done", "steps_kept", "steps_thrown_away")
GROUPS = ("slow_users", "slow_accuracy", "rest_accuracy")
DIAGNOSTICS = ("dissimilarity", "inexactness")
PRIVACY = ("epsilon", "delta")
NAMES = (*SCORES, *GROUPS, *COSTS, *TO_TARGET, *WORK, *DIAGNOSTICS, *PRIVACY)


def history(rounds: list[RoundRow]) -> list[Measures]:
    """A row for each round, with what had been spent by its end."""
    seconds = [row.fleet_seconds for row in rounds]
    clock = list(accumulate(value or 0.0 for value in seconds))
    traffic = accumulate(row.bytes_up + row.bytes_down for row in rounds)
    timed = None not in seconds
    return [
        {"rounds": row.round, "fleet_seconds": elapsed if timed else None, "bytes": sent}
        | {name: _finite(getattr(row, name)) for name in (*SCORES, *DIAGNOSTICS, "mu")}
        for row, elapsed, sent in zip(rounds, clock, traffic, strict=True)
    ]


def scores(rows: list[Measures], last: int) -> Measures:
    found = {name: _mean(_column(rows, name)[-last:]) for name in SCORES}
    found |= {name: _mean(_column(rows, name)) for name in DIAGNOSTICS}
    return found | {cost: rows[-1][cost] for cost in COSTS}


def to_target(rows: list[Measures], target: float, score: str) -> Measures:
    """The costs until the first evaluation at or above the target."""
    first = next((row for row in rows if (row[score] or 0) >= target), {})
    return {f"{cost}_to_target": first.get(cost) for cost in COSTS}


def work(ledger: list[LedgerRow]) -> Measures:
    done = sum(row.steps_done for row in ledger)
    kept = sum(row.steps_done for row in ledger if row.status in ("complete", "partial"))
    planned = sum(row.steps_planned for row in ledger)
    return dict(zip(WORK, (planned, done, kept, done - kept), strict=True))


def slow_users(users: list[UserRow], ledger: list[LedgerRow]) -> set[str]:
    """Those whom a modelled fleet calls slow, or else those who mostly did not finish."""
    if any(row.slow is not None for row in users):
        return {row.user for row in users if row.slow}
    asked = Counter(row.user for row in ledger)
    missed = Counter(row.user for row in ledger if row.status not in ("complete", "rejected"))
    # Missing once is not often.
    return {user for user, count in missed.items() if count > max(1, asked[user] / 2)}


def groups(users: list[UserRow], slow: set[str]) -> Measures:
    return {
        "slow_users": len(slow),
        "slow_accuracy": _pooled(row for row in users if row.user in slow),
        "rest_accuracy": _pooled(row for row in users if row.user not in slow),
    }


def privacy(record: RunRecord) -> Measures:
    if (spent := record.privacy) is None:
        return {}
    return {"epsilon": math.inf if spent.epsilon is None else spent.epsilon, "delta": spent.delta}


def _pooled(users: Iterable[UserRow]) -> float | None:
    scored = [(u.test_accuracy, u.test_samples) for u in users if u.test_accuracy is not None]
    return fmean(*zip(*scored, strict=True)) if scored else None


def _column(rows: list[Measures], name: str) -> list[float]:
    return [value for row in rows if (value := row[name]) is not None]


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
