"""Every figure that a scenario's runs allow, by the section of the page that shows it."""

from fedpace.report.analysis import Scenario
from fedpace.report.figures import comparisons, curves, staleness, sweeps, timeline
from fedpace.report.figures.plot import LazyFigure


def gallery(scenario: Scenario) -> dict[str, list[LazyFigure]]:
    return {
        "differences": list(comparisons.differences(scenario)),
        "curves": list(curves.exhibits(scenario)),
        "sweeps": list(sweeps.exhibits(scenario.tuning or scenario)),
        "decomposition": list(comparisons.decompositions(scenario)),
        "timeline": list(timeline.exhibits(scenario)),
        "staleness": list(staleness.exhibits(scenario)),
        "slow": list(comparisons.slow_users(scenario)),
    }
