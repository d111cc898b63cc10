"""Predicting new samples with a finished run's model."""

import csv
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedpace.common.console import warn
from fedpace.common.data import schema_file
from fedpace.common.data.cells import read_number
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.files import write_atomically
from fedpace.common.model.backends import load_backend, loaded_backend
from fedpace.common.model.global_model import saved_model
from fedpace.common.model.identity import ModelId
from fedpace.common.model.keras_model import build_learner
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.tasks.registry import task_of
from fedpace.data_prep.builtin import builtin_dataset
from fedpace.data_prep.options import PrepareOptions, flag
from fedpace.data_prep.raw_samples import model_inputs
from fedpace.data_prep.source import Array
from fedpace.runs.personal_models import SHARED, PersonalModels
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import as_cell

BATCH = 128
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
    record = RunRecord.read(run)
    if not saved_model(run).exists():
        raise InputError(f"{run} has no model yet. `fedpace resume` finishes the run.")
    if record.status == "diverged":
        raise InputError(
            f"{run} diverged, so its model cannot predict. Train with a lower train.lr."
        )
    schema, model, outputs = _schema_of(run, record), None, None
    personal = _personal_models(run, record, schema, choice)
    if personal and (column := record.dataset and record.dataset.user_column):
        options = (
            options if "user_column" in options.given else options.with_default_user_column(column)
        )
    n_global = 0
    # With personal layers, those of the global model have never been trained.
    has_personal_layers = record.config.algorithm.personal not in ("none", "ditto")
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        for x, details, ids in model_inputs(source, schema, options, Path(scratch)):
            users = details.get("user", []) if choice.user is None else [choice.user] * len(x)
            if personal and users:
                strict = has_personal_layers or choice.user is not None
                outputs, kinds = personal.outputs(x, list(map(str, users)), strict)
                details, n_global = details | {"model": list(kinds)}, n_global + kinds.count(SHARED)
            elif personal and has_personal_layers:
                raise InputError(
                    "Each user of this run has a personal model, and the samples name no user. "
                    "Give --user-column or --user, or use the global model with --shared."
                )
            else:
                n_global += len(x) if personal else 0
                # Keras loads late, so that an error in the source is reported at once.
                model = model or _load_model(run, record, schema)
                outputs = np.concatenate([model(x[i : i + BATCH]) for i in range(0, len(x), BATCH)])
            columns = task_of(schema).predictions(outputs) | details
            columns = {
                _unused_name(name, columns): values for name, values in ids.items()
            } | columns
            yield from (
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            )
    if outputs is None:
        raise InputError("The source has no samples to predict.")
    if n_global:
        warn(f"{n_global:,} sample(s) name no user that the run knows, and got the global model.")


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


def _load_model(run: Path, record: RunRecord, schema: Schema) -> Callable[[Array], Array]:
    """Load the run's global model as a function from samples to logits."""
    # A saved model opens on either backend.
    load_backend(backend := loaded_backend() or record.config.train.engine)
    import keras

    from fedpace.common.model.learning.heads import Head

    name, file, model = record.config.model.name or schema.default_model, saved_model(run), None
    failure = f"The model in {file} fails"
    # Custom layers need their classes, which only the model's own file has.
    with suppress(Exception):
        model = keras.saving.load_model(file, compile=False)
    if model is None:
        if ModelId.of(name) != record.model:
            raise InputError(
                f"The model {name} has changed since the run, and {file.name} cannot be loaded "
                "without its custom layers. Restore the original."
            )
        engine = record.engine.model_copy(update={"name": backend})
        model = build_learner(name, schema, record.config.seed, engine, width=record.width).model
        with wrap_user_errors(failure, name):
            model.optimizer = None
            model.load_weights(file)
    head = Head[record.outputs.upper()] if record.outputs else Head.plain(schema)

    def outputs(x: Array) -> Array:
        with wrap_user_errors(failure, name):
            return np.asarray(head.logits(model(x, training=False)), np.float32)

    return outputs
