"""What one run came to, as numbers under the names that the CSV files use."""

import math
from collections import Counter, defaultdict
from itertools import accumulate
from statistics import fmean, median

from fedpace.common.tasks.metrics import ACCURACY, Metric
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import LedgerRow, RoundRow
from fedpace.server.storage.user_table import UserRow

Measures = dict[str, float | None]

COSTS = ("rounds", "fleet_seconds", "bytes", "trips")
TO_TARGET = tuple(f"{cost}_to_target" for cost in COSTS)
WORK = ("steps_planned", "steps_done", "steps_kept", "steps_thrown_away")
BALANCE = ("staleness", "slow_work_share", "slow_data_share")
DIAGNOSTICS = ("dissimilarity", "inexactness")
PRIVACY = ("epsilon", "delta", "epsilon_if_secret")
# By default a run is scored on this part of its rounds, in which it is nearly what it ends as.
FINAL_SHARE = 0.25


def score_names(metric: Metric) -> list[str]:
    """Accuracy's columns stand in every table, whatever the metric."""
    own = [ACCURACY.test, "test_loss", ACCURACY.validation, *ACCURACY.percentiles]
    return list(dict.fromkeys([*own, metric.test, metric.validation, *metric.percentiles]))


def group_names(metric: Metric) -> tuple[str, str]:
    return f"slow_{metric.name}", f"rest_{metric.name}"


def names(metric: Metric) -> list[str]:
    first = [*score_names(ACCURACY), "slow_users", *group_names(ACCURACY), *COSTS, *TO_TARGET]
    last = [*WORK, *DIAGNOSTICS, *PRIVACY, *score_names(metric), *group_names(metric), "guess"]
    newer = ["trips", "trips_to_target", *BALANCE, "worst_tenth", "global_score", "untrained_users"]
    return [name for name in dict.fromkeys(first + last) if name not in newer] + newer


def history(rounds: list[RoundRow], ledger: list[LedgerRow], metric: Metric) -> list[Measures]:
    """A row for each round, with what had been spent by its end."""
    seconds = [row.fleet_seconds for row in rounds]
    clock = list(accumulate(value or 0.0 for value in seconds))
    traffic = accumulate(row.bytes_up + row.bytes_down + (row.key_bytes or 0) for row in rounds)
    timed = None not in seconds
    columns = [*score_names(ACCURACY), *DIAGNOSTICS, "mu", *score_names(metric)]
    asked = Counter(row.round for row in ledger)
    trips = accumulate(asked[row.round] for row in rounds)
    return [
        {"rounds": row.round, "fleet_seconds": elapsed if timed else None, "bytes": sent}
        | {name: _finite(getattr(row, name, None)) for name in columns}
        | {"trips": made}
        | {
            name: getattr(row, column, None)
            for name, column in zip(group_names(metric), metric.groups, strict=True)
        }
        for row, elapsed, sent, made in zip(rounds, clock, traffic, trips, strict=True)
    ]


def scores(rows: list[Measures], metric: Metric, last: int, final_part_only: bool) -> Measures:
    """Round 1 is evaluated to show where a run began, so it counts only if the run ends there."""
    skipped = int(len(rows) * (1 - FINAL_SHARE)) if final_part_only else 1
    found = {
        name: _mean(_column(rows[skipped:], name)[-last:] or _column(rows, name)[-1:])
        for name in score_names(metric)
    }
    found |= {name: _mean(_column(rows, name)) for name in DIAGNOSTICS}
    return found | {cost: rows[-1][cost] for cost in COSTS}


def to_target(
    rows: list[Measures], target: float, metric: Metric, score: str
) -> tuple[Measures, dict[str, float]]:
    """The costs until the first evaluation that meets the target, and those since the evaluation
    before it, within which nobody knows when the target was met."""
    before: Measures = {}
    for row in (row for row in rows if row[score] is not None):
        if metric.reaches(row[score], target):
            gaps = {f"{c}_to_target": (row[c] or 0) - (before.get(c) or 0) for c in COSTS}
            return {f"{cost}_to_target": row[cost] for cost in COSTS}, gaps
        before = row
    return dict.fromkeys(TO_TARGET), {}


