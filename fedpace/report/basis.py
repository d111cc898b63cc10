"""Putting runs on one footing where their rounds are not alike: at equal time, or equal trips."""

from typing import NamedTuple

import numpy as np

from fedpace.common.tasks.metrics import ACCURACY
from fedpace.report import measures
from fedpace.report.measures import COSTS, FINAL_SHARE, Measures
from fedpace.report.trial import Trial


class ComparisonBasis(NamedTuple):
    cost: str
    amount: float
    moments: list[float]
    """At which the scores are read off. The first is `amount`."""
    shortest: str | None
    """The arm that sets the amount, if that leaves out much of another."""


def footing_of(trials: list[Trial], last: int) -> ComparisonBasis | None:
    """As far as the shortest run goes. One that stopped on its score keeps that score."""
    records = [trial.record for trial in trials if trial.record]
    if not any(r.config.algorithm.is_asynchronous or r.config.stop.fleet_seconds for r in records):
        return None
    # It has no devices, and makes no trips.
    begun = [trial for trial in trials if trial.history and trial.baseline != "central"]
    if not (complete := [trial for trial in begun if trial.status == "complete"] or begun):
        return None
    timed = all(trial.history[-1]["fleet_seconds"] is not None for trial in complete)
    cost = "fleet_seconds" if timed else "trips"

    def end(trial: Trial) -> float:
        return trial.history[-1][cost] or 0

    full = [trial for trial in complete if trial.record and trial.record.stopped in (None, "time")]
    setter = min(full, key=end) if full else max(complete, key=end)
    moments = (end(setter) * (1 - FINAL_SHARE * np.arange(last) / last)).tolist()
    # Before its first round has ended, a run has no score.
    ready = max(trial.history[0][cost] or 0 for trial in complete)
    moments = moments[:1] + [moment for moment in moments[1:] if moment >= ready]
    is_short = max(map(end, complete)) > 1.25 * end(setter)
    return ComparisonBasis(cost, end(setter), moments, setter.entry.arm if is_short else None)


def level(trial: Trial, footing: ComparisonBasis) -> None:
    """Measure it as it stood then. Its score is read off between evaluations, so that evaluating
    more often is no advantage."""
    cost, amount, moments, _ = footing
    rows, metric = trial.history, trial.metric
    if not (trial.record and rows) or rows[-1][cost] is None:
        return
    if not (within := [row for row in rows if (row[cost] or 0) <= amount * (1 + 1e-9)]):
        trial.measures, trial.ran_on = {}, True
        return
    found = {name: _at(rows, cost, name, moments) for name in measures.score_names(metric)}
    if len(within) < len(rows):
        ledger, users, trial.ran_on = trial.ledger(), trial.users(), True
        slow = measures.slow_users(users, ledger)
        ledger = [row for row in ledger if row.round <= len(within)]
        found |= {name: within[-1][name] for name in COSTS} | measures.work(ledger)
        found |= measures.balance(trial.record, ledger, users, slow)
        # These are known only of the final model.
        found |= dict.fromkeys(("worst_tenth", "global_score", "untrained_users"))
        for name in (*measures.group_names(ACCURACY), *measures.group_names(metric)):
            found[name] = _at(rows, cost, name, moments[:1])
        if target := trial.entry.target:
            found |= measures.to_target(within, target, metric, trial.target_score)[0]
    trial.measures |= found


def _at(rows: list[Measures], cost: str, name: str, moments: list[float]) -> float | None:
    known = [row for row in rows if row.get(name) is not None]
    across, up = ([row[key] or 0 for row in known] for key in (cost, name))
    return float(np.interp(moments, across, up).mean()) if known else None
