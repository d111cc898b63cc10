"""The measures of one run, under the column names of the report's CSV files."""

import math
from collections import Counter, defaultdict
from itertools import accumulate
from statistics import fmean, median

import numpy as np

from fedpace.common.tasks.metrics import ACCURACY, Metric
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import LedgerRow, RoundRow
from fedpace.server.storage.user_table import UserRow

Measures = dict[str, float | None]

COSTS = ("rounds", "fleet_seconds", "bytes", "trips")
TO_TARGET = tuple(f"{cost}_to_target" for cost in COSTS)
STEPS = ("steps_planned", "steps_done", "steps_kept", "steps_thrown_away")
BALANCE = ("staleness", "slow_work_share", "slow_data_share")
DIAGNOSTICS = ("dissimilarity", "inexactness")
PRIVACY = ("epsilon", "delta", "epsilon_if_secret")
OF_FINAL_MODEL = ("worst_tenth", "global_score", "untrained_users")
# By default, only evaluations in this last share of a run count towards its score.
FINAL_SHARE = 0.25


def score_names(metric: Metric) -> list[str]:
    """Return the names of the score columns. Accuracy's are there whatever the metric."""
    always = [ACCURACY.test, "test_loss", ACCURACY.validation, *ACCURACY.percentiles]
    return list(dict.fromkeys([*always, metric.test, metric.validation, *metric.percentiles]))


def group_names(metric: Metric) -> tuple[str, str]:
    """Return the names of the score columns for slow users and for the other users."""
    return f"slow_{metric.name}", f"rest_{metric.name}"


def names(metric: Metric) -> list[str]:
    """Return the names of all measures, in the order of the CSV columns."""
    first = [*score_names(ACCURACY), "slow_users", *group_names(ACCURACY), *COSTS, *TO_TARGET]
    last = [*STEPS, *DIAGNOSTICS, *PRIVACY, *score_names(metric), *group_names(metric), "guess"]
    # Users' scripts may rely on the order, so newer columns come last.
    newer = ["trips", "trips_to_target", *BALANCE, *OF_FINAL_MODEL]
    return [name for name in dict.fromkeys(first + last) if name not in newer] + newer


def history(rounds: list[RoundRow], ledger: list[LedgerRow], metric: Metric) -> list[Measures]:
    """Return a row for each round, with its scores and the total costs so far."""
    seconds = [row.fleet_seconds for row in rounds]
    clock = list(accumulate(value or 0.0 for value in seconds))
    traffic = accumulate(row.bytes_up + row.bytes_down + (row.key_bytes or 0) for row in rounds)
    timed = None not in seconds
    columns = [*score_names(ACCURACY), *DIAGNOSTICS, "mu", *score_names(metric)]
    selected = Counter(row.round for row in ledger)
    trips = accumulate(selected[row.round] for row in rounds)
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
    """Return the run's total costs, and its scores averaged over the last evaluations.

    Round 1 is evaluated only to show the starting point, so it counts only in a one-round run.
    """
    skipped = int(len(rows) * (1 - FINAL_SHARE)) if final_part_only else 1
    found = {
        name: _mean(_column(rows[skipped:], name)[-last:] or _column(rows, name)[-1:])
        for name in score_names(metric)
    }
    found |= {name: _mean(_column(rows, name)) for name in DIAGNOSTICS}
    return found | {cost: rows[-1][cost] for cost in COSTS}


def interpolate(rows: list[Measures], cost: str, name: str, points: list[float]) -> float | None:
    """Return the mean of a measure at those amounts of a cost, interpolated between evaluations."""
    known = [row for row in rows if row.get(name) is not None]
    xs, ys = ([row[key] or 0 for row in known] for key in (cost, name))
    return float(np.interp(points, xs, ys).mean()) if known else None


def to_target(
    rows: list[Measures], target: float, metric: Metric, score: str
) -> tuple[Measures, dict[str, float]]:
    """Return the costs up to the first evaluation that meets the target, and their resolutions.

    A resolution is the cost since the previous evaluation, as the target was met somewhere between.
    """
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
    """Return how far one test sample can move each score. Errors and losses have no such step."""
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


