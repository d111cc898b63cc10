"""Reading samples to predict as `prepare` reads them, and converting them to model inputs."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedpace.common.data.agreement import misfits
from fedpace.common.data.annotations import ID_PREFIX, ROW
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.differences import differences
from fedpace.common.data.moments import filled_and_scaled
from fedpace.common.data.samples import Samples
from fedpace.common.data.schema import Schema
from fedpace.common.data.views import DatasetView, View
from fedpace.common.errors import InputError
from fedpace.common.tasks.registry import task_of
from fedpace.data_prep.options import PrepareOptions
from fedpace.data_prep.pipeline import check_source_options
from fedpace.data_prep.prepare import check_like
from fedpace.data_prep.source import Array, Source, User, join
from fedpace.data_prep.sources import name_of, open_source, prepared_dataset

ROWS_AT_ONCE = 1024

Columns = dict[str, list[object]]


class Inputs(NamedTuple):
    """A batch of model inputs, with the columns that identify its samples."""

    x: Array
    facts: Columns
    """The samples' `user`, and their `file`, `label` and `row` where those are known."""
    ids: Columns
    """The source's id columns."""
    texts: dict[str, list[str]]
    """The samples' free text, by column."""


def model_inputs(
    given: object, schema: Schema, options: PrepareOptions, scratch: Path
) -> Iterator[Inputs]:
    """Yield batches of model inputs in the source's order, or a prepared dataset's test samples."""
    if dataset := prepared_dataset(given):
        yield from _test_samples(dataset, schema)
        return
    options = options.with_schema(schema, labelled=False)
    source = open_source(given, options, scratch)
    check_source_options(source, options)
    checked = False
    for user, facts, ids, texts in _blocks(source):
        (stored,) = source.encoder.finish([user])
        if not checked:
            check_like(name_of(given), source, schema, schema.classes, labelled=False)
            checked = True
        x = schema.model_inputs(filled_and_scaled(stored.train.x, schema).copy())
        if np.isnan(x).any():
            raise InputError(
                f"{name_of(given)} has missing values, and the model's schema has no means to "
                "fill them with. Fill them in, or remove those rows."
            )
        yield Inputs(x, facts, ids, texts)


def _blocks(source: Source) -> Iterator[tuple[User, Columns, Columns, dict[str, list[str]]]]:
    if rows := source.rows:
        for start in range(0, len(rows.y), ROWS_AT_ONCE):
            block = slice(start, start + ROWS_AT_ONCE)
            facts, ids = _separate_file_names({name: ids[block] for name, ids in rows.ids.items()})
            facts |= {} if rows.users is None else {"user": rows.users[block].tolist()}
            names = (column.name for column in source.columns if column.is_text)
            texts = [] if rows.texts is None else rows.texts[block].T.tolist()
            samples = Samples(rows.x[block], rows.y[block])
            yield User.unsplit("", samples), facts, ids, dict(zip(names, texts, strict=True))
        return
    for name, *splits in (user for shard in source.shards for user in shard if user.size):
        samples = join(splits)
        yield User.unsplit(name, samples), {"user": [name] * len(samples.y)}, {}, {}


def _separate_file_names(ids: dict[str, Array]) -> tuple[Columns, Columns]:
    """Separate the column of file names from the other id columns."""
    columns = {name: values.tolist() for name, values in ids.items()}
    return {"file": columns.pop("file")} if "file" in columns else {}, columns


def _test_samples(dataset: Dataset, schema: Schema) -> Iterator[Inputs]:
    if clashes := list(misfits(schema, dataset.schema)):
        raise InputError(
            f"{dataset.name} was not prepared as the run's data was: {'; '.join(clashes)}. "
            "Give its source instead."
        )
    if any(differences(schema, dataset.schema)):
        dataset = DatasetView(dataset, View(agreed=schema))
    task, end = task_of(schema), 0
    annotations = dataset.annotations("test", np.arange(len(dataset.users)))
    for user in dataset.users:
        x, y = dataset.checked(user, "test")
        if len(y):
            user_rows = {name: values[end : end + len(y)] for name, values in annotations.items()}
            end += len(y)
            facts, ids = _separate_file_names(
                {
                    n.removeprefix(ID_PREFIX): v
                    for n, v in user_rows.items()
                    if n.startswith(ID_PREFIX)
                }
            )
            facts |= {"user": [user] * len(y), **task.shown_labels(y)}
            # An image is a file of its own.
            is_row = user_rows and (
                schema.label_columns or schema.kind != "image" or "file" not in facts
            )
            facts |= {"row": user_rows[ROW].tolist()} if is_row else {}
            texts = dataset.texts(user, "test") if schema.text_columns else {}
            yield Inputs(schema.model_inputs(x), facts, ids, texts)
