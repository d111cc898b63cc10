"""study.json: which run folder stands for which scenario, arm and seed."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from common.errors import InputError
from fedpace.studies.labels import Choices, label

FORMAT = 1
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
    target: float | None = None
    data: str | None = None
    """A key of the study's `prepared`."""
    error: str | None = None
    """Why the last attempt failed, which a run that never began or was killed cannot say itself."""

    @property
    def title(self) -> str:
        parts = label(self.scenario), self.arm, label(self.sweep), f"seed {self.seed}"
        return " | ".join(filter(None, parts))


class StudyRecord(BaseModel):
    format: int = FORMAT
    title: str
    last: int = Field(3, ge=1)
    baseline: str
    prepared: dict[str, dict[str, Any]] = {}
    """The source and options of each folder under data/."""
    runs: list[Entry] = Field(min_length=1)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise InputError(f"{path} is in a newer format. Upgrade fedpace to read it.")
            return cls.model_validate(fields)
        except OSError as error:
            raise InputError(f"{folder} holds no study: {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {' '.join(str(error).split())[:200]}") from error

    def write(self, folder: Path) -> None:
        draft = folder / f".draft-{FILE_NAME}"
        try:
            draft.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
            draft.replace(folder / FILE_NAME)
        finally:
            draft.unlink(missing_ok=True)