def steps(ledger: list[LedgerRow]) -> Measures:
    """Return how many local steps were planned, done, aggregated and discarded."""
    done = sum(row.steps_done for row in ledger)
    kept = sum(row.steps_done for row in ledger if row.status in ("complete", "partial"))
    planned = sum(row.steps_planned for row in ledger)
    return dict(zip(STEPS, (planned, done, kept, done - kept), strict=True))


def slow_users(users: list[UserRow], ledger: list[LedgerRow]) -> set[str]:
    """Return the slow users: those on slow devices, or else those who mostly did not finish.

    Asynchronous trips all finish, so on real nodes they are the users of the slow nodes.
    """
    if any(row.slow is not None for row in users):
        return {row.user for row in users if row.slow}
    if any(row.start_seconds is not None for row in ledger):
        silent = {row.node for row in users} - {row.node for row in ledger}
        nodes = _slow_nodes(ledger) | silent
        return {row.user for row in users if row.node in nodes}
    selected = Counter(row.user for row in ledger)
    missed = Counter(row.user for row in ledger if row.status not in ("complete", "rejected"))
    # A single miss does not make a user slow.
    return {user for user, count in missed.items() if count > max(1, selected[user] / 2)}


def balance(
    record: RunRecord, ledger: list[LedgerRow], users: list[UserRow], slow: set[str]
) -> Measures:
    """Return the mean staleness, and the slow users' shares of aggregated steps and of data.

    Each step is weighted by its update's staleness discount.
    """
    algorithm, accepted = record.config.algorithm, [row for row in ledger if row.weight]
    found: Measures = dict.fromkeys(BALANCE)
    if accepted and algorithm.is_asynchronous:
        found["staleness"] = fmean(row.staleness for row in accepted)
    if accepted and slow:
        weights = [row.steps_done * algorithm.discount(row.staleness) for row in accepted]
        found["slow_work_share"] = fmean([row.user in slow for row in accepted], weights)
        sizes = [row.train_samples for row in users]
        found["slow_data_share"] = fmean([row.user in slow for row in users], sizes)
    return found


def group_scores(users: list[UserRow], slow: set[str], metric: Metric) -> Measures:
    """Return the final scores of the slow users, the other users and the worst tenth of users."""
    ranked = sorted(user_scores(users, metric).values(), key=metric.merit)
    worst = ranked[: math.ceil(len(ranked) / 10)]
    found: Measures = {"slow_users": len(slow), "worst_tenth": _mean(worst)}
    for each in (ACCURACY, metric):
        for name, is_slow in zip(group_names(each), (True, False), strict=True):
            group = (row for row in users if row.scores and (row.user in slow) == is_slow)
            found[name] = each.pooled((r.scores.get(each.test), r.test_samples) for r in group)
    return found


def user_scores(users: list[UserRow], metric: Metric) -> dict[str, float]:
    """Return each user's final test score, if it is finite."""
    found = {row.user: _finite(row.scores.get(metric.test)) for row in users if row.scores}
    return {user: score for user, score in found.items() if score is not None}


def privacy(record: RunRecord) -> Measures:
    """Return the privacy budget that the run spent, if it is private."""
    if (spent := record.privacy) is None:
        return {}
    if spent.epsilon_if_secret is not None:
        return {"epsilon_if_secret": spent.epsilon_if_secret, "delta": spent.delta}
    return {"epsilon": math.inf if spent.epsilon is None else spent.epsilon, "delta": spent.delta}


def _slow_nodes(ledger: list[LedgerRow]) -> set[str]:
    """Return the nodes with less than half the step rate of the fastest."""
    rates = defaultdict(list)
    for row in ledger:
        if row.seconds and row.transfer_seconds is not None:
            rates[row.node].append(row.steps_done / row.seconds)
    medians = {node: median(values) for node, values in rates.items()}
    return {node for node, rate in medians.items() if 2 * rate < max(medians.values())}


def _column(rows: list[Measures], name: str) -> list[float]:
    return [value for row in rows if (value := row[name]) is not None]


def _mean(values: list[float]) -> float | None:
    return fmean(values) if values else None


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
