"""Opening one table, or several with the same columns, as a source."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from typing_extensions import override

from fedpace.common.console import note
from fedpace.common.data.schema import Column
from fedpace.common.data.texts import text_features
from fedpace.common.errors import InputError, quoted_list
from fedpace.data_prep import limits, named_labels
from fedpace.data_prep.numeric import are_tokens
from fedpace.data_prep.options import NO_COLUMN, TABLE_OPTIONS, PrepareOptions
from fedpace.data_prep.rows.groups import connected, equal_rows
from fedpace.data_prep.source import Array, Rows, Source
from fedpace.data_prep.sources.image_files import EncodedImages
from fedpace.data_prep.sources.image_folder import open_images
from fedpace.data_prep.sources.rows import source_from_numbers
from fedpace.data_prep.sources.tables import features, label_columns, special_columns
from fedpace.data_prep.sources.tables.columns import CellError
from fedpace.data_prep.sources.tables.joined import Table, TableColumn
from fedpace.data_prep.sources.tables.role_detection import Role
from fedpace.data_prep.sources.tables.roles import ColumnRoles
from fedpace.data_prep.sources.tables.sheet import SHOWN, SourceTable, shown
from fedpace.data_prep.splits import SplitId

LONG_TEXT = 60
_ROLE_NOTES = {
    Role.ID: "{} only identifies rows, so it is not a feature. --feature-columns makes it one.",
    Role.GROUP: "Rows with the same {} stay on one side of the split, and it is not a feature. "
    f"--group-column {NO_COLUMN} turns that off.",
    Role.TIME: "{} gives the time, so the latest rows are held out. "
    f"--time-column {NO_COLUMN} draws them at random.",
    Role.SPLIT: "{} gives the split. --resplit makes a new one.",
    Role.WEIGHT: "{} weights each row's loss in training. --feature-columns makes it a feature.",
    Role.TEXT: "{} holds free text, which is stored as it is.",
    Role.EMBEDDING: "{} holds ids for a model to look up, so it is not scaled.",
}
_OTHER_DATES = (
    "{} holds dates, which are not features. To use them, add a column of ages or durations."
)


def open_tables(name: str, parts: list[SourceTable], options: PrepareOptions) -> Source:
    """Open tables as one source, whose samples are their features or a column of images."""
    table = Table(name, parts, options)
    images = [key for key, column in table.columns.items() if holds_images(column)]
    skipped = table.keys("--skip-columns", options.skip_columns)
    if len(images := [key for key in images if key not in skipped]) > 1:
        raise InputError(
            f"{name} has the images {shown(images)}, and a sample is one image with one label. "
            "Name the others in --skip-columns."
        )
    column = table.columns.pop(images[0]) if images else None
    labels, y = _several_labels(table, options)
    y, ranks = _labels(table, options) if y is None else (y, 1 + equal_rows(np.nan_to_num(y)))
    roles = ColumnRoles(table, ranks, options, has_images=bool(column))
    rows = replace(_rows(table, roles, y, options), labels=labels)
    rows = _with_labels_only(table, rows, ranks, options)
    subject = quoted_list(roles.titles(Role.GROUP))
    if column and roles.features:
        raise InputError(
            f"{name}: a sample is its image, so {shown(list(roles.features))} cannot be features. "
            "Name them in --id-columns or --skip-columns."
        )
    if column:
        _report_roles(roles, options)
        source = open_images(ImageColumn(table, column), rows, options, subject=subject)
    else:
        source = _open_features(table, roles, rows, options, subject)
    source.supported |= TABLE_OPTIONS
    source.roles, label = roles.for_schema(), table.sheets[0].label
    has_one = label is not None and len(table.sheets[0].labels) == 1
    source.label_column = table.sheets[0].title(label or 0) if has_one else None
    return source


def _open_features(
    table: Table, roles: ColumnRoles, rows: Rows, options: PrepareOptions, subject: str
) -> Source:
    if not (found := list(roles.features.values())):
        ids = (
            roles.detected_titles(Role.ID)
            + roles.detected_titles(Role.GROUP)
            + roles.detected_titles(Role.TIME)
        )
        advice = f" If any of {shown(ids)} is one, name it in --feature-columns or --text-column."
        advice *= bool(ids)
        raise InputError(f"{table.name} has no columns left to be features.{advice}")
    columns = [feature.column for feature in found]
    size = 4 * len(rows.y) * sum(column.width for column in columns)
    advice = "Skip columns that have many values, or give their numbers as --embedding-columns."
    limits.check_size(
        f"{table.name}, with a feature for each value,", size, limits.TABLE_BYTES, advice
    )
    _report_roles(roles, options)
    codes = np.stack([feature.values[rows.x] for feature in found], axis=1)
    kind = "CSV" if table.sheets[0].table.delimiter else "table"
    x = features.one_hot(columns, codes)
    if keys := [key for key, feature in roles.features.items() if feature.column.is_text]:
        texts = np.stack([table.columns[key].free_text()[rows.x] for key in keys], axis=1)
        is_hash = [column.is_text for column in columns for _ in range(column.width)]
        x[:, is_hash] = text_features(texts.ravel()).reshape(len(x), -1)
        # Long texts are never equal by chance, so they count twice in the search for copies.
        is_long = np.vectorize(len)(texts) >= LONG_TEXT
        codes = np.hstack([codes, codes[:, [column.is_text for column in columns]] * is_long])
        rows = replace(rows, texts=texts)
    rows = replace(rows, x=x)
    source = source_from_numbers(kind, rows, options, True, subject, codes)
    source.columns = tuple(columns)
    if keys and source.encoder.kind != "vector":
        raise InputError("A table with text cannot be folded. Remove --shape and --kind.")
    if source.encoder.kind == "vector" and not options.like_schema:
        source.id_ranges = _id_ranges(roles, rows.x, options)
    return source


def _id_ranges(roles: ColumnRoles, x: Array, options: PrepareOptions) -> tuple[int, ...]:
    looked_up = roles.keys(Role.EMBEDDING)
    if not (looked_up or options.scale or roles.keys(Role.TEXT)) and are_tokens(x, is_table=True):
        note("The values are read as token ids. If they are measurements, add --scale standard.")
        return (int(np.nanmax(x)) + 1,) * len(x[0])
    ranges = [
        int(np.nanmax(values, initial=0)) + 1 if key in looked_up else 0
        for key, (column, values, _) in roles.features.items()
        for _ in column.features
    ]
    return tuple(ranges) if looked_up else ()


def _several_labels(
    table: Table, options: PrepareOptions
) -> tuple[tuple[Column, ...], Array | None]:
    """Return the labels and each row's values, if a row has several."""
    if not options.labelled:
        return (), None
    if len(columns := table.labels()) == 1:
        with _wrap_cell_errors(table, "the label"):
            if (lists := label_columns.listed_labels(columns[0], options)) is None:
                return (), None
            for sheet in table.sheets:
                sheet.lists.add(sheet.label)
            names, y = label_columns.multi_hot(lists, options)
            return tuple(Column(name=name) for name in names), y
    if (task := options.stated_task) == "segmentation":
        raise InputError(f"{task} takes one --label-column. Name one, or remove --task.")
    values, coded = {}, table.labels_among(options.category_columns)
    for index, column in enumerate(columns):
        with _wrap_cell_errors(table, f"the label {column.title!r}"):
            values[column.title] = label_columns.read_label(column, options, index in coded)
    if task in ("classification", "multitask"):
        try:
            return named_labels.encode(values, options)
        except ValueError as error:
            raise InputError(f"{table.name}: {error}.") from None
    return tuple(Column(name=name) for name in values), np.stack(list(values.values()), axis=1)


