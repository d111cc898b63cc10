"""status.json: how each node of a run is doing. Nothing depends on it but `fedpace status`."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from fedpace.common.files import read_record

FILE_NAME, FORMAT = "status.json", 1


class NodeStatus(BaseModel):
    """One node, as the server last saw it."""

    name: str
    state: str = "away"
    step_rate: float | None = None
    """The training steps a second of its latest trip."""
    last_error: str | None = None


class Status(BaseModel):
    """The content of status.json."""

    format: int = FORMAT
    nodes: list[NodeStatus] = []


def write(run: Path, nodes: list[NodeStatus]) -> None:
    """Replace the file, without waiting for the disk. A failure must not stop the run."""
    draft = run / f"{FILE_NAME}.new"
    with suppress(OSError):
        draft.write_text(Status(nodes=nodes).model_dump_json(indent=2), encoding="utf-8")
        draft.replace(run / FILE_NAME)


def read(run: Path) -> list[NodeStatus]:
    """Return the nodes in a run's file, if it has one."""
    path = run / FILE_NAME
    return read_record(path, Status, FORMAT, "run").nodes if path.exists() else []
