"""A run's folder, held by one command at a time and sound after a crash at any moment."""

import math
import os
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from fedpace.common.console import WarningLog, err
from fedpace.common.data import schema_file
from fedpace.common.errors import FinalError, InputError, RunError
from fedpace.common.files import (
    lock_folder,
    remove_temporary_files,
    sync,
    write_atomically,
    write_record,
)
from fedpace.common.model.global_model import MODEL_FILE, WEIGHTS_FILE, WIDTHS_FOLDER, GlobalModel
from fedpace.common.model.weights import Weights, layout, sha256
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import NUMERICS_VERSION
from fedpace.common.tasks.metrics import column
from fedpace.server.state import EarlyStoppingState, ServerState
from fedpace.server.storage import (
    arrays,
    checkpoint,
    journal,
    migrations,
    publishing,
    roster,
    run_record,
    status,
    tables,
    user_table,
)
from fedpace.server.storage.arrays import StorageError
from fedpace.server.storage.client_states import StateHome
from fedpace.server.storage.events import Events
from fedpace.server.storage.journal import Journal
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.site_scores import SiteScore
from fedpace.server.storage.tables import LedgerRow, RoundRow, Row
from fedpace.server.storage.user_table import UserColumns

TABLES: tuple[type[Row], ...] = (LedgerRow, RoundRow)
FILES = [
    run_record.FILE_NAME,
    checkpoint.FILE_NAME,
    MODEL_FILE,
    WEIGHTS_FILE,
    schema_file.FILE_NAME,
]
FILES += [LedgerRow.file_name, RoundRow.file_name, user_table.FILE_NAME, roster.FILE_NAME]
FILES += [status.FILE_NAME, SiteScore.file_name]

# Checkpoints follow every round unless that would take more than this share of the time.
CHECKPOINT_SHARE = 0.03
CHECKPOINT_GAP_LIMIT = 10.0
_EVALUATION_COLUMNS = (*tables.SCORE_PREFIXES, "eval_seconds", "dissimilarity", "inexactness")


