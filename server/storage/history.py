"""Reading a run's tables up to a round, having made sure that no row is missing."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from fedpace.common.config import Config
from fedpace.common.errors import InputError
from fedpace.server.storage import user_table
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import LedgerRow, RoundRow, read_ledger, read_rounds


@dataclass(frozen=True)
class History:
    """A run's finished rounds, for a replay to look up."""

    folder: Path
    users: set[str]
    rounds: dict[int, RoundRow]
    ledger: list[LedgerRow]
    config: Config
    has_panel_losses: bool

    @cached_property
    def places(self) -> dict[tuple[int, str, int], int]:
        """Of the ledger's rows, by their keys."""
        return {row.key: place for place, row in enumerate(self.ledger)}

    @cached_property
    def begun(self) -> dict[int, list[LedgerRow]]:
        """The trips that set out in each round."""
        found = defaultdict(list)
        for row in self.ledger:
            found[row.round - row.staleness].append(row)
        return found

    def left_unscored(self, number: int) -> bool:
        """Whether an evaluation was due, and the nodes were too far behind for it."""
        return self.config.evaluates(number) and self.rounds[number].eval_seconds is None

    def lacks_panel_loss(self, number: int) -> bool:
        """Whether an adaptive mu had no loss to follow then."""
        return self.has_panel_losses and self.rounds[number].panel_loss is None

    @classmethod
    def read(cls, folder: Path, rounds_needed: int) -> Self:
        record = RunRecord.read(folder)
        if record.rounds_done < rounds_needed:
            raise InputError(f"The ledger has only {record.rounds_done} rounds to replay.")
        users = {row.user for row in user_table.read(folder)}
        if record.dataset and len(users) != record.dataset.users:
            raise InputError(
                f"{folder / user_table.FILE_NAME} is cut short or was edited: it has {len(users)} "
                f"of the run's {record.dataset.users} users."
            )
        rounds = {row.round: row for row in read_rounds(folder, record.rounds_done)}
        ledger = read_ledger(folder, record.rounds_done, record.ledger_rows)
        follows = record.config.algorithm.mu_rule == "adaptive" and record.algorithm_rules > 1
        return cls(folder, users, rounds, ledger, record.config, follows)
