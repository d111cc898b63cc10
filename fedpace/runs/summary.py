"""The table that sums up finished runs in the terminal."""

from collections import Counter
from pathlib import Path
from statistics import fmean

from rich import box
from rich.table import Table

from fedpace.common.console import out, warn
from fedpace.common.model.global_model import WIDTHS_FOLDER
from fedpace.common.node_folder import IN_RUN_FOLDER
from fedpace.common.tasks.metrics import ACCURACY, METRICS, Metric, column
from fedpace.server.storage import publishing, tables
from fedpace.server.storage.arrays import FOLDER_NAME
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import LedgerRow, RoundRow

SHOWN_LABELS = 12


def facts(folder: Path, rounds: int | None = None) -> dict[str, str]:
    """Return a run's summary as labelled cells, after its last round or after `rounds` rounds."""
    record = RunRecord.read(folder)
    rounds = record.rounds_done if rounds is None else rounds
    if not rounds:
        return {"rounds": "0", "model_sha256": str(record.model_sha256)[:16]}
    count = record.ledger_rows if rounds == record.rounds_done else None
    rows, ledger = tables.read_rounds(folder, rounds), tables.read_ledger(folder, rounds, count)
    last, metric = rows[-1], record.score
    others = record.dataset.scores if record.dataset else []
    shown = [
        metric,
        *(METRICS[name] for name in others if name in METRICS),
        *[ACCURACY] * (last.test_accuracy is not None),
        METRICS["loss"],
    ]
    parts = (name.partition("_of_") for name in others)
    by_label = [each for each in parts if each[1] and each[0] in ("accuracy", "rmse")]
    statuses = Counter(row.status for row in ledger)
    done = sum(row.steps_done for row in ledger)
    kept = sum(row.steps_done for row in ledger if row.weight)
    return {
        "rounds": str(rounds),
        **{f"test {each.title}": each.show(getattr(last, each.test, None)) for each in shown},
        **{
            f"test {METRICS[score].title} of {label}": METRICS[score].show(
                getattr(last, f"test_{score}_of_{label}", None)
            )
            for score, _, label in by_label[:SHOWN_LABELS]
        },
        **{
            f"{metric.title} at width {width:g}": metric.show(score)
            for width in record.widths
            if (score := getattr(last, metric.at_width(width), None)) is not None
        },
        **(_personal_scores(last, shown) if record.config.has_personal_models else {}),
        **({} if record.guess is None else {f"baseline {metric.title}": metric.show(record.guess)}),
        **_final_state(record, rounds),
        **_timing(record, rows, ledger),
        "steps planned": f"{sum(row.steps_planned for row in ledger):,}",
        "steps kept": f"{kept:,}",
        "steps discarded": f"{done - kept:,}",
        **{f"updates {status}": f"{count:,}" for status, count in sorted(statuses.items())},
        "model_sha256": (
            (rounds == record.rounds_done and record.model_sha256) or last.model_sha256
        )[:16],
    }


def _personal_scores(last: RoundRow, shown: list[Metric]) -> dict[str, str]:
    found = {
        f"personal {m.title}": m.show(getattr(last, column(m.test, True), None)) for m in shown
    }
    return found | {"users never trained": f"{last.personal_untrained or 0:,}"}


def _timing(record: RunRecord, rounds: list[RoundRow], ledger: list[LedgerRow]) -> dict[str, str]:
    found, seconds = {}, [row.fleet_seconds for row in rounds if row.fleet_seconds is not None]
    if len(seconds) == len(rounds):
        found["fleet time"] = f"{sum(seconds):,.{0 if sum(seconds) >= 100 else 2}f} s"
    if record.config.algorithm.is_asynchronous and any(row.weight for row in ledger):
        found["mean staleness"] = f"{fmean(row.staleness for row in ledger if row.weight):.2f}"
    return found


def _final_state(record: RunRecord, rounds: int) -> dict[str, str]:
    ending = {"stopped": str(record.stopped)} if record.stopped else {}
    if privacy := record.privacy:
        bound = "unbounded" if privacy.epsilon is None else f"{privacy.epsilon:.3g}"
        if privacy.epsilon_if_secret is not None:
            bound = "no guarantee (seeded noise)"
        ending[f"epsilon at delta {privacy.delta:g}"] = bound
    return ending if rounds == record.rounds_done else {}


def show(columns: dict[str, dict[str, str]]) -> None:
    """Print summaries side by side, each under its title."""
    table = Table("", box=box.SIMPLE_HEAD)
    for title in columns:
        table.add_column(title, justify="right")
    labels = dict.fromkeys(label for cells in columns.values() for label in cells)
    for label in sorted(labels, key=lambda label: label == "model_sha256"):
        table.add_row(label, *(cells.get(label, "-") for cells in columns.values()))
    out.print(table)


def announce(folder: Path) -> None:
    """Print a finished run's summary and where its files are."""
    cells, record = facts(folder), RunRecord.read(folder)
    show({record.config.algorithm.title: cells})
    if cells.get("steps kept") == "0":
        cause = (
            "The ledger says why." if cells["steps planned"] != "0" else "The time was up first."
        )
        warn(f"No work was kept in any round, so the model is untrained. {cause}")
    out.print(f"The model and its tables are in {folder}.")
    if record.widths:
        out.print(
            f"It has the width {record.width:g}, and each width has a file in "
            f"{folder / WIDTHS_FOLDER}."
        )
    if (privacy := record.privacy) and privacy.epsilon is not None:
        out.print(f"Epsilon is for {privacy.relation}.")
    if (public := folder / publishing.FOLDER_NAME / publishing.FILE_NAME).exists():
        out.print(f"It covers the files in {public.parent}, and no others.")
    if record.personal:
        place = next(
            (f"in its {n}" for n in (IN_RUN_FOLDER, FOLDER_NAME) if any((folder / n).glob("*"))), ""
        )
        place = "on the nodes" if record.dataset and record.dataset.tags else place
        out.print(
            f"The personal weights are {place or 'untrained'}, and `fedpace predict` uses them."
        )