class RunFolder:
    """A run's folder, locked. Use it in a `with`, whose end records why an unfinished run
    stopped."""

    def __init__(self, path: Path, new: RunRecord | None = None) -> None:
        """Start the `new` run there, or else open the run that is there."""
        self.path, self._is_new = path, new is not None
        self._made_folder = self._is_new and not path.exists()
        self._latest: ServerState | None = None
        self._next_checkpoint = 0.0
        self._events: Events | None = None
        self.user_states = path / arrays.FOLDER_NAME
        self._safe_files: set[str] = set()
        self._safe_versions: dict[str, int] = {}
        self._journal = Journal(path)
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
        self._was_finished = not new and self.record.finished
        self.warnings = WarningLog(self.record.notes)
        if new:
            try:
                self.save_record()
            except OSError as error:
                raise InputError(f"Cannot write to {self.path}: {error.strerror}.") from error

    @property
    def has_rounds(self) -> bool:
        """Whether any round has been saved."""
        return bool(self.record.rounds_done) or (self.path / checkpoint.FILE_NAME).exists()

    @property
    def home(self) -> StateHome:
        """Where the users' state is kept."""
        return StateHome(self.user_states, self.record.id, lambda: self._safe_versions)

    @property
    def journal(self) -> Journal | None:
        """Where a round is stored before it is scored, if it could not be drawn again."""
        return self._journal if self.record.config.privacy.noise == "secret" else None

    def can_resume_after(self, error: Exception) -> bool:
        """Return whether `fedpace resume` can go on after that error has stopped the run."""
        is_undone = self._is_new and isinstance(error, InputError) and self._latest is None
        return not (self.record.finished or is_undone or isinstance(error, FinalError))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        try:
            # A finished run stays so until its further rounds have begun.
            if (isinstance(error, InputError) or self._was_finished) and self._latest is None:
                self._undo()
            elif error and not self.record.finished:
                self._stop(error)
        finally:
            os.close(self._lock)

    def rewind(self, model: GlobalModel, on_real_nodes: bool) -> ServerState:
        """Return the checkpoint's state, or else the first, with the tables cut back to its
        round."""
        path, first = self.path / checkpoint.FILE_NAME, ServerState(0, model.initial_weights())
        state = checkpoint.read(path) if path.exists() else first
        state = migrations.without_frozen(state, model.frozen, len(first.weights))
        if layout(state.weights) != layout(first.weights):
            raise InputError(f"{path} does not fit the run's model. Put the run's own file back.")
        if state.node_states and not on_real_nodes:
            raise InputError(
                "The users' state is on the disks of the run's own nodes. Resume it with those "
                "nodes, as it was started."
            )
        self._count_lost_draws(state)
        self._safe_files, self._safe_versions = arrays.files_of(state), state.node_states
        try:
            arrays.check_whole(self.user_states, self._safe_files)
            rounds = tables.read_rounds(self.path, state.round)
            ledger = tables.read_ledger(self.path, state.round, state.ledger_rows)
            # Under numerics version 1, a row has the plain digest of the full model.
            digests = (
                model.frozen.model_digest(state.weights),
                sha256(model.frozen.full(state.weights)),
            )
            if rounds and rounds[-1].model_sha256 not in digests:
                raise InputError(f"{path} is not the model that {RoundRow.file_name} describes.")
        except (InputError, StorageError) as error:
            raise InputError(
                f"{error} Put the file back, or remove {path} to run again from the first round."
            ) from error
        if not state.round:
            self.record.migrated_at_round = None
        if self.record.began_earlier and self.record.migrated_at_round is None:
            state = self._migrate(state, rounds, model)
        for name in [*FILES, journal.STATE_FILE, journal.ROWS_FILE]:
            remove_temporary_files(self.path / name)
        if not (unscored := self._journal.after(state.round)):
            self._journal.clear()
        arrays.keep_only(self.user_states, self._safe_files, state.round if unscored else math.inf)
        # First, so that a crash cannot leave a finished run that has lost its ending.
        ending = dict.fromkeys(["error", "stopped", "privacy", "model_sha256"])
        self.save_progress(state, status="running", **ending)
        for name in (MODEL_FILE, WEIGHTS_FILE, SiteScore.file_name):
            (self.path / name).unlink(missing_ok=True)
        for width, suffix in product(self.record.widths, (".keras", ".weights.h5")):
            (self.path / WIDTHS_FOLDER / f"{width:g}{suffix}").unlink(missing_ok=True)
        publishing.remove(self.path, (MODEL_FILE, WEIGHTS_FILE))
        state, rounds = _as_if_unfinished(self.record, state, rounds)
        self.write_table(LedgerRow, ledger)
        self.write_table(RoundRow, rounds)
        self._events = Events(self.path, rounds) if self.record.config.log.tensorboard else None
        return state

    def commit(self, ledger: list[LedgerRow], row: RoundRow, state: ServerState | None) -> None:
        """Append a round's rows, and save a checkpoint of `state` if one is due."""
        self._append(LedgerRow, ledger)
        self._append(RoundRow, [row])
        if self._events:
            self._events.add(row)
        self._latest = state or self._latest
        # The next round sends this one's model out, so its secret noise must be on the disk.
        if (start := time.monotonic()) >= self._next_checkpoint or self.journal:
            self.save_checkpoint()
            gap = (time.monotonic() - start) / CHECKPOINT_SHARE
            self._next_checkpoint = start + min(gap, CHECKPOINT_GAP_LIMIT)

    def save_checkpoint(self, last: bool = False) -> None:
        """Save the latest state. Unless it is the `last`, later rounds may be under way, whose
        files must stay."""
        if state := self._latest:
            # The tables reach the disk first, so they are never behind a checkpoint.
            for kind in TABLES:
                sync(self.path / kind.file_name)
            needed = arrays.files_of(state)
            for name in [*(needed - self._safe_files), "."] if needed else []:
                sync(self.user_states / name)
            self._write_checkpoint(state)
            self._safe_files, self._safe_versions = needed, state.node_states
            if self.journal and not self._journal.after(state.round):
                self._journal.clear()
            arrays.keep_only(self.user_states, needed, math.inf if last else state.round)
            self.save_progress(state)

    def save_progress(self, state: ServerState, **changes: Any) -> None:
        """Write run.json with a state's progress and any other changes."""
        if self.record.config.stop.fleet_seconds:
            changes["fleet_seconds"] = state.clock
        self.save_record(rounds_done=state.round, ledger_rows=state.ledger_rows, **changes)

    def save_record(self, **changes: Any) -> None:
        """Write run.json with those changes."""
        changed = self.record.model_copy(update=changes | {"notes": self.warnings.texts})
        write_record(self.path / run_record.FILE_NAME, changed)
        self.record = changed

    def save_models(self, model: GlobalModel, by_width: dict[float, Weights]) -> None:
        """Write the widest model as the run's own, and if there are sub-models a file for each."""
        paths = [(max(by_width), self.path / model.file_name)]
        if self.record.widths:
            (folder := self.path / WIDTHS_FOLDER).mkdir(exist_ok=True)
            suffix = model.file_name.removeprefix("model")
            paths += [(width, folder / f"{width:g}{suffix}") for width in by_width]
        for width, path in paths:
            write_atomically(path, partial(model.save, by_width[width], width=width))

    def write_table(self, kind: type[Row], rows: Iterable[Row]) -> None:
        """Replace a table."""
        write_atomically(self.path / kind.file_name, self._encode(kind, rows, header=True))

    def write_users(self, table: UserColumns) -> None:
        """Replace users.csv."""
        write = partial(user_table.write, self.record, table)
        write_atomically(self.path / user_table.FILE_NAME, write)

    def _migrate(
        self, state: ServerState, rounds: list[RoundRow], model: GlobalModel
    ) -> ServerState:
        """Go on under today's rules. The checkpoint is written here and run.json later, so a crash
        between the two only leads to the same migration again."""
        record, is_custom = self.record, bool(Plugin.named(self.record.config.model.name))
        changes = [
            *record.earlier_methods,
            *migrations.numerics_changes(record.engine, is_custom, model),
        ]
        if not any(row.panel_loss is not None for row in rounds):
            state = migrations.without_cohort_losses(state)
        if state.round:
            self._write_checkpoint(state)
        if state.round and changes:
            self.warnings.add(
                f"An earlier release ran the first {state.round} round(s), and the rest follow "
                f"today's rules. {' '.join(changes)}"
            )
            record.migrated_at_round = state.round
        else:
            record.earlier_methods = []
        record.engine = record.engine.model_copy(update={"arithmetic": NUMERICS_VERSION})
        return state

    def _write_checkpoint(self, state: ServerState) -> None:
        checkpoint.save(state, self.path / checkpoint.FILE_NAME, is_secret=bool(self.journal))

    def _count_lost_draws(self, state: ServerState) -> None:
        """Refuse to draw secret noise again for models that may have left the server. An earlier
        release saved fewer checkpoints, so the rounds that it lost are counted instead."""
        record = self.record
        if record.rounds_done > state.round and self.journal:
            raise InputError(
                f"{self.path / checkpoint.FILE_NAME} is missing or older than round "
                f"{record.rounds_done}, and drawing the noise again would spend more than the "
                "run's epsilon. Put the file back, or start a new run."
            )
        if record.redrawn_rounds is None:
            with (self.path / RoundRow.file_name).open("a+b") as file:
                file.seek(0)
                rows = sum(1 for _ in file) - 1
            # One more may have been sent out for its evaluation.
            record.redrawn_rounds = min(rows + 1, record.config.rounds) - state.round

    def _append(self, kind: type[Row], rows: Iterable[Row]) -> None:
        with (self.path / kind.file_name).open("ab") as file:
            file.write(self._encode(kind, rows, header=False))

    def _encode(self, kind: type[Row], rows: Iterable[Row], header: bool) -> bytes:
        columns = tables.columns_of(kind, self.record)
        return tables.encode(rows, columns, header=header)

    def _undo(self) -> None:
        """Leave the folder as it was, after bad input that was found before the first round."""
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
            self.save_record(
                status="interrupted" if interrupted else "failed", error=str(error) or None
            )
        hint = f"`{self._resume_command()}` continues after round {self.record.rounds_done}."
        if interrupted:
            err.print(f"Interrupted. {hint}")
        elif isinstance(error, OSError):
            raise RunError(f"Cannot write to {self.path}: {error.strerror}. {hint}") from error
        elif isinstance(error, RunError) and not isinstance(error, FinalError):
            raise RunError(f"{error} {hint}") from error

    def _resume_command(self) -> str:
        return shlex.join(["fedpace", "resume", str(self.path)])


def _as_if_unfinished(
    record: RunRecord, state: ServerState, rounds: list[RoundRow]
) -> tuple[ServerState, list[RoundRow]]:
    """Take back the evaluation that a round had only for being the last, and what early stopping
    made of it, once `rounds` has been raised."""
    if state.stopping.stopped == "time":
        return state, rounds
    config, metric, stopping = record.config, record.score, EarlyStoppingState()
    if rounds and not config.evaluates(rounds[-1].round):
        cells = rounds[-1].model_dump()
        kept = {
            key: value for key, value in cells.items() if not key.startswith(_EVALUATION_COLUMNS)
        }
        rounds = [*rounds[:-1], RoundRow.model_validate(kept)]
    watched = column(metric.validation, config.has_personal_models)
    for row in rounds:
        stopping = stopping.after(getattr(row, watched, None), config.stop, metric)
    return replace(state, stopping=stopping), rounds
