"""A report's tables of real sites: one row for each, and each site's own model at the others."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from fedpace.server.storage import site_scores
from fedpace.studies.analysis import Scenario

Rows = list[dict[str, str]]


@dataclass(frozen=True)
class SiteTables:
    """The tables of one scenario. A score is the mean over an arm's seeds."""

    by_site: Rows
    matrix: Rows

    @classmethod
    def of(cls, scenario: Scenario) -> Self:
        """Read the scores that the scenario's runs have. Own models are the baseline arm's."""
        scores, samples, joined = defaultdict(list), dict[str, int](), dict[str, int]()
        for arm in scenario.arms:
            for trial in arm.chosen.trials:
                rows = site_scores.read(trial.folder) if trial.status == "complete" else []
                samples |= {row.site: row.test_samples for row in rows}
                joined |= (
                    {n.name: n.first_round for n in trial.record.nodes} if trial.record else {}
                )
                for row in rows:
                    if row.score is not None and (arm is scenario.baseline or not row.trained_at):
                        scores[arm.title, row.trained_at, row.site].append(row.score)

        def cell(arm: str, trained_at: str, site: str) -> str:
            values = scores.get((arm, trained_at, site))
            return scenario.metric.show(fmean(values) if values else None)

        baseline, sites = scenario.baseline.title, sorted(samples)
        owners = sorted({trained_at for _, trained_at, _ in scores} - {""})
        by_site = [
            {
                "site": site,
                "test samples": f"{samples[site]:,}",
                "from round": f"{joined.get(site, 1):,}",
            }
            | {arm.title: cell(arm.title, "", site) for arm in scenario.arms}
            | ({"alone": cell(baseline, site, site)} if owners else {})
            for site in sites
        ]
        matrix = [
            {"trained at": owner or "all sites together"}
            | {f"scored at {site}": cell(baseline, owner, site) for site in sites}
            for owner in ([*owners, ""] if owners else [])
        ]
        return cls(by_site, matrix)
