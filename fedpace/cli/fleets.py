"""The command that fits a fleet to a real run."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from fedpace.cli.options import Run
from fedpace.common.console import out as console
from fedpace.common.errors import InputError
from fedpace.server.timing import calibration


def calibrate(
    run: Run,
    out: Annotated[Path, typer.Option("--out", "-o", help="The CSV file to write.")],
) -> None:
    """Fit a fleet of devices to the ledger of a cluster or compose run."""
    devices, users, _ = fitted = calibration.fit(run)
    try:
        with out.open("x", encoding="utf-8", newline="") as file:
            file.write(calibration.as_csv(fitted))
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    columns, owners = calibration.COLUMNS[1:], Counter(user.device for user in users)
    table = Table(*columns, "users", box=box.SIMPLE_HEAD)
    for device in devices:
        cells = ("-" if (cell := getattr(device, name)) is None else str(cell) for name in columns)
        table.add_row(*cells, str(owners[device.name]))
    console.print(table)
    console.print(f"Train on this fleet with fleet.file={out}.")
