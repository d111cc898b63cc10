"""How stale the work that counted was, for slow users and for the rest."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fedpace.report.analysis import Scenario
from fedpace.report.figures.plot import BLUE, ORANGE, LazyFigure, legend
from fedpace.report.measures import slow_users
from fedpace.report.trial import Trial

FIGURES, BARS = 6, 40


def exhibits(scenario: Scenario) -> Iterator[LazyFigure]:
    """Each asynchronous arm's first seed."""
    arms = [arm for arm in scenario.arms if arm.chosen.values("staleness")]
    for index, arm in enumerate(arms[:FIGURES], start=1):
        trial, name = arm.chosen.counted[0], "staleness" if index == 1 else f"staleness-{index}"
        yield LazyFigure(
            name, f"{arm}, seed {trial.entry.seed}", partial(_paint, trial), height=2.4
        )


def _paint(trial: Trial, axes: Axes) -> None:
    ledger = trial.ledger()
    slow, kept = slow_users(trial.users(), ledger), [row for row in ledger if row.weight]
    most = max(row.staleness for row in kept)
    width = math.ceil((most + 1) / BARS)
    edges, entries = np.arange(0, most + width + 1, width) - 0.5, []
    for is_slow, title, colour in ((False, "the rest", BLUE), (True, "slow users", ORANGE)):
        if values := [row.staleness for row in kept if (row.user in slow) == is_slow]:
            counts = np.histogram(values, edges)[0]
            bars = axes.stairs(counts, edges, fill=True, color=colour, alpha=0.6)
            entries.append((bars, title if slow else "all users"))
    legend(axes, entries)
    axes.set(xlabel="steps that the server took meanwhile", ylabel="trips that counted")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
