"""A run's folder, held by one command at a time and sound after a crash at any moment."""

import math
import os
import shlex
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from common.atomic_files import remove_drafts, sync, write_atomically
from common.console import err
from common.data import schema_file
from common.errors import FinalError, InputError, RunError
from common.folder_lock import lock_folder
from common.json_records import write_record
from common.model.files import MODEL_FILE, WEIGHTS_FILE
from common.model.frozen import Frozen
from common.model.global_model import GlobalModel
from common.model.weights import Weights
from server.notes import Notes
from server.state import ServerState
from server.storage import checkpoint, history, run_record, tables, user_states, user_table
from server.storage.endings import as_if_unended
from server.storage.events import Events
from server.storage.run_record import RunRecord
from server.storage.tables import LedgerRow, RoundRow, Row
from server.storage.user_states import StorageError
from server.storage.user_table import UserColumns

TABLES: tuple[type[Row], ...] = (LedgerRow, RoundRow)
FILES = [
    run_record.FILE_NAME,
    checkpoint.FILE_NAME,
    MODEL_FILE,
    WEIGHTS_FILE,
    schema_file.FILE_NAME,
]
FILES += [LedgerRow.file_name, RoundRow.file_name, user_table.FILE_NAME]

# Checkpoints follow every round unless that would take more than this share of the time.
CHECKPOINT_SHARE = 0.03
CHECKPOINT_GAP_LIMIT = 10.0


