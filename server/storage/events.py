"""A run's rounds as an event file for TensorBoard. rounds.csv is the record, and this a view."""

import time
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import RoundRow, read_rounds

PREFIX = "events.out.tfevents."
_GROUPS = ("test", "validation", "personal", "train", "bytes")


def check_available(config: Config) -> None:
    """Refuse log.tensorboard if TensorBoard is not installed."""
    if config.log.tensorboard and find_spec("tensorboard") is None:
        raise InputError("log.tensorboard needs fedpace's extra [tensorboard]. Install it.")


def log_finished(folder: Path, record: RunRecord) -> None:
    """Write the event file of a finished run that has none."""
    check_available(record.config.with_values(log={"tensorboard": True}))
    if not any(folder.glob(f"{PREFIX}*.fedpace")):
        Events(folder, read_rounds(folder, record.rounds_done))


class Events:
    """A run's event file."""

    def __init__(self, folder: Path, rounds: Iterable[RoundRow]) -> None:
        """Replace any earlier file, which may hold rounds that a crash has undone. The name is new,
        as a running TensorBoard would read on in the old one from where it was."""
        for stale in folder.glob(f"{PREFIX}*.fedpace"):
            stale.unlink()
        self._path = folder / f"{PREFIX}{time.time():.6f}.fedpace"
        rows = list(rounds)
        # Earlier rounds are dated back by their lengths, so that a wall-time axis keeps its shape.
        moment = time.time() - sum(map(_seconds, rows))
        events = [{"wall_time": moment, "file_version": "brain.Event:2"}]
        events += [_event(row, moment := moment + _seconds(row)) for row in rows]
        self._append(events)

    def add(self, row: RoundRow) -> None:
        """Append a round."""
        self._append([_event(row, time.time())])

    def _append(self, events: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(Event(**fields).SerializeToString())


def _seconds(row: RoundRow) -> float:
    return row.seconds + (row.eval_seconds or 0)


def _event(row: RoundRow, moment: float) -> dict[str, Any]:
    cells = row.model_dump(exclude={"round", "model_sha256"}, exclude_none=True)
    values = [{"tag": _tag(column), "simple_value": value} for column, value in cells.items()]
    return {"wall_time": moment, "step": row.round, "summary": {"value": values}}


def _tag(column: str) -> str:
    group, _, rest = column.partition("_")
    return f"{group}/{rest}" if group in _GROUPS else f"round/{column}"
