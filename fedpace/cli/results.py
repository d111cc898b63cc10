"""The commands that use a finished run: predict and calibrate."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from fedpace.cli.options import CsvOut, Run
from fedpace.common.console import out as console
from fedpace.common.errors import InputError


def _option(metavar: str, help_text: str) -> Any:
    return typer.Option(metavar=metavar, help=help_text)


# fmt: off
def predict(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(help="A run folder, or the one of `fedpace client -o`.")],
    source: Annotated[Path, typer.Argument(
        help="Samples in any format that `prepare` reads, or a dataset to predict its test set.")],
    out: CsvOut,
    id_columns: Annotated[list[str] | None, _option("A,B",
        "Tables: the columns to copy to the output. Default: all but the features.")] = None,
    skip_columns: Annotated[list[str] | None, _option("A,B",
        "Tables: columns not to copy to the output.")] = None,
    decimal: Annotated[str | None, _option(".|,",
        "CSV: the decimal mark, if the file is ambiguous.")] = None,
    encoding: Annotated[str | None, _option("NAME",
        "Text files: the encoding, such as cp1252 or utf-16.")] = None,
    sheet: Annotated[str | None, _option("NAME", "Workbooks: the sheet to read.")] = None,
    images: Annotated[str | None, _option("PATH",
        "LEAF JSON: the folder or zip of the images that it names.")] = None,
    user: Annotated[str | None, _option("TEXT",
        "Use this user's personal model. Default: that of each sample's user.")] = None,
    user_column: Annotated[str | None, _option("NAME",
        "Tables: the column of user ids. Default: the one that `prepare` used.")] = None,
    shared: Annotated[bool, typer.Option("--shared",
        help="Use the global model, even if users have personal models.")] = False,
    data: Annotated[Path | None, _option("PATH",
        "The run's dataset, if it has moved. Only fine-tuning needs it.")] = None,
) -> None:
    # fmt: on
    """Predict with a run's model, and write each sample's ids, prediction and probabilities."""
    from fedpace.data_prep.options import PrepareOptions
    from fedpace.runs import prediction

    flags = {name: value for name, value in context.params.items() if name in prediction.OPTIONS}
    options = PrepareOptions.model_validate(flags)
    choice = prediction.ModelChoice(user, shared, str(data) if data else None)
    count = prediction.write_predictions(prediction.predict(run, source, options, choice), out)
    console.print(f"Wrote {count:,} prediction{'s' * (count != 1)} to {out}.")


def calibrate(
    run: Run,
    out: CsvOut
) -> None:
    """Estimate device speeds from a cluster or compose run, and write them as a fleet file."""
    from fedpace.server.timing import calibration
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
