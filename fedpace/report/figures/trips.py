"""Figures drawn from the ledger: how each round's trips ended, and how stale their updates were."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fedpace.report.figures import plot
from fedpace.report.figures.plot import LazyFigure
from fedpace.report.wording import listing
from fedpace.studies.analysis import Arm, Scenario
from fedpace.studies.measures import slow_users

# No arm has any of these colours.
STATUSES = {
    "complete": ("finished", "#c6d4e1"),
    "partial": ("partial, kept", "#f2cf3a"),
    "dropped": ("partial, dropped", "#b2182b"),
    "late": ("late", "#6a3d9a"),
    "lost": ("lost", "#000000"),
    "rejected": ("rejected", "#8c510a"),
}
MAX_FIGURES, MAX_USER_ROWS, MAX_BINS = 6, 40, 40

Trips = tuple[tuple[int, str, str], ...]
"""The round, user and status of each trip."""


def timelines(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield the trips of each arm's first seed. Arms with the same trips share a figure."""
    alike: dict[tuple[int, Trips], list[str]] = {}
    for arm in scenario.arms:
        trial = next((t for t in arm.chosen.included + arm.chosen.trials if t.history), None)
        ledger = trial.ledger() if trial else []
        trips: Trips = tuple((row.round, row.user, row.status) for row in ledger)
        if trial and trips:
            alike.setdefault((trial.entry.seed, trips), []).append(str(arm))
    for index, ((seed, trips), names) in enumerate(list(alike.items())[:MAX_FIGURES]):
        users = len({user for _, user, _ in trips})
        draw, height = (
            (_draw_users, 1.6 + 0.1 * users) if users <= MAX_USER_ROWS else (_draw_counts, 2.4)
        )
        caption = f"{listing(names)}, seed {seed}"
        yield LazyFigure(plot.numbered("timeline", index), caption, partial(draw, trips), height)


def staleness(scenario: Scenario) -> Iterator[LazyFigure]:
    """Yield a histogram of staleness for each asynchronous arm's first seed."""
    arms = [arm for arm in scenario.arms if arm.chosen.values("staleness")]
    for index, arm in enumerate(arms[:MAX_FIGURES]):
        caption = f"{arm}, seed {arm.chosen.included[0].entry.seed}"
        draw = partial(_draw_staleness, arm)
        yield LazyFigure(plot.numbered("staleness", index), caption, draw, height=2.4)


def _draw_users(trips: Trips, axes: Axes) -> None:
    selected = Counter(user for _, user, _ in trips)
    finished = Counter(user for _, user, status in trips if status == "complete")
    users = sorted(selected, key=lambda user: (finished[user] / selected[user], user))
    rounds = trips[-1][0]
    image = np.ones((len(users), rounds, 3))
    for round_number, user, status in trips:
        image[users.index(user), round_number - 1] = to_rgb(STATUSES[status][1])
    extent = (0.5, rounds + 0.5, len(users) - 0.5, -0.5)
    axes.imshow(image, aspect="auto", interpolation="none", extent=extent)
    names = [plot.wrap(user, 18).replace("\n", " ")[:20] for user in users]
    axes.set_yticks(range(len(users)), names, fontsize=6.5)
    axes.tick_params(axis="y", length=0)
    _label_timeline(trips, axes, "users, slowest first")


def _draw_counts(trips: Trips, axes: Axes) -> None:
    rounds = trips[-1][0]
    counts = Counter((round_number, status) for round_number, _, status in trips)
    bottom, edges = np.zeros(rounds), np.arange(rounds + 1) + 0.5
    for status, (_, colour) in STATUSES.items():
        top = bottom + [counts[round_number, status] for round_number in range(1, rounds + 1)]
        axes.stairs(top, edges, baseline=bottom, fill=True, color=colour, linewidth=0)
        bottom = top
    axes.margins(0)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _label_timeline(trips, axes, "number of users")


def _label_timeline(trips: Trips, axes: Axes, ylabel: str) -> None:
    axes.set(xlabel="round", ylabel=ylabel)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    seen = {status for _, _, status in trips}
    plot.legend(axes, [(Patch(color=c), text) for s, (text, c) in STATUSES.items() if s in seen])


def _draw_staleness(arm: Arm, axes: Axes) -> None:
    trial, colour = arm.chosen.included[0], plot.colour_of(arm)
    ledger = trial.ledger()
    slow, accepted = slow_users(trial.users(), ledger), [row for row in ledger if row.weight]
    most = max(row.staleness for row in accepted)
    width = math.ceil((most + 1) / MAX_BINS)
    edges, entries = np.arange(0, most + width + 1, width) - 0.5, []
    for is_slow, title in ((False, "other users" if slow else "all users"), (True, "slow users")):
        if values := [row.staleness for row in accepted if (row.user in slow) == is_slow]:
            counts = np.histogram(values, edges)[0]
            alpha, line = (1.0, 1.6) if is_slow else (plot.PALE, 0.0)
            bars = axes.stairs(counts, edges, color=colour, fill=not is_slow, alpha=alpha, lw=line)
            entries.append((bars, title))
    plot.legend(axes, entries)
    axes.set(xlabel="staleness (server steps during the trip)", ylabel="aggregated updates")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
