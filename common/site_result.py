"""result.json: what a site took home from a run, beside the model and its schema."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fedpace.common.files import read_record
from fedpace.common.model.identity import ModelId
from fedpace.common.model.options import ModelOptions

FILE_NAME, FORMAT = "result.json", 1


class SiteScores(BaseModel):
    """Scores on the site's own test samples."""

    metric: str
    test_samples: int
    federated: float | None = None
    alone: float | None = None
    """That of a model which was trained on the site's data alone."""
    interval: tuple[float, float] | None = None
    """The 95% confidence interval of `federated` less `alone`."""
    verdict: str | None = None


class SiteResult(BaseModel):
    """The content of result.json."""

    format: int = FORMAT
    run: str
    rounds: int
    model_name: str
    """The model's name on this machine."""
    model: ModelId
    options: ModelOptions = ModelOptions()
    file_sha256: str
    engine: str
    seed: int
    outputs: str
    width: float
    lacks_personal_layers: bool
    """Whether the saved model has untrained layers, as the site's users each have their own."""
    scores: SiteScores

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the result in a folder."""
        return read_record(folder / FILE_NAME, cls, FORMAT, "site's result")
