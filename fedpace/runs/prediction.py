"""A finished run's predictions for new samples."""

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
# The schema settles the rest.
OPTIONS = {"decimal", "encoding", "sheet", "images"}
OPTIONS |= {"label_column", "user_column", "skip_columns", "id_columns"}


class Whose(NamedTuple):
    """Which model predicts. By default a sample gets its user's own, where there are such."""

    user: str | None = None
    shared: bool = False
    data: str | None = None
    """The run's dataset, for fine-tuning, if it has moved."""


def predict(
    run: Path, source: object, options: PrepareOptions, whose: Whose
) -> Iterator[dict[str, Any]]:
    """A row for each sample, in order."""
    for name in sorted(options.given - OPTIONS):
        raise InputError(f"{flag(name)} is no option of predict: the run's schema settles that.")
    record = RunRecord.read(run)
    if not saved_model(run).exists():
        raise InputError(f"{run} has no model yet. `fedpace resume` finishes the run.")
    if record.status == "diverged":
        raise InputError(f"{run} diverged, so its model predicts nothing.")
    schema, model, outputs = _schema_of(run, record), None, None
    own = _own_models(run, record, schema, whose)
    if own and (column := record.dataset and record.dataset.user_column):
        options = (
            options if "user_column" in options.given else options.looking_for_users_in(column)
        )
    without = 0
    # Some layers of the global model have then never been trained.
    is_partial = record.config.algorithm.personal not in ("none", "ditto")
    with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch:
        for x, facts, ids in model_inputs(source, schema, options, Path(scratch)):
            users = facts.get("user", []) if whose.user is None else [whose.user] * len(x)
            if own and users:
                strict = is_partial or whose.user is not None
                outputs, kinds = own.outputs(x, list(map(str, users)), strict)
                facts, without = facts | {"model": list(kinds)}, without + kinds.count(SHARED)
            elif own and is_partial:
                raise InputError(
                    "Each user of this run has a model of its own, and the samples name no user. "
                    "Give --user-column or --user, or take the global model with --shared."
                )
            else:
                without += len(x) if own else 0
                # Only now, so that a mistake in the source is told at once.
                model = model or _model_of(run, record, schema)
                outputs = np.concatenate([model(x[i : i + BATCH]) for i in range(0, len(x), BATCH)])
            columns = task_of(schema).predictions(outputs) | facts
            columns = {_apart(name, columns): values for name, values in ids.items()} | columns
            yield from (
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            )
    if outputs is None:
        raise InputError("The source has no samples to predict.")
    if without:
        warn(f"{without:,} sample(s) name no user that the run knows, and got the global model.")


def write_predictions(rows: Iterator[dict[str, Any]], out: Path) -> int:
    """Gives their number. The file appears whole or not at all."""
    if out.exists():
        raise InputError(f"{out} already exists. Choose another name.")
    count = 0

    def write(path: Path) -> None:
        nonlocal count
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            for count, row in enumerate(rows, start=1):
                writer.writerows([map(_cell, row)] if count == 1 else [])
                writer.writerow(map(_cell, row.values()))

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, write, replace=False)
    except FileExistsError as error:
        raise InputError(f"{out} already exists. Choose another name.") from error
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from error
    return count


def _apart(name: str, taken: Collection[str]) -> str:
    """A source's column may be called `prediction` too."""
    return _apart(f"source_{name}", taken) if name in taken else name


def _cell(value: Any) -> Any:
    """A class such as -1 is a number to a spreadsheet, and needs no quote."""
    if isinstance(value, str) and read_number(value, ".") is None:
        return as_cell(value)
    return f"{value:.8g}" if isinstance(value, float) else value


def _own_models(
    run: Path, record: RunRecord, schema: Schema, whose: Whose
) -> PersonalModels | None:
    has_any = record.config.has_personal_models and record.rounds_done
    if whose.user is not None and (whose.shared or not has_any):
        cause = "--shared takes the global one" if has_any else "this run's users have none"
        raise InputError(f"--user asks for a user's own model, and {cause}.")
    if whose.data and (whose.shared or not record.config.eval.finetune_epochs):
        raise InputError("--data is only for fine-tuning users' models, and none is done here.")
    return PersonalModels(run, record, schema, whose.data) if has_any and not whose.shared else None


def _schema_of(run: Path, record: RunRecord) -> Schema:
    if (run / schema_file.FILE_NAME).exists():
        return schema_file.read_schema(run)
    # The first release kept it only in the dataset.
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


def _model_of(run: Path, record: RunRecord, schema: Schema) -> Callable[[Array], Array]:
    """A function from samples to logits."""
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
            raise InputError(f"The model {name} has changed since the run, and is needed here.")
        engine = record.engine.model_copy(update={"name": backend})
        model = build_learner(name, schema, record.config.seed, engine).model
        with wrap_user_errors(failure, name):
            model.optimizer = None
            model.load_weights(file)
    head = Head[record.outputs.upper()] if record.outputs else Head.plain(schema)

    def outputs(x: Array) -> Array:
        with wrap_user_errors(failure, name):
            return np.asarray(head.logits(model(x, training=False)), np.float32)

    return outputs
