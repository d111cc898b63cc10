"""The list of a scenario's figures."""

from fedpace.report.figures import comparisons, curves, sweeps, trips, widths
from fedpace.report.figures.plot import LazyFigure
from fedpace.studies.analysis import Scenario


def gallery(scenario: Scenario) -> dict[str, list[LazyFigure]]:
    """Return every figure that the scenario has data for, by its section of the page."""
    return {
        "differences": list(comparisons.differences(scenario)),
        "curves": list(curves.figures(scenario)),
        "widths": list(widths.figures(scenario)),
        "sweeps": list(sweeps.figures(scenario.tuning or scenario)),
        "decomposition": list(comparisons.decompositions(scenario)),
        "timeline": list(trips.timelines(scenario)),
        "staleness": list(trips.staleness(scenario)),
        "slow": list(comparisons.slow_users(scenario)),
    }
