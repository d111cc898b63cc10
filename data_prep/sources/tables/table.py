"""One table, or several with the same columns, as a source."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from fedpace.common.console import note
from fedpace.common.errors import InputError
from fedpace.data_prep import limits
from fedpace.data_prep.options import NO_COLUMN, TABLE_OPTIONS, PrepareOptions
from fedpace.data_prep.rows.groups import connected
from fedpace.data_prep.source import Array, Rows, Source
from fedpace.data_prep.sources.image_folder import open_images
from fedpace.data_prep.sources.rows import source_from_numbers
from fedpace.data_prep.sources.tables import features, special_columns
from fedpace.data_prep.sources.tables.columns import CellError
from fedpace.data_prep.sources.tables.guessing import Role
from fedpace.data_prep.sources.tables.images import ColumnOfImages, holds_images
from fedpace.data_prep.sources.tables.joined import Table, TableColumn
from fedpace.data_prep.sources.tables.roles import ColumnRoles
from fedpace.data_prep.sources.tables.sheet import SHOWN, Part, shown
from fedpace.data_prep.splits import Side
from fedpace.data_prep.tokens import are_tokens

_UNDERSTOOD = {
    Role.ID: "{} only identifies rows, so it is no feature. --feature-columns makes it one.",
    Role.GROUP: "Rows with the same {} stay on one side of the split, and it is no feature. "
    f"--group-column {NO_COLUMN} lets them part.",
    Role.TIME: "{} gives the time, so the latest rows are held out. "
    f"--time-column {NO_COLUMN} draws them at random.",
    Role.SPLIT: "{} gives the split. --resplit makes a new one.",
    Role.WEIGHT: "{} weights each row's loss in training. --feature-columns makes it a feature.",
    Role.EMBEDDING: "{} holds ids for a model to look up, so it is not scaled.",
}
_OTHER_DATES = (
    "{} holds dates, which are no feature. To use them, add a column of ages or durations."
)


def open_tables(name: str, parts: list[Part], options: PrepareOptions) -> Source:
    table = Table(name, parts, options)
    images = [key for key, column in table.columns.items() if holds_images(column)]
    skipped = table.keys("--skip-columns", options.skip_columns)
    if len(images := [key for key in images if key not in skipped]) > 1:
        raise InputError(
            f"{name} has the images {shown(images)}, and a sample is one image with one label. "
            "Name the others in --skip-columns."
        )
    column = table.columns.pop(images[0]) if images else None
    y, ranks = _labels(table, options)
    roles = ColumnRoles(table, ranks, options, has_images=bool(column))
    rows = _with_labels_only(table, _rows(table, roles, y, options), ranks, options)
    subject = shown(roles.titles(Role.GROUP))[1:-1]
    if column and roles.features:
        raise InputError(
            f"{name}: a sample is its image, so {shown(list(roles.features))} cannot be features. "
            "Name them in --id-columns or --skip-columns."
        )
    if column:
        _say_what_was_understood(roles, options)
        source = open_images(ColumnOfImages(table, column), rows, options, subject=subject)
    else:
        source = _of_features(table, roles, rows, options, subject)
    source.takes |= TABLE_OPTIONS
    source.roles, label = roles.for_schema(), table.sheets[0].label
    source.label_column = None if label is None else table.sheets[0].title(label)
    return source


def _of_features(
    table: Table, roles: ColumnRoles, rows: Rows, options: PrepareOptions, subject: str
) -> Source:
    if not (found := list(roles.features.values())):
        ids = roles.guessed(Role.ID) + roles.guessed(Role.GROUP) + roles.guessed(Role.TIME)
        advice = f" If any of {shown(ids)} is one, name it in --feature-columns." * bool(ids)
        raise InputError(f"{table.name} has no columns left to be features.{advice}")
    columns = [feature.column for feature in found]
    size = 4 * len(rows.y) * sum(len(column.features) for column in columns)
    advice = "Skip columns that have many values, or give their numbers as --embedding-columns."
    limits.check_size(
        f"{table.name}, with a feature for each value,", size, limits.TABLE_BYTES, advice
    )
    _say_what_was_understood(roles, options)
    codes = np.stack([feature.values[rows.x] for feature in found], axis=1)
    kind = "CSV" if table.sheets[0].table.delimiter else "table"
    rows = replace(rows, x=features.one_hot(columns, codes))
    source = source_from_numbers(kind, rows, options, True, subject, codes)
    source.columns = tuple(columns)
    if source.coding.kind == "vector" and not options.like_schema:
        source.id_ranges = _id_ranges(roles, rows.x, options)
    return source


def _id_ranges(roles: ColumnRoles, x: Array, options: PrepareOptions) -> tuple[int, ...]:
    looked_up = roles.keys(Role.EMBEDDING)
    if not (looked_up or options.scale) and are_tokens(x, is_table=True):
        note("The values are read as token ids. If they are measurements, add --scale standard.")
        return (int(np.nanmax(x)) + 1,) * len(x[0])
    ranges = [
        int(np.nanmax(values, initial=0)) + 1 if key in looked_up else 0
        for key, (column, values, _) in roles.features.items()
        for _ in column.features
    ]
    return tuple(ranges) if looked_up else ()


def _labels(table: Table, options: PrepareOptions) -> tuple[Array, Array]:
    """Each row's as the table has it, and its rank. A gap is an empty text or NaN, and ranks 0."""
    if not options.labelled:
        return np.zeros(table.rows), np.ones(table.rows, np.intp)
    like = options.like_schema
    task, stated = (like.task, like.class_names) if like else (options.task, options.labels)
    with _blaming(table, "the label"):
        cells = (column := table.label()).cells(stated, is_label=True)
        if task == "regression":
            y = features.as_numbers(cells).astype(np.float32)
            return y, np.where(np.isnan(y), 0, 1 + np.unique(y, return_inverse=True)[1])
        for short, long in column.twins() if not (stated or like) else []:
            cause = f"{long} and {short} may be one class or two. List the classes in --labels"
            raise CellError(int(column.texts.rows_with(long).argmax()), cause)
        names, places = cells.named()
        if max(map(len, names), default=0) > limits.LABEL_LENGTH:
            longest = names.index(max(names, key=len))
            cause = f"it is over the limit of {limits.LABEL_LENGTH} characters"
            raise CellError(int(np.argmax(places == longest)), cause)
        return np.array([*names, ""])[places], places + 1