def resolutions(
    record: RunRecord, last: RoundRow, users: list[UserRow], slow: set[str], metric: Metric
) -> dict[str, float]:
    """The least steps that the test samples can show. Errors and losses have none."""
    if not last.test_samples:
        return {}
    if record.config.eval.users:
        users = [row for row in users if row.scores]
    sizes = [row.test_samples for row in users if row.test_samples]
    slow_samples = sum(row.test_samples for row in users if row.user in slow)
    found = {}
    for share in (each for each in (ACCURACY, metric) if each.is_share):
        found[share.test] = 1 / last.test_samples
        found[group_names(share)[0]] = 1 / max(1, slow_samples)
        found |= dict.fromkeys(share.percentiles, 1 / median(sizes or [1]))
    if metric.is_share and sizes:
        found["worst_tenth"] = 1 / median(sizes) / math.ceil(len(sizes) / 10)
    return found | ({metric.test: record.resolution} if record.resolution else {})


def work(ledger: list[LedgerRow]) -> Measures:
    done = sum(row.steps_done for row in ledger)
    kept = sum(row.steps_done for row in ledger if row.status in ("complete", "partial"))
    planned = sum(row.steps_planned for row in ledger)
    return dict(zip(WORK, (planned, done, kept, done - kept), strict=True))


def slow_users(users: list[UserRow], ledger: list[LedgerRow]) -> set[str]:
    """Those whom a modelled fleet calls slow, or else those who mostly did not finish. Where
    nobody is waited for, they are the users of the slow nodes."""
    if any(row.slow is not None for row in users):
        return {row.user for row in users if row.slow}
    if any(row.start_seconds is not None for row in ledger):
        silent = {row.node for row in users} - {row.node for row in ledger}
        nodes = _slow_nodes(ledger) | silent
        return {row.user for row in users if row.node in nodes}
    asked = Counter(row.user for row in ledger)
    missed = Counter(row.user for row in ledger if row.status not in ("complete", "rejected"))
    # Missing once is not often.
    return {user for user, count in missed.items() if count > max(1, asked[user] / 2)}


def balance(
    record: RunRecord, ledger: list[LedgerRow], users: list[UserRow], slow: set[str]
) -> Measures:
    """A step of work counts by the weight that its staleness left it."""
    algorithm, kept = record.config.algorithm, [row for row in ledger if row.weight]
    found: Measures = dict.fromkeys(BALANCE)
    if kept and algorithm.is_asynchronous:
        found["staleness"] = fmean(row.staleness for row in kept)
    if kept and slow:
        steps = [row.steps_done * algorithm.discount(row.staleness) for row in kept]
        found["slow_work_share"] = fmean([row.user in slow for row in kept], steps)
        sizes = [row.train_samples for row in users]
        found["slow_data_share"] = fmean([row.user in slow for row in users], sizes)
    return found


def groups(users: list[UserRow], slow: set[str], metric: Metric) -> Measures:
    found: Measures = {"slow_users": len(slow)}
    for each in (ACCURACY, metric):
        for name, is_slow in zip(group_names(each), (True, False), strict=True):
            group = (row for row in users if row.scores and (row.user in slow) == is_slow)
            found[name] = each.pooled((r.scores.get(each.test), r.test_samples) for r in group)
    return found


def user_scores(users: list[UserRow], metric: Metric) -> dict[str, float]:
    own = {row.user: _finite(row.scores.get(metric.test)) for row in users if row.scores}
    return {user: score for user, score in own.items() if score is not None}


def worst_tenth(users: list[UserRow], metric: Metric) -> Measures:
    """The mean of those users' scores, with the final model."""
    ranked = sorted(user_scores(users, metric).values(), key=metric.merit)
    return {"worst_tenth": _mean(ranked[: math.ceil(len(ranked) / 10)])}


def privacy(record: RunRecord) -> Measures:
    if (spent := record.privacy) is None:
        return {}
    if spent.epsilon_if_secret is not None:
        return {"epsilon_if_secret": spent.epsilon_if_secret, "delta": spent.delta}
    return {"epsilon": math.inf if spent.epsilon is None else spent.epsilon, "delta": spent.delta}


def _slow_nodes(ledger: list[LedgerRow]) -> set[str]:
    """Those with less than half the step rate of the quickest."""
    rates = defaultdict(list)
    for row in ledger:
        if row.seconds and row.transfer_seconds is not None:
            rates[row.node].append(row.steps_done / row.seconds)
    usual = {node: median(values) for node, values in rates.items()}
    return {node for node, rate in usual.items() if 2 * rate < max(usual.values())}


def _column(rows: list[Measures], name: str) -> list[float]:
    return [value for row in rows if (value := row[name]) is not None]


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