def _labels(table: Table, options: PrepareOptions) -> tuple[Array, Array]:
    """Return each row's raw label and its rank. A missing label is "" or NaN, and has rank 0."""
    if not options.labelled:
        return np.zeros(table.rows), np.ones(table.rows, np.intp)
    like = options.like_schema
    task, class_names = (like.task, like.class_names) if like else (options.task, options.labels)
    with _wrap_cell_errors(table, "the label"):
        cells = (column := table.labels()[0]).cells(class_names, is_label=True)
        if task == "regression":
            y = features.as_numbers(cells).astype(np.float32)
            return y, np.where(np.isnan(y), 0, 1 + np.unique(y, return_inverse=True)[1])
        for short, long in column.equal_codes() if not (class_names or like) else []:
            cause = f"{long} and {short} may be one class or two. List the classes in --labels"
            raise CellError(int(column.texts.rows_with(long).argmax()), cause)
        names, indices = cells.named()
        if max(map(len, names), default=0) > limits.LABEL_LENGTH:
            longest = names.index(max(names, key=len))
            cause = f"it is over the limit of {limits.LABEL_LENGTH} characters"
            raise CellError(int(np.argmax(indices == longest)), cause)
        return np.array([*names, ""])[indices], indices + 1


def _with_labels_only(table: Table, rows: Rows, ranks: Array, options: PrepareOptions) -> Rows:
    """Drop or refuse the rows without a label.

    A test or validation split with no labels at all stays, since its labels are withheld.
    """
    missing = ranks == 0
    for split_id in (SplitId.TEST, SplitId.VALIDATION):
        if missing[rows.split_ids == split_id].all():
            missing &= rows.split_ids != split_id
    if missing.all() or (missing.any() and options.missing != "drop"):
        with _wrap_cell_errors(table, "the label"):
            raise CellError(int(missing.argmax()), "it is missing. --missing drop drops such rows")
    if missing.any():
        note(f"{missing.sum():,} rows have no label, and are dropped.")
    return rows.only(~missing)


