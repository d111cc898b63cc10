"""Who finished, straggled or was lost in each round."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fedpace.report.analysis import Scenario
from fedpace.report.figures.plot import AMBER, GREEN, INK, ORANGE, PINK, LazyFigure, legend, wrap
from fedpace.report.wording import listing

STATUSES = {
    "complete": ("finished", "#a9c4dc"),
    "partial": ("straggled, kept", GREEN),
    "dropped": ("straggled, dropped", ORANGE),
    "late": ("late", AMBER),
    "lost": ("lost", INK),
    "rejected": ("rejected", PINK),
}
USERS_NAMED = 40
TIMELINES = 6

Events = tuple[tuple[int, str, str], ...]
"""Round, user and status."""


def exhibits(scenario: Scenario) -> Iterator[LazyFigure]:
    """Each arm's first seed. Arms whose ledgers agree share a figure."""
    alike: dict[tuple[int, Events], list[str]] = {}
    for arm in scenario.arms:
        if trial := next((t for t in arm.chosen.counted + arm.chosen.trials if t.history), None):
            events: Events = tuple((row.round, row.user, row.status) for row in trial.ledger())
            if not events:
                continue
            alike.setdefault((trial.entry.seed, events), []).append(str(arm))
    for index, ((seed, events), names) in enumerate(list(alike.items())[:TIMELINES], start=1):
        users = len({user for _, user, _ in events})
        paint, height = (_by_user, 1.6 + 0.1 * users) if users <= USERS_NAMED else (_counts, 2.4)
        name = "timeline" if index == 1 else f"timeline-{index}"
        yield LazyFigure(name, f"{listing(names)}, seed {seed}", partial(paint, events), height)


def _by_user(events: Events, axes: Axes) -> None:
    asked = Counter(user for _, user, _ in events)
    finished = Counter(user for _, user, status in events if status == "complete")
    users = sorted(asked, key=lambda user: (finished[user] / asked[user], user))
    rounds = events[-1][0]
    picture = np.ones((len(users), rounds, 3))
    for number, user, status in events:
        picture[users.index(user), number - 1] = to_rgb(STATUSES[status][1])
    extent = (0.5, rounds + 0.5, len(users) - 0.5, -0.5)
    axes.imshow(picture, aspect="auto", interpolation="none", extent=extent)
    names = [wrap(user, 18).replace("\n", " ")[:20] for user in users]
    axes.set_yticks(range(len(users)), names, fontsize=6.5)
    axes.tick_params(axis="y", length=0)
    _finish(events, axes, "users, slowest first")


def _counts(events: Events, axes: Axes) -> None:
    rounds = events[-1][0]
    counts = Counter((number, status) for number, _, status in events)
    floor, edges = np.zeros(rounds), np.arange(rounds + 1) + 0.5
    for status, (_, colour) in STATUSES.items():
        top = floor + [counts[number, status] for number in range(1, rounds + 1)]
        axes.stairs(top, edges, baseline=floor, fill=True, color=colour, linewidth=0)
        floor = top
    axes.margins(0)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    _finish(events, axes, "users")


def _finish(events: Events, axes: Axes, title: str) -> None:
    axes.set(xlabel="round", ylabel=title)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    seen = {status for _, _, status in events}
    legend(axes, [(Patch(color=c), word) for s, (word, c) in STATUSES.items() if s in seen])
