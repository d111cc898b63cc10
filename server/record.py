"""run.json: what was run, where, and how it ended."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from common import environment
from common.config import Config
from common.errors import InputError
from common.models import ModelId
from server.stopping import Reason

FORMAT = 1
FILE_NAME = "run.json"


class Runtime(BaseModel):
    """Enough to start the same runtime again. It holds no secret, only where one is."""

    on: Literal["local", "cluster", "simulation", "server", "flower"] = "local"
    nodes: int | None = 1
    threads: int | None = None
    slow_nodes: int = 0
    step_rate: float | None = None
    listen: str | None = None
    credentials: str | None = None
    ray_address: str | None = None


class DatasetRecord(BaseModel):
    fingerprint: str
    users: int
    train_samples: int
    test_samples: int
    classes: int
    default_model: str


class NodeRecord(BaseModel):
    name: str
    users: int
    step_rate: float | None
    platform: str
    arithmetic: str


class PrivacyRecord(BaseModel):
    epsilon: float | None
    """None where there is no bound."""
    delta: float
    sampling: str
    noise: Literal["seeded", "secret"]


class RunRecord(BaseModel):
    format: int = FORMAT
    status: Literal["running", "complete", "interrupted", "failed", "diverged"] = "running"
    config: Config
    runtime: Runtime = Runtime()
    replay_of: str | None = None
    rounds_done: int = 0
    stopped: Reason | None = None
    privacy: PrivacyRecord | None = None
    model_sha256: str | None = None
    model: ModelId | None = None
    algorithm_sha256: str | None = None
    """Of the file, for an algorithm of one's own."""
    dataset: DatasetRecord | None = None
    versions: dict[str, str] = Field(default_factory=environment.versions)
    cpu: str = Field(default_factory=environment.cpu)
    nodes: list[NodeRecord] = []
    notes: list[str] = []
    error: str | None = None

    @property
    def finished(self) -> bool:
        return self.status in ("complete", "diverged")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        try:
            fields = json.loads(path.read_bytes())
            if fields["format"] > FORMAT:
                raise InputError(f"{path} is in a newer format. Upgrade fedpace to read it.")
            return cls.model_validate(fields)
        except OSError as error:
            raise InputError(f"{folder} holds no run: {path}: {error.strerror}.") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is damaged: {' '.join(str(error).split())[:200]}") from error
