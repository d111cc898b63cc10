"""Fitting devices to the ledger of a run on real nodes."""

import csv
import io
from collections import defaultdict
from pathlib import Path

import numpy as np

from common.config import Device
from common.errors import InputError
from server.storage import history, tables
from server.storage.run_record import RunRecord
from server.storage.tables import KEPT, LedgerRow, UserRow, as_cell

COLUMNS = ("user", "name", "step_rate", "jitter", "latency", "up_mbps", "dropout")


def fit(run: Path) -> tuple[list[Device], list[UserRow]]:
    """A device for each node, or for each class of a fleet that was enforced. With them come
    the run's users, whose `device` names theirs."""
    record = RunRecord.read(run)
    ledger = history.read_ledger(run, record.rounds_done, record.ledger_rows)
    modelled = record.config.fleet.devices and record.config.fleet.clock == "virtual"
    # A replay in which other bytes travelled has lost the times of those rounds.
    answered = [row for row in ledger if row.status in KEPT]
    retimed = record.replay_of and any(row.transfer_seconds is None for row in answered)
    if modelled or retimed or all(row.transfer_seconds is None for row in ledger):
        raise InputError(
            f"{run} holds no times of real nodes. Calibrate on a run from --on cluster, "
            "`fedpace server` or compose, with no fleet or with fleet.clock=real."
        )
    users = [u.model_copy(update={"device": u.device or u.node}) for u in tables.read(run, UserRow)]
    group_of = {user.user: user.device for user in users}
    groups = defaultdict(list)
    for row in ledger:
        groups[group_of.get(row.user)].append(row)
    uploads = sum(row.status in (*KEPT, "rejected") for row in ledger)
    rounds = history.read_rounds(run, record.rounds_done)
    reply_bytes = sum(row.bytes_up for row in rounds) / max(1, uploads)
    names = sorted(set(group_of.values()))
    return [_fit_one(run, name, groups[name], reply_bytes) for name in names], users


def as_csv(devices: list[Device], users: list[UserRow]) -> str:
    by_name, text = {device.name: device.model_dump() for device in devices}, io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for user in users:
        cells = by_name[user.device] | {"user": user.user}
        writer.writerow(as_cell(cells[column]) for column in COLUMNS)
    return text.getvalue()


def _fit_one(run: Path, name: str, rows: list[LedgerRow], reply_bytes: float) -> Device:
    timed = [r for r in rows if r.status != "lost" and r.seconds and r.transfer_seconds is not None]
    if not any(row.steps_done for row in timed):
        raise InputError(
            f"{name} finished no step in {run}, so its speed is unknown. Run more rounds, or "
            "with a longer deadline."
        )
    log_rates = np.log([(row.steps_done or 0.5) / (row.seconds or 0) for row in timed])
    sent = [row.transfer_seconds or 0 for row in timed if row.status != "dropped"]
    unsent = [row.transfer_seconds or 0 for row in timed if row.status == "dropped"]
    # All messages down have one size, so that link's speed cannot be told from latency.
    both_ways = float(np.mean(unsent or sent))
    upload = float(np.mean(sent)) - both_ways if sent and unsent else 0.0
    return Device(
        name=name,
        step_rate=_rounded(np.exp(log_rates.mean())),
        jitter=min(3, _rounded(log_rates.std())),
        latency=_rounded(both_ways / 2),
        up_mbps=_rounded(8 * reply_bytes / upload / 1e6) if upload > 0 else None,
        dropout=_rounded(1 - len(timed) / len(rows)),
    )


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")