def _rows(table: Table, roles: ColumnRoles, y: Array, options: PrepareOptions) -> Rows:
    """Return the table's rows with their annotations. Their `x` are indices in the table."""

    def read(role: Role, reader: Callable[[TableColumn], Array]) -> list[Array]:
        found = []
        for column in (table.columns[key] for key in roles.keys(role)):
            advice = f". {role.value} {NO_COLUMN} does without it" * (role is Role.TIME)
            with _wrap_cell_errors(table, f"column {column.title!r}", advice):
                found.append(reader(column))
        return found

    parts, ids = [sheet.part for sheet in table.sheets], {}
    split_ids = table.repeat_by_table([part.split_id for part in parts], np.int8)
    for from_column in read(Role.SPLIT, special_columns.read_split_ids):
        if ((split_ids != SplitId.TRAIN) & (from_column != split_ids)).any():
            raise InputError(
                f"{table.name}: the files' names and the column {roles.titles(Role.SPLIT)[0]!r} "
                "give different splits. Rename the files, or correct the column."
            )
        split_ids = from_column
    for column in (table.columns[key] for key in roles.identifying()):
        # A column of lists or the like has no text to show.
        with suppress(CellError):
            ids[column.title] = column.texts.of_rows()
    if parts[0].file and options.labelled:
        ids["source_file" if "file" in ids else "file"] = table.repeat_by_table(
            [p.file for p in parts], object
        )
    trained = (split_ids == SplitId.TRAIN) | options.resplit
    weights = read(Role.WEIGHT, lambda column: special_columns.read_weights(column, trained))
    return Rows(
        np.arange(table.rows),
        y,
        table.users,
        split_ids,
        np.concatenate([np.arange(1, size + 1) for size in table.sizes]),
        ids,
        subjects=_subjects(table, roles, read(Role.GROUP, special_columns.read_subjects)),
        times=next(iter(read(Role.TIME, special_columns.read_times)), None),
        weights=next(iter(weights), None),
    )


def _subjects(table: Table, roles: ColumnRoles, columns: list[Array]) -> Array | None:
    if not columns:
        return None
    subjects = connected(*columns)
    if (
        roles.detected_titles(Role.GROUP)
        and columns[1:]
        and 2 * np.bincount(subjects).max() > table.rows
    ):
        raise InputError(
            f"{table.name}: any of {shown(roles.titles(Role.GROUP))} could be the subject whose "
            f"rows stay on one side of the split. Name one, or {NO_COLUMN}, with --group-column."
        )
    return subjects


def _report_roles(roles: ColumnRoles, options: PrepareOptions) -> None:
    for role, text in _ROLE_NOTES.items() if options.labelled else []:
        if role is Role.SPLIT and options.resplit:
            continue
        for title in roles.detected_titles(role)[:SHOWN]:
            is_date = role is Role.ID and roles.holds_dates(title)
            note((_OTHER_DATES if is_date else text).format(repr(title)))
    found = list(roles.features.values())
    words = [f"{c.name!r} ({len(c.categories)})" for c, *_ in found if c.categories]
    if words and not options.like_schema:
        note(f"These columns become a feature for each value: {', '.join(words)}.")
    missing = [f"{n:,} in {c.name!r}" for c, values, _ in found if (n := np.isnan(values).sum())]
    if spellings := list(dict.fromkeys(word for each in found for word in each.missing_markers)):
        note(f"Cells that read {quoted_list(spellings)} count as missing.")
    if missing and options.missing == "mean":
        other = " --missing drop drops those rows instead." * options.labelled
        note(f"Missing values are filled with the training mean: {', '.join(missing)}.{other}")


@contextmanager
def _wrap_cell_errors(table: Table, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except CellError as error:
        location = table.describe_row(error.row)
        raise InputError(f"{table.name}: {location}, {what}: {error.cause}{advice}.") from None


class ImageColumn(EncodedImages):
    """The encoded images in a table's column, named by their rows."""

    def __init__(self, table: Table, column: TableColumn) -> None:
        self.path = Path(table.name)
        self.names = [table.describe_row(row) for row in range(table.rows)]
        self._rows = {name: row for row, name in enumerate(self.names)}
        arrays = [_bytes_of(array).cast(pa.large_binary()) for array in column.arrays]
        self._images = pa.chunked_array(arrays)

    @override
    def read(self, name: str) -> bytes:
        if (image := self._images[self._rows[name]].as_py()) is None:
            raise ValueError("the table does not hold this image's bytes")
        return bytes(image)


def holds_images(column: TableColumn) -> bool:
    """Return whether a column holds encoded images, as Hugging Face stores them in Parquet."""
    array = _bytes_of(column.arrays[0])
    if not (pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type)):
        return False
    # Some programs store plain text as bytes.
    return pa.types.is_struct(column.type) or any(
        b"\0" in cell for cell in array.drop_null()[:1].to_pylist()
    )


def _bytes_of(array: Any) -> Any:
    is_wrapped = pa.types.is_struct(array.type) and "bytes" in array.type.names
    return array.field("bytes") if is_wrapped else array
