"""Fitting devices to the ledger of a run on real nodes."""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedpace.common.config import Device
from fedpace.common.errors import InputError
from fedpace.server.storage import tables, user_table
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import KEPT, LedgerRow, as_cell
from fedpace.server.storage.user_table import UserRow

COLUMNS = ("user", "name", "step_rate", "jitter", "latency", "up_mbps", "dropout")


class Fit(NamedTuple):
    """Devices that were fitted to a run."""

    devices: list[Device]
    """One for each node, or for each class of a fleet that was enforced."""
    users: list[UserRow]
    """The users, each with the name of its device."""
    with_hosts: bool
    """Whether it matters that a node's users take turns, as it does on an asynchronous schedule."""


def fit(run: Path) -> Fit:
    """Fit a device to each node of a run on real nodes."""
    record = RunRecord.read(run)
    ledger = tables.read_ledger(run, record.rounds_done, record.ledger_rows)
    modelled = record.config.fleet.is_virtual
    # A replay in which other bytes travelled has lost the times of those rounds.
    answered = [row for row in ledger if row.status in KEPT]
    retimed = record.replay_of and any(row.transfer_seconds is None for row in answered)
    if modelled or retimed or all(row.transfer_seconds is None for row in ledger):
        raise InputError(
            f"{run} holds no times of real nodes. Calibrate on a run from --on cluster, "
            "`fedpace server` or compose, with no fleet or with fleet.clock=real."
        )
    concurrency = record.config.train.concurrency or 0
    if concurrency >= len(record.nodes):
        ledger = _with_pauses(ledger)
    users = [row._replace(device=row.device or row.node) for row in user_table.read(run)]
    group_of = {user.user: user.device for user in users}
    groups = defaultdict(list)
    for row in ledger:
        groups[group_of.get(row.user)].append(row)
    uploads = sum(row.status in (*KEPT, "rejected") for row in ledger)
    rounds = tables.read_rounds(run, record.rounds_done)
    reply_bytes = sum(row.bytes_up for row in rounds) / max(1, uploads)
    # A device's rate is in steps of one full model.
    passes = record.config.algorithm.passes
    costs = defaultdict(lambda: float(passes), record.widths)
    names = sorted(set(group_of.values()))
    widths = {node.name: node.width or 1 for node in record.nodes}
    widths |= {device.name: device.width for device in record.config.fleet.members}
    devices = [
        _fit_one(run, name, groups[name], reply_bytes, costs).model_copy(
            update={"width": widths.get(name, 1)}
        )
        for name in names
    ]
    return Fit(devices, users, with_hosts=bool(concurrency))


def as_csv(fitted: Fit) -> str:
    """Return the fitted devices as a fleet file."""
    devices, users, columns = fitted.devices, fitted.users, COLUMNS + ("host",) * fitted.with_hosts
    columns += ("width",) * any(device.width < 1 for device in devices)
    by_name, text = {device.name: device.model_dump() for device in devices}, io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    for user in users:
        cells = by_name[user.device] | {"user": user.user, "host": user.node}
        writer.writerow(as_cell(cells[column]) for column in columns)
    return text.getvalue()


def _with_pauses(ledger: list[LedgerRow]) -> list[LedgerRow]:
    """Count the server's pauses between a node's trips as the link's time. A node that always has
    work pauses only while the server steps and saves, and the virtual clock knows no server."""
    found, next_start = [], dict[str, float | None]()
    for row in reversed(ledger):
        cycle = (next_start.get(row.node) or 0) - (row.start_seconds or 0)
        next_start[row.node] = row.start_seconds
        if row.seconds is not None and row.transfer_seconds is not None:
            whole = max(row.transfer_seconds, cycle - row.seconds)
            row = row.model_copy(update={"transfer_seconds": whole})
        found.append(row)
    return found


def _fit_one(
    run: Path, name: str, rows: list[LedgerRow], reply_bytes: float, costs: Mapping[float, float]
) -> Device:
    timed = [r for r in rows if r.status != "lost" and r.seconds and r.transfer_seconds is not None]
    if not any(row.steps_done for row in timed):
        raise InputError(
            f"{name} finished no step in {run}, so its speed is unknown. Let the run go on "
            "longer, or raise any deadline."
        )
    log_rates = np.log(
        [costs[row.width] * (row.steps_done or 0.5) / (row.seconds or 0) for row in timed]
    )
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
