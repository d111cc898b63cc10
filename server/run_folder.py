"""A run's folder, held by one command at a time and sound after a crash at any moment."""

import fcntl
import os
import shlex
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from common.console import err
from common.errors import InputError, RunError
from server import checkpoint, record, tables, user_states
from server.checkpoint import Checkpoint
from server.notes import Notes
from server.record import RunRecord
from server.tables import LedgerRow, RoundRow, Row, UserRow

MODEL_FILE = "model.keras"
TABLES: tuple[type[Row], ...] = (LedgerRow, RoundRow)
FILES = [record.FILE_NAME, checkpoint.FILE_NAME, MODEL_FILE]
FILES += [LedgerRow.file_name, RoundRow.file_name, UserRow.file_name]

# Checkpoints follow every round unless that would take more than this share of the time.
CHECKPOINT_SHARE = 0.03
CHECKPOINT_GAP_LIMIT = 10.0


class RunFolder:
    """Use it in a `with`, whose end records why an unfinished run stopped."""

    def __init__(self, path: Path, new: RunRecord | None = None) -> None:
        """Start the `new` run there, or else open the run that is there."""
        self.path, self._is_new = path, new is not None
        self._made_folder = self._is_new and not path.exists()
        self._latest: Checkpoint | None = None
        self._next_checkpoint = 0.0
        self.user_states = path / user_states.FOLDER_NAME
        self._safe_files: set[str] = set()
        try:
            if new:
                path.mkdir(parents=True, exist_ok=True)
            self._handle = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise InputError(f"Cannot use {path} as a run folder: {error.strerror}.") from error
        try:
            self._claim(new)
        except BaseException:
            os.close(self._handle)
            raise

    def _claim(self, new: RunRecord | None) -> None:
        try:
            # The system drops this lock with the process, so none is ever stale.
            fcntl.flock(self._handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another fedpace command is writing {self.path}.") from error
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
            os.close(self._handle)

    def rewind(self) -> Checkpoint | None:
        """The checkpoint, if any, with the tables cut back to its round."""
        path = self.path / checkpoint.FILE_NAME
        saved = Checkpoint.read(path) if path.exists() else None
        self._safe_files = saved.user_files() if saved else set()
        if not all((self.user_states / name).is_file() for name in self._safe_files):
            raise InputError(
                f"Files are missing from {self.user_states}. Put them back, or remove {path} to "
                "run again from the first round."
            )
        kept = [tables.read(self.path, kind, saved.round) if saved else [] for kind in TABLES]
        for kind, rows in zip(TABLES, kept, strict=True):
            self.write_table(kind, rows)
        self.save_record(status="running", error=None, rounds_done=saved.round if saved else 0)
        return saved

    def commit(self, ledger: list[LedgerRow], row: RoundRow, state: Checkpoint | None) -> None:
        self._append(LedgerRow, ledger)
        self._append(RoundRow, [row])
        self._latest = state or self._latest
        if (start := time.monotonic()) >= self._next_checkpoint:
            self.save_checkpoint()
            gap = (time.monotonic() - start) / CHECKPOINT_SHARE
            self._next_checkpoint = start + min(gap, CHECKPOINT_GAP_LIMIT)

    def save_checkpoint(self) -> None:
        if self._latest:
            # The tables reach the disk first, so they are never behind a checkpoint.
            for kind in TABLES:
                _sync(self.path / kind.file_name)
            needed = self._latest.user_files()
            for name in [*(needed - self._safe_files), "."] if needed else []:
                _sync(self.user_states / name)
            self._replace(checkpoint.FILE_NAME, self._latest.write)
            self._safe_files = needed
            for file in self.user_states.glob("*.npy"):
                if file.name not in needed:
                    file.unlink()
            self.save_record(rounds_done=self._latest.round)

    def save_record(self, **changes: Any) -> None:
        changed = self.record.model_copy(update=changes | {"notes": self.notes.texts})
        text = changed.model_dump_json(indent=2) + "\n"
        self._replace(record.FILE_NAME, lambda path: path.write_text(text, encoding="utf-8"))
        self.record = changed

    def save_model(self, model: Any) -> None:
        self._replace(MODEL_FILE, model.save)

    def write_table(self, kind: type[Row], rows: Iterable[Row]) -> None:
        self._replace(kind.file_name, lambda path: path.write_bytes(tables.encode(rows, kind)))

    def _append(self, kind: type[Row], rows: Iterable[Row]) -> None:
        with (self.path / kind.file_name).open("ab") as file:
            file.write(tables.encode(rows))

    def _replace(self, name: str, write: Callable[[Path], object]) -> None:
        draft = self.path / f".draft-{name}"
        try:
            write(draft)
            _sync(draft)
            draft.replace(self.path / name)
            os.fsync(self._handle)
        finally:
            draft.unlink(missing_ok=True)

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
        elif isinstance(error, RunError):
            raise RunError(f"{error} {hint}") from error

    def _resume_command(self) -> str:
        return shlex.join(["fedpace", "resume", str(self.path)])


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)
