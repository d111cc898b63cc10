"""study.json: which run folder stands for which scenario, arm and seed."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from fedpace.common.files import read_record, write_record
from fedpace.studies.labels import Choices, label

# A study without tuning seeds is written in format 1, which older releases read.
FORMAT = 2
FILE_NAME = "study.json"


class Entry(BaseModel):
    folder: str = Field(pattern=r"^[^/]+$")
    """Within the study's. Entries whose settings come to the same share one."""
    scenario: Choices = {}
    arm: str
    arm_choices: Choices = {}
    """The grid's values that make this arm."""
    sweep: Choices = {}
    seed: int
    is_tuning: bool = False
    """Its validation score chooses a value of the sweep, and it counts for nothing else."""
    target: float | None = None
    data: str | None = None
    """A key of the study's `prepared`."""
    own_settings: dict[str, str] = {}
    """Where the run that it shares spells them differently."""
    error: str | None = None
    """Why the last attempt failed, which a run that never began or was killed cannot say itself."""

    @property
    def title(self) -> str:
        seed = f"{'tuning ' * self.is_tuning}seed {self.seed}"
        parts = label(self.scenario), self.arm, label(self.sweep), seed
        return " | ".join(filter(None, parts))


class StudyRecord(BaseModel):
    format: int = 1
    title: str
    last: int = Field(3, ge=1)
    final_part_only: bool = False
    """Whether those evaluations must lie near the end, as they must unless `last` was given."""
    baseline: str
    prepared: dict[str, dict[str, Any]] = {}
    """The source and options of each folder under data/."""
    runs: list[Entry] = Field(min_length=1)

    @classmethod
    def read(cls, folder: Path) -> Self:
        return read_record(folder / FILE_NAME, cls, FORMAT, "study")

    def write(self, folder: Path) -> None:
        write_record(folder / FILE_NAME, self)
