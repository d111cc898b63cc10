"""sites.csv: the run's model, and any that sites trained alone, as each site scores them."""

from pathlib import Path

from fedpace.server.storage import tables
from fedpace.server.storage.tables import Row


class SiteScore(Row):
    """One model's score on one site's test samples."""

    file_name = "sites.csv"

    trained_at: str = ""
    """The site that trained the model alone, or nothing for the run's own model."""
    site: str
    test_samples: int
    score: float | None = None


def read(run: Path) -> list[SiteScore]:
    """Return a run's rows. Only a finished run at real sites has any."""
    return tables.read(run, SiteScore) if (run / SiteScore.file_name).exists() else []
