"""A private round that is stored before its model leaves the server.

Drawing a round's secret noise again after a crash would release two models, and epsilon counts one.
A checkpoint follows the evaluation, which sends the model out, so the round is stored here first.
"""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedpace.common.files import read_record, write_record
from fedpace.server.state import ServerState
from fedpace.server.storage import arrays, checkpoint
from fedpace.server.storage.tables import LedgerRow

STATE_FILE, ROWS_FILE, FORMAT = "unscored.npz", "unscored.json", 1


class StoredRound(BaseModel):
    """What a round produced beside its state."""

    model_config = {"ser_json_inf_nan": "constants"}

    format: int = FORMAT
    ledger: list[LedgerRow]
    metrics: dict[str, Any]
    faults: list[str]
    warnings: list[str]
    seconds: float


class Journal:
    """The one round after the checkpoint whose model may have left the server."""

    def __init__(self, folder: Path) -> None:
        self._state, self._rows = folder / STATE_FILE, folder / ROWS_FILE

    def after(self, round_number: int) -> tuple[ServerState, StoredRound] | None:
        """Return the round that follows that one, if it is stored."""
        if not self._state.exists():
            return None
        if (state := checkpoint.read(self._state)).round != round_number + 1:
            return None
        return state, read_record(self._rows, StoredRound, FORMAT, "unscored round")

    def store(self, state: ServerState, rows: StoredRound) -> None:
        """Store a round. Its state comes last, so that a crash leaves all of it or nothing."""
        self.clear()
        arrays.sync_round(self._state.with_name(arrays.FOLDER_NAME), state)
        write_record(self._rows, rows)
        checkpoint.save(state, self._state, is_secret=True)

    def clear(self) -> None:
        """Forget the round, once a checkpoint holds it."""
        self._state.unlink(missing_ok=True)
        self._rows.unlink(missing_ok=True)
