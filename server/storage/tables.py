"""The rows of a run's CSV tables, and how they are written and read."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from fedpace.common.errors import InputError
from fedpace.common.tasks.metrics import column
from fedpace.server.storage.run_record import RunRecord

Status = Literal["complete", "partial", "dropped", "late", "lost", "rejected"]
KEPT: tuple[Status, ...] = ("complete", "partial")
UNTRAINED = "personal_untrained"
SCORE_PREFIXES = ("test_", "validation_", "personal_")


class Row(BaseModel):
    """A row of one of a run's tables."""

    model_config = ConfigDict(frozen=True)
    file_name: ClassVar[str]


class LedgerRow(Row):
    """A trip, in ledger.csv."""

    file_name = "ledger.csv"

    round: int
    user: str
    node: str
    status: Status
    steps_planned: NonNegativeInt
    steps_done: NonNegativeInt = 0
    weight: NonNegativeInt = 0
    seconds: float | None = None
    note: str = ""
    transfer_seconds: float | None = None
    staleness: NonNegativeInt = 0
    repeat: NonNegativeInt = 0
    start_seconds: float | None = None
    width: float = 1
    deadline: float | None = None

    @property
    def key(self) -> tuple[int, str, int]:
        """What identifies its trip: the round in which that started, the user and the repeat."""
        return self.round - self.staleness, self.user, self.repeat


class RoundRow(Row):
    """A round, in rounds.csv. A run whose metric is not accuracy has more columns, which
    `columns_of` names."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, float]
    file_name = "rounds.csv"

    round: int
    test_accuracy: float | None = None
    test_loss: float | None = None
    train_loss: float | None = None
    seconds: float
    eval_seconds: float | None = None
    fleet_seconds: float | None = None
    bytes_up: int
    bytes_down: int
    model_sha256: str
    test_samples: int | None = None
    test_accuracy_p10: float | None = None
    test_accuracy_p50: float | None = None
    test_accuracy_p90: float | None = None
    validation_accuracy: float | None = None
    validation_loss: float | None = None
    mu: float | None = None
    dissimilarity: float | None = None
    inexactness: float | None = None
    staleness: float | None = None
    polled: int | None = None
    selection_seconds: float | None = None
    secure_seconds: float | None = None
    key_bytes: int | None = None
    clipped_values: int | None = None
    """Only runs in formats 1 to 3 have any."""
    secure_neighbours: int | None = None
    secure_threshold: int | None = None
    clip: float | None = None
    """The round's adaptive clip."""
    panel_loss: float | None = None
    panel_round: int | None = None
    """The earlier round whose model `panel_loss` is of, if the server did not wait for it."""
    personal_untrained: int | None = None
    """How many of the scored users have no personal model yet."""
    absent_nodes: str | None = None
    """The nodes that were away at the evaluation, as a JSON list, if there were any."""


R = TypeVar("R", bound=Row)

# A spreadsheet would run text that starts so. The quote is here to keep the escape reversible.
_FORMULA_STARTS = tuple("=+-@\t\r'")


def as_cell(value: Any) -> Any:
    """Return a value that a spreadsheet will not run as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def columns_of(kind: type[Row], record: RunRecord) -> list[str]:
    """Return the columns that a table has in that run."""
    if kind is not RoundRow:
        return list(kind.model_fields)
    metric, is_regression = record.score, record.dataset and record.dataset.task == "regression"
    names = ["rmse", "mae"] if is_regression else [metric.name]
    names += record.dataset.scores if record.dataset else []
    names += ["auc_bound"] * (metric.name == "auc") + [m.name for m in record.compiled_metrics]
    more = [f"{split}_{name}" for split in ("test", "validation") for name in names]
    more += [*metric.percentiles, *metric.groups * bool(record.config.fleet.members)]
    more += [metric.at_width(width) for width in record.widths]
    columns = [name for name in dict.fromkeys([*kind.model_fields, *more]) if name != UNTRAINED]
    return with_personal_columns(columns, record)


def with_personal_columns(columns: list[str], record: RunRecord) -> list[str]:
    """Return the columns with their personal twins, if the run has personal models."""
    if not record.config.has_personal_models:
        return columns
    scores = (name for name in columns if name.startswith(("test_", "validation_")))
    personal_columns = [column(name, personal=True) for name in scores if name != "test_samples"]
    return [*columns, *personal_columns, UNTRAINED]


def encode(rows: Iterable[Row], columns: list[str], *, header: bool) -> bytes:
    """Return rows as CSV."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([columns] if header else [])
    dumps = (row.model_dump() for row in rows)
    writer.writerows([as_cell(cells.get(name)) for name in columns] for cells in dumps)
    return text.getvalue().encode()


def read(
    folder: Path, kind: type[R], last_round: int | None = None, count: int | None = None
) -> list[R]:
    """Return a table's rows. Whatever follows `last_round` is ignored, as a crash may have torn
    it. With the `count` of rows up to there, the last rounds may have none."""
    path = folder / kind.file_name
    try:
        with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            lines = list(csv.DictReader(file))
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    scores = {key for key in (lines[0] if lines else ()) if key and key.startswith(SCORE_PREFIXES)}
    ours, rows = kind.model_fields.keys() | scores, list[R]()
    reached = last_round == 0
    for number, line in enumerate(lines, start=2):
        cells = {key: cell.removeprefix("'") for key, cell in line.items() if key in ours and cell}
        is_last = cells.get("round") == str(last_round)
        # A round may have no row, so a later round's or a torn row can come in place of the last.
        is_past = len(rows) == count and _is_past(line, last_round)
        if is_past or (reached and not is_last):
            break
        reached = is_last
        if cells and None in line.values():
            raise InputError(
                f"{path} is damaged at row {number}, which is cut short. Put the original back."
            )
        try:
            rows += [kind.model_validate(cells)] if cells else []
        except ValidationError as errors:
            first = errors.errors()[0]
            raise InputError(
                f"{path} is damaged at row {number}, column {first['loc'][0]}: {first['msg']}."
            ) from errors
    if last_round is not None and not (reached or count is not None):
        raise InputError(f"{path} is cut short: it does not reach round {last_round}.")
    return rows


def _is_past(line: dict[str, Any], last_round: int | None) -> bool:
    number = line.get("round") or ""
    return None in line.values() or (number.isdecimal() and int(number) > (last_round or 0))


def read_rounds(folder: Path, last: int) -> list[RoundRow]:
    """Return rounds.csv up to a round, and refuse it if one is missing."""
    rows = read(folder, RoundRow, last) if last else []
    for number, row in enumerate(rows, start=1):
        if row.round != number:
            raise InputError(
                f"{folder / RoundRow.file_name} is damaged: it has round {row.round} where round "
                f"{number} belongs."
            )
    return rows


def read_ledger(folder: Path, last: int, count: int | None) -> list[LedgerRow]:
    """Return the ledger up to a round. `count` is the number of rows that those rounds wrote, if it
    is known."""
    # The time may be up before anybody has a row in the last round.
    rows = read(folder, LedgerRow, last, count) if last else []
    if count not in (None, len(rows)):
        raise InputError(
            f"{folder / LedgerRow.file_name} is cut short or was edited: it has {len(rows)} rows "
            f"up to round {last}, and the run wrote {count}."
        )
    return rows
