"""An arm has one colour in all the figures of a report."""

import pytest
from matplotlib.colors import to_hex

import fedpace
from fedpace.report.figures.plot import ARM_COLOURS, INK
from fedpace.report.figures.trips import STATUSES
from tests.support.handmade import HandmadeStudy, write_csv

# More than one panel of curves holds.
ARMS = list("ABCDEFGH")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """G is swept, H is asynchronous, and the last scenario has neither B nor the baseline."""
    made = HandmadeStudy(tmp_path_factory.mktemp("study"))
    users = {name: {"test_accuracy": 0.5, "slow": name == "ann"} for name in ("ann", "bob")}
    trip = {"round": 1, "user": "ann", "node": "n", "status": "complete", "weight": 1}
    for share, arms in ((0.1, ARMS), (0.9, ARMS[:1:-1])):
        for rank, arm in enumerate(arms):
            entry = {"scenario": {"stragglers.share": share}}
            config = {"algorithm": {"name": "fedbuff"}} if arm == "H" else {}
            run = {"users": users, "config": config}
            sweeps = [{"sweep": {"train.lr": lr}} for lr in (0.1, 1)] if arm == "G" else [{}]
            for sweep in sweeps:
                folder = made.add(arm, 0, [0.1 + rank / 10], entry=entry | sweep, **run)
                write_csv(folder / "ledger.csv", [trip | {"steps_planned": 1, "steps_done": 1}])
                if sweep:
                    made.add(arm, 9, [0.5], entry=entry | sweep | {"is_tuning": True}, **run)
    return fedpace.load(made.folder)


def legend_colours(figure):
    (legend,) = figure.legends
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return [(text.get_text(), to_hex(line.get_color())) for text, line in pairs]


def row_colours(figure):
    (axes,) = figure.axes
    names = [label.get_text() for label in axes.get_yticklabels()]
    rows = [(bar.get_center()[1], bar.get_facecolor()) for bar in axes.patches]
    rows += [(line.get_ydata()[0], line.get_color()) for line in axes.lines[1:]]
    return [(names[round(y)], to_hex(colour)) for y, colour in rows]


def test_an_arm_has_one_colour_that_no_other_arm_has(study):
    found, drawn = set(), set()
    for scenario in study.scenarios:
        for name in study.plots(scenario):
            if name.startswith("timeline"):
                continue
            figure = study.plot(name, scenario)
            if name == "sweep":
                pairs = [("G", to_hex(line.get_color())) for line in figure.axes[0].lines]
            elif name == "staleness":
                pairs = [("H", to_hex(bars.get_edgecolor())) for bars in figure.axes[0].patches]
            else:
                by_row = name in ("differences", "slow-users")
                pairs = (row_colours if by_row else legend_colours)(figure)
            assert pairs, name
            found |= {(label[0], colour) for label, colour in pairs}
            drawn.add(name)
    assert {"across", "accuracy-2", "differences", "slow-users", "staleness", "sweep"} <= drawn
    assert sorted(arm for arm, _ in found) == ARMS
    assert len({colour for _, colour in found}) == len(ARMS)


def test_arms_that_differ_in_mu_keep_their_colours_in_its_sweep(tmp_path):
    made = HandmadeStudy(tmp_path)
    for mu in (0, 0.1, 1):
        made.add(f"mu={mu}", 0, [0.5], entry={"arm_choices": {"algorithm.mu": mu}})
    study = fedpace.load(tmp_path)
    points = study.plot("sweep").axes[0].collections[-1]
    expected = [colour for _, colour in legend_colours(study.plot("accuracy"))]
    assert list(map(to_hex, points.get_facecolor())) == expected


def test_no_status_of_a_trip_has_an_arms_colour():
    colours = [INK, *ARM_COLOURS, *(colour for _, colour in STATUSES.values())]
    assert len(set(colours)) == len(colours)