class RunFolder:
    """Use it in a `with`, whose end records why an unfinished run stopped."""

    def __init__(self, path: Path, new: RunRecord | None = None) -> None:
        """Start the `new` run there, or else open the run that is there."""
        self.path, self._is_new = path, new is not None
        self._made_folder = self._is_new and not path.exists()
        self._latest: ServerState | None = None
        self._next_checkpoint = 0.0
        self._events: Events | None = None
        self.user_states = path / user_states.FOLDER_NAME
        self._safe_files: set[str] = set()
        self._lock = lock_folder(path, "run", create=self._is_new)
        try:
            self._claim(new)
        except BaseException:
            os.close(self._lock)
            raise

    def _claim(self, new: RunRecord | None) -> None:
        if new and any((self.path / name).exists() for name in FILES):
            raise InputError(
                f"{self.path} already holds a run. Choose another folder, or continue it with "
                f"`{self._resume_command()}`."
            )
        self.record = new or RunRecord.read(self.path)
        self.notes = Notes(self.record.notes)
        if new:
            try:
                self.save_record()
            except OSError as error:
                raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            if isinstance(error, InputError) and self._latest is None:
                self._undo()
            elif error and not self.record.finished:
                self._stop(error)
        finally:
            os.close(self._lock)

    def rewind(
        self, start: ServerState, frozen: Frozen, count_ledger_rows: Callable[[int], int]
    ) -> ServerState:
        """The checkpoint, or else `start`, with the tables cut back to its round."""
        path = self.path / checkpoint.FILE_NAME
        state = checkpoint.read(path, count_ledger_rows) if path.exists() else start
        self._safe_files = user_states.files_of(state)
        try:
            user_states.check_whole(self.user_states, self._safe_files)
            rounds = history.read_rounds(self.path, state.round)
            ledger = history.read_ledger(self.path, state.round, state.ledger_rows)
            if rounds and rounds[-1].model_sha256 != frozen.model_digest(state.weights):
                raise InputError(f"{path} is not the model that {RoundRow.file_name} describes.")
        except (InputError, StorageError) as error:
            raise InputError(
                f"{error} Put the file back, or remove {path} to run again from the first round."
            ) from error
        for name in FILES:
            remove_drafts(self.path / name)
        user_states.keep_only(self.user_states, self._safe_files, math.inf)
        # First, so that a crash cannot leave a finished run that has lost its ending.
        ending = dict.fromkeys(["error", "stopped", "privacy", "model_sha256"])
        self.save_progress(state, status="running", format=run_record.FORMAT, **ending)
        for name in (MODEL_FILE, WEIGHTS_FILE):
            (self.path / name).unlink(missing_ok=True)
        state, rounds = as_if_unended(self.record, state, rounds)
        self.write_table(LedgerRow, ledger)
        self.write_table(RoundRow, rounds)
        self._events = Events(self.path, rounds) if self.record.config.log.tensorboard else None
        return state

    def commit(self, ledger: list[LedgerRow], row: RoundRow, state: ServerState | None) -> None:
        self._append(LedgerRow, ledger)
        self._append(RoundRow, [row])
        if self._events:
            self._events.add(row)
        self._latest = state or self._latest
        if (start := time.monotonic()) >= self._next_checkpoint:
            self.save_checkpoint()
            gap = (time.monotonic() - start) / CHECKPOINT_SHARE
            self._next_checkpoint = start + min(gap, CHECKPOINT_GAP_LIMIT)

    def save_checkpoint(self, last: bool = False) -> None:
        """Unless it is the `last`, later rounds may be under way, whose files must stay."""
        if state := self._latest:
            # The tables reach the disk first, so they are never behind a checkpoint.
            for kind in TABLES:
                sync(self.path / kind.file_name)
            needed = user_states.files_of(state)
            for name in [*(needed - self._safe_files), "."] if needed else []:
                sync(self.user_states / name)
            write_atomically(self.path / checkpoint.FILE_NAME, partial(checkpoint.write, state))
            self._safe_files = needed
            user_states.keep_only(self.user_states, needed, math.inf if last else state.round)
            self.save_progress(state)

    def save_progress(self, state: ServerState, **changes: Any) -> None:
        if self.record.config.stop.fleet_seconds:
            changes["fleet_seconds"] = state.clock
        self.save_record(rounds_done=state.round, ledger_rows=state.ledger_rows, **changes)

    def save_record(self, **changes: Any) -> None:
        changed = self.record.model_copy(update=changes | {"notes": self.notes.texts})
        write_record(self.path / run_record.FILE_NAME, changed)
        self.record = changed

    def save_model(self, model: GlobalModel, weights: Weights) -> None:
        write_atomically(self.path / model.file_name, partial(model.save, weights))

    def write_table(self, kind: type[Row], rows: Iterable[Row]) -> None:
        write_atomically(self.path / kind.file_name, self._encode(kind, rows, header=True))

    def write_users(self, table: UserColumns) -> None:
        write = partial(user_table.write, self.record, table)
        write_atomically(self.path / user_table.FILE_NAME, write)

    def _append(self, kind: type[Row], rows: Iterable[Row]) -> None:
        with (self.path / kind.file_name).open("ab") as file:
            file.write(self._encode(kind, rows, header=False))

    def _encode(self, kind: type[Row], rows: Iterable[Row], header: bool) -> bytes:
        columns = tables.columns_of(kind, self.record)
        return tables.encode(rows, columns, header=header)

    def _undo(self) -> None:
        """Bad input found before the first round leaves the folder as it was."""
        if self._is_new:
            for name in FILES:
                (self.path / name).unlink(missing_ok=True)
            if self._made_folder:
                with suppress(OSError):
                    self.path.rmdir()

    def _stop(self, error: BaseException) -> None:
        interrupted = isinstance(error, KeyboardInterrupt)
        with suppress(OSError):
            self.save_checkpoint()
        with suppress(OSError):
            status = "interrupted" if interrupted else "failed"
            self.save_record(status=status, error=str(error) or None)
        hint = f"`{self._resume_command()}` continues after round {self.record.rounds_done}."
        if interrupted:
            err.print(f"Interrupted. {hint}")
        elif isinstance(error, OSError):
            raise RunError(f"Cannot write to {self.path}: {error.strerror}. {hint}") from error
        elif isinstance(error, RunError) and not isinstance(error, FinalError):
            raise RunError(f"{error} {hint}") from error

    def _resume_command(self) -> str:
        return shlex.join(["fedpace", "resume", str(self.path)])
