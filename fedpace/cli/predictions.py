"""The command that uses a trained model."""

from pathlib import Path
from typing import Annotated

import typer

from fedpace.cli.options import Run
from fedpace.common.console import out as console


def predict(
    context: typer.Context,
    run: Run,
    source: Annotated[
        Path, typer.Argument(help="Samples as `prepare` takes them, or a dataset for its test set.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The CSV file to write.")],
    id_columns: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Tables: the columns to copy. Default: all but features."),
    ] = None,
    skip_columns: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Tables: columns not to copy.")
    ] = None,
    decimal: Annotated[
        str | None, typer.Option(metavar=".|,", help="CSV: the decimal mark, if it is in doubt.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Text files: such as cp1252 or utf-16.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="Workbooks: the sheet to read.")
    ] = None,
    images: Annotated[
        str | None, typer.Option(metavar="PATH", help="LEAF JSON: where the named images are.")
    ] = None,
    user: Annotated[
        str | None, typer.Option(help="Use this user's own model. Default: each sample's user's.")
    ] = None,
    user_column: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Tables: the users' ids. Default: as prepared."),
    ] = None,
    shared: Annotated[
        bool, typer.Option("--shared", help="Use the global model, though users have their own.")
    ] = False,
    data: Annotated[
        Path | None, typer.Option(help="For fine-tuning: the run's dataset, if it is elsewhere.")
    ] = None,
) -> None:
    """Write a row for each sample: its ids, its prediction, and each class's probability."""
    from fedpace.data_prep.options import PrepareOptions
    from fedpace.runs import prediction

    flags = {name: value for name, value in context.params.items() if name in prediction.OPTIONS}
    options = PrepareOptions.model_validate(flags)
    whose = prediction.Whose(user, shared, str(data) if data else None)
    count = prediction.write_predictions(prediction.predict(run, source, options, whose), out)
    console.print(f"Wrote {count:,} prediction{'s' * (count != 1)} to {out}.")
