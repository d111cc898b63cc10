"""Predicting new samples with the model of a run, or with one that a site has received."""

import csv
import json
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fedpace.common import site_result
from fedpace.common.console import warn
from fedpace.common.data import schema_file
from fedpace.common.data.cells import read_number
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.files import write_atomically
from fedpace.common.model.global_model import saved_model
from fedpace.common.model.text import Cuts
from fedpace.common.site_result import SiteResult
from fedpace.common.tasks.registry import task_of
from fedpace.data_prep.builtin import builtin_dataset
from fedpace.data_prep.options import PrepareOptions, flag
from fedpace.data_prep.raw_samples import model_inputs
from fedpace.runs.personal_models import SHARED, PersonalModels
from fedpace.runs.trained import SavedModel
from fedpace.server.storage import checkpoint, run_record
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import as_cell

# The run's schema decides the other options of `prepare`.
OPTIONS = {"decimal", "encoding", "sheet", "images"}
OPTIONS |= {"label_column", "user_column", "skip_columns", "id_columns"}


class ModelChoice(NamedTuple):
    """Which model predicts. By default a sample gets its user's personal model, if there is one."""

    user: str | None = None
    shared: bool = False
    data: str | None = None
    """The path of the run's dataset, if it has moved. Only fine-tuning needs it."""


def predict(
    run: Path, source: object, options: PrepareOptions, choice: ModelChoice
) -> Iterator[dict[str, Any]]:
    """Yield a row of predictions for each sample of the source, in order."""
    for name in sorted(options.given - OPTIONS):
        raise InputError(
            f"{flag(name)} is no option of predict: the run's schema decides it. Omit it."
        )
    schema, saved, personal = _open(run, choice)
    model, outputs = None, None
    if personal and (column := personal.user_column) and "user_column" not in options.given:
        options = options.with_default_user_column(column)
    n_global, cuts = 0, Cuts()
    # With personal layers, those of the global model have never been trained.
    has_personal_layers = bool(personal and personal.has_own_layers)
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        for x, details, ids, texts in model_inputs(source, schema, options, Path(scratch)):
            users = details.get("user", []) if choice.user is None else [choice.user] * len(x)
            if personal and users:
                strict = has_personal_layers or choice.user is not None
                outputs, kinds = personal.outputs(x, texts, list(map(str, users)), strict)
                details, n_global = details | {"model": list(kinds)}, n_global + kinds.count(SHARED)
            elif personal and has_personal_layers:
                raise InputError(
                    "Each user of this run has a personal model, and the samples name no user. "
                    "Give --user-column or --user, or use the global model with --shared."
                )
            else:
                n_global += len(x) if personal else 0
                # Keras loads late, so that an error in the source is reported at once.
                model = model or saved(Path(scratch)).load(schema)
                outputs = model(x, texts)
            text = model.text if model else personal and personal.text
            cuts = cuts.plus(text.cuts(texts)) if text else cuts
            columns = task_of(schema).predictions(outputs) | details
            columns = {
                _unused_name(name, columns): values for name, values in ids.items()
            } | columns
            yield from (
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            )
    if outputs is None:
        raise InputError("The source has no samples to predict.")
    for warning in cuts.warnings():
        warn(warning)
    if n_global:
        warn(f"{n_global:,} sample(s) name no user that the run knows, and got the global model.")


def keras_model(run: Path) -> Any:
    """Return a run's global model as Keras has it."""
    schema, saved, _ = _open(run, ModelChoice(None, True, None))
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        return saved(Path(scratch)).keras_model(schema)


def _open(
    folder: Path, choice: ModelChoice
) -> tuple[Schema, Callable[[Path], SavedModel], PersonalModels | None]:
    """Return a folder's schema, a maker of its model, and any personal models."""
    if (folder / site_result.FILE_NAME).exists() and not (folder / run_record.FILE_NAME).exists():
        result = SiteResult.read(folder)
        if (
            choice.user is not None
            or choice.data
            or (result.lacks_personal_layers and not choice.shared)
        ):
            raise InputError(
                f"{folder} holds one model, and none for each of the site's users. Predict with a "
                "copy of the server's run folder, or take this model as it is with --shared."
            )
        saved = SavedModel.of_site(folder, result)
        return schema_file.read_schema(folder), lambda _: saved, None
    record = RunRecord.read(folder)
    if record.status == "diverged":
        raise InputError(
            f"{folder} diverged, so its model cannot predict. Train with a lower train.lr."
        )
    if not saved_model(folder).exists():
        if record.finished or not (record.rounds_done and (folder / checkpoint.FILE_NAME).exists()):
            remedy = "Put its file back" if record.finished else "`fedpace resume` finishes the run"
            raise InputError(f"{folder} has no model{' yet' * (not record.finished)}. {remedy}.")
        warn(
            f"The run is unfinished, so this is the model of its checkpoint after round "
            f"{record.rounds_done:,}."
        )
    schema = _schema_of(folder, record)
    of_run = partial(SavedModel.of_run, folder, record, schema)
    return schema, of_run, _personal_models(folder, record, schema, choice)


def write_predictions(rows: Iterator[dict[str, Any]], out: Path) -> int:
    """Write the rows to a new CSV file, atomically, and return their number."""
    count = 0

    def write(path: Path) -> None:
        nonlocal count
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            for count, row in enumerate(rows, start=1):
                writer.writerows([map(_cell, row)] if count == 1 else [])
                writer.writerow(map(_cell, row.values()))

    try:
        if out.exists():
            raise FileExistsError
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, write, replace=False)
    except FileExistsError as error:
        raise InputError(f"{out} already exists. Choose another name.") from error
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    return count


def _unused_name(name: str, taken: Collection[str]) -> str:
    """Prefix a source column's name until it differs from those of the output columns."""
    return _unused_name(f"source_{name}", taken) if name in taken else name


def _cell(value: Any) -> Any:
    """Format a value for CSV. A class such as -1 is a number, so it is not escaped."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if isinstance(value, str) and read_number(value, ".") is None:
        return as_cell(value)
    return f"{value:.8g}" if isinstance(value, float) else value


def _personal_models(
    run: Path, record: RunRecord, schema: Schema, choice: ModelChoice
) -> PersonalModels | None:
    has_any = record.config.has_personal_models and record.rounds_done
    if choice.user is not None and (choice.shared or not has_any):
        cause = "--shared asks for the global one" if has_any else "this run's users have none"
        raise InputError(f"--user asks for a personal model, and {cause}. Leave it out.")
    if choice.data and (choice.shared or not record.config.eval.finetune_epochs):
        raise InputError("--data is only for fine-tuning, which is not done here. Leave it out.")
    return (
        PersonalModels(run, record, schema, choice.data) if has_any and not choice.shared else None
    )


def _schema_of(run: Path, record: RunRecord) -> Schema:
    if (run / schema_file.FILE_NAME).exists():
        return schema_file.read_schema(run)
    # The first release stored the schema only in the dataset.
    path = record.config.data.path
    if path is None and record.runtime.on not in ("server", "flower"):
        with closing(builtin_dataset()) as dataset:
            return dataset.schema
    if path and Path(path).exists():
        return schema_file.read_schema(Path(path))
    raise InputError(
        f"{run} has no {schema_file.FILE_NAME}, and its dataset is not here. "
        "`fedpace replay RUN --data DATA -o NEW` makes a run that has one."
    )
