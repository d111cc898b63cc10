"""advice.json, which remembers every trial so that a search can go on where it stopped."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from fedpace.common.files import read_record, write_record
from fedpace.common.tasks.metrics import Metric

FORMAT = 1
FILE_NAME = "advice.json"


class Profile(BaseModel):
    """What a run of one step showed about the data and the model."""

    users: int
    """The users who have training samples."""
    samples: int
    sizes: list[int]
    """Evenly spaced quantiles of those users' numbers of training samples."""
    lr: float
    """The learning rate that the model trains with if none is given."""
    optimizer: dict[str, str | float]
    """The keys, besides the rate, that stand for the model's compiled optimiser."""
    bytes_down: int
    bytes_up: int
    metric: Metric


class Outcome(BaseModel):
    """How one run of a trial ended. It has no test score, so that nothing can choose by one."""

    status: Literal["complete", "diverged", "untrained", "refused"]
    """`untrained` means that no update was accepted within the budget."""
    score: float | None = None
    """The mean of the last validation scores."""
    loss: float | None = None
    """The mean of the last validation losses."""
    reason: str | None = None
    """Why the settings were refused."""


class AdviceRecord(BaseModel):
    """The contents of advice.json. Each entry is under the digest of its run's settings."""

    format: int = FORMAT
    question: str | None = None
    """The digest of the data and the settings that best.toml answers, once there is one."""
    profiles: dict[str, Profile] = {}
    outcomes: dict[str, Outcome] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read advice.json, in any released format."""
        return read_record(folder / FILE_NAME, cls, FORMAT, "advice")

    def write(self, folder: Path) -> None:
        """Write advice.json into the folder."""
        write_record(folder / FILE_NAME, self)
