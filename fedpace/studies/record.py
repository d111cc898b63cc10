"""study.json, which maps each scenario, arm and seed of a study to a run folder."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from fedpace.common.files import read_record, write_record
from fedpace.studies.labels import Choices, label

FORMAT = 2
FILE_NAME = "study.json"


class Entry(BaseModel):
    """One run of a study: its scenario, arm, swept value, seed and folder."""

    folder: str = Field(pattern=r"^[^/]+$")
    """The run's folder within the study's. Entries with equivalent settings share one."""
    scenario: Choices = {}
    arm: str
    arm_choices: Choices = {}
    """The grid's values that define this arm."""
    sweep: Choices = {}
    seed: int
    is_tuning: bool = False
    """Whether the run serves only to choose a swept value, by its validation score."""
    target: float | None = None
    data: str | None = None
    """A key of the study's `prepared`."""
    own_settings: dict[str, str] = {}
    """The entry's settings where they differ from those of the equivalent run that it shares."""
    error: str | None = None
    """Why the last attempt failed. A run that never started or was killed cannot record that."""

    @property
    def title(self) -> str:
        """The scenario, arm, swept value and seed in one line."""
        seed = f"{'tuning ' * self.is_tuning}seed {self.seed}"
        parts = label(self.scenario), self.arm, label(self.sweep), seed
        return " | ".join(filter(None, parts))


class StudyRecord(BaseModel):
    """The contents of study.json."""

    format: int = FORMAT
    title: str
    last: int = Field(3, ge=1)
    """How many final evaluations a run's score is the mean of."""
    final_part_only: bool = False
    """Whether those must be in the run's last quarter, which they must unless `last` was given."""
    baseline: str
    prepared: dict[str, dict[str, Any]] = {}
    """The source and options of each folder under data/."""
    runs: list[Entry] = Field(min_length=1)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read study.json, in any released format."""
        return read_record(folder / FILE_NAME, cls, FORMAT, "study")

    def write(self, folder: Path) -> None:
        """Write study.json into the folder."""
        write_record(folder / FILE_NAME, self)
