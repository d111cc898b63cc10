"""An earlier run's ledger, as the source of each user's steps."""

from pathlib import Path

from common.errors import InputError
from server import tables
from server.planning import Job
from server.tables import LedgerRow, RoundRow, UserRow


class Recording:
    def __init__(self, folder: Path, rounds: int) -> None:
        self._folder = folder
        self.users = {row.user for row in tables.read(folder, UserRow)}
        self.rounds = {row.round: row for row in tables.read(folder, RoundRow, rounds)}
        self._rows = {(row.round, row.user): row for row in tables.read(folder, LedgerRow, rounds)}
        if missing := set(range(1, rounds + 1)) - self.rounds.keys():
            raise InputError(f"{folder / RoundRow.file_name} lacks round {min(missing)}.")

    def row(self, number: int, job: Job) -> LedgerRow:
        row = self._rows.get((number, job.user))
        if row is None or not row.steps_done <= row.steps_planned == job.steps_planned:
            raise InputError(
                f"{self._folder / LedgerRow.file_name} has no row for round {number}, user "
                f"{job.user!r} with {job.steps_planned} planned steps. Was it edited?"
            )
        return row