def _with_labels_only(table: Table, rows: Rows, ranks: Array, options: PrepareOptions) -> Rows:
    """A side that has no label at all stays, as one whose labels are withheld."""
    gaps = ranks == 0
    for side in (Side.TEST, Side.VALIDATION):
        if gaps[rows.sides == side].all():
            gaps &= rows.sides != side
    if gaps.all() or (gaps.any() and options.missing != "drop"):
        with _blaming(table, "the label"):
            raise CellError(int(gaps.argmax()), "it is missing. --missing drop drops such rows")
    if gaps.any():
        note(f"{gaps.sum():,} rows have no label, and are dropped.")
    return rows.only(~gaps)


def _rows(table: Table, roles: ColumnRoles, y: Array, options: PrepareOptions) -> Rows:
    """Their x are their places in the table."""

    def read(role: Role, reader: Callable[[TableColumn], Array]) -> list[Array]:
        found = []
        for column in (table.columns[key] for key in roles.keys(role)):
            advice = f". {role.value} {NO_COLUMN} does without it" * (role is Role.TIME)
            with _blaming(table, f"column {column.title!r}", advice):
                found.append(reader(column))
        return found

    parts, ids = [sheet.part for sheet in table.sheets], {}
    sides = table.of_sheets([part.side for part in parts], np.int8)
    for own in read(Role.SPLIT, special_columns.read_sides):
        if ((sides != Side.TRAIN) & (own != sides)).any():
            raise InputError(
                f"{table.name}: the files' names and the column {roles.titles(Role.SPLIT)[0]!r} "
                "give different splits. Rename the files, or correct the column."
            )
        sides = own
    for column in (table.columns[key] for key in roles.identifying()):
        # A column of lists or the like has no text to show.
        with suppress(CellError):
            ids[column.title] = column.texts.of_rows()
    if parts[0].file and options.labelled:
        ids["source_file" if "file" in ids else "file"] = table.of_sheets(
            [p.file for p in parts], object
        )
    trained = (sides == Side.TRAIN) | options.resplit
    weights = read(Role.WEIGHT, lambda column: special_columns.read_weights(column, trained))
    return Rows(
        np.arange(table.rows),
        y,
        table.users,
        sides,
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
    if roles.guessed(Role.GROUP) and columns[1:] and 2 * np.bincount(subjects).max() > table.rows:
        raise InputError(
            f"{table.name}: any of {shown(roles.titles(Role.GROUP))} could be the subject whose "
            f"rows stay on one side of the split. Name one, or {NO_COLUMN}, with --group-column."
        )
    return subjects


def _say_what_was_understood(roles: ColumnRoles, options: PrepareOptions) -> None:
    for role, text in _UNDERSTOOD.items() if options.labelled else []:
        for title in (
            roles.guessed(role)[:SHOWN] if role is not Role.SPLIT or not options.resplit else []
        ):
            note(
                (_OTHER_DATES if role is Role.ID and roles.holds_dates(title) else text).format(
                    repr(title)
                )
            )
    found = list(roles.features.values())
    words = [f"{c.name!r} ({len(c.categories)})" for c, *_ in found if c.categories]
    if words and not options.like_schema:
        note(f"These columns become a feature for each value: {', '.join(words)}.")
    gaps = [f"{n:,} in {c.name!r}" for c, values, _ in found if (n := np.isnan(values).sum())]
    if spellings := list(dict.fromkeys(word for each in found for word in each.gap_spellings)):
        note(f"Cells that read {shown(spellings)[1:-1]} count as gaps.")
    if gaps and options.missing == "mean":
        other = " --missing drop drops those rows instead." * options.labelled
        note(f"Gaps are filled with the training mean: {', '.join(gaps)}.{other}")


@contextmanager
def _blaming(table: Table, what: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except CellError as fault:
        place = table.place(fault.row)
        raise InputError(f"{table.name}: {place}, {what}: {fault.cause}{advice}.") from None
