"""Comparing two schemas, in phrases for a message."""

from collections.abc import Iterator, Sequence

from fedpace.common.data.schema import Schema
from fedpace.common.errors import quoted_list

SHOWN = 8


def differences(ours: Schema, theirs: Schema) -> Iterator[str]:
    """Yield a phrase for each way in which two schemas are incompatible.

    The fill values and the label column's name may differ from site to site.
    """
    if ours.task != theirs.task:
        yield f"one is for {ours.task} and the other for {theirs.task}"
    elif ours.labels != theirs.labels:
        what = "labels" if ours.has_several_labels else "classes"
        yield _list_difference(what, ours.labels, theirs.labels)
    # Arrays, and tables that the first release prepared, have no names to compare.
    if ours.columns and theirs.columns and ours.columns != theirs.columns:
        yield from _column_differences(ours, theirs)
    elif (ours.kind, ours.shape) != (theirs.kind, theirs.shape):
        yield f"one has {ours} and the other {theirs}"
    if ours.vocabulary != theirs.vocabulary:
        yield _list_difference("vocabularies", ours.vocabulary, theirs.vocabulary)
    if (ours.scaling, ours.target_scaling) != (theirs.scaling, theirs.target_scaling):
        both = ours.scaling and theirs.scaling
        yield "they are scaled by other means and spreads" if both else "only one is scaled"
    if bool(ours.roles.weight) != bool(theirs.roles.weight):
        yield "only one has sample weights"
    elif ours.weight_unit != theirs.weight_unit:
        yield "their sample weights have different units"
    if ours.id_ranges != theirs.id_ranges:
        yield "their ids have different ranges"
    if ours.light_background != theirs.light_background:
        yield "only one has a light background, and is inverted"
    if ours.pixel_range != theirs.pixel_range:
        ranges = (schema.pixel_range or "the usual range" for schema in (ours, theirs))
        yield "pixels have {} in one and {} in the other".format(*ranges)


def _column_differences(ours: Schema, theirs: Schema) -> Iterator[str]:
    first, second = ({c.name: c.categories for c in schema.columns} for schema in (ours, theirs))
    if list(first) != list(second):
        yield _list_difference("columns", list(first), list(second))
    for name in [name for name in first if second.get(name, first[name]) != first[name]][:SHOWN]:
        yield _list_difference(f"categories of {name!r}", first[name], second[name])
    yield from form_differences(ours, theirs)


def form_differences(ours: Schema, theirs: Schema) -> Iterator[str]:
    """Yield a phrase for each column that is text in only one schema, or has another shape."""
    others = {column.name.casefold(): column for column in theirs.columns}
    for column in ours.columns:
        other = others.get(column.name.casefold(), column)
        if column.is_text != other.is_text:
            yield f"only one has {column.name!r} as a --text-column"
        elif column.shape != other.shape:
            yield f"{column.name!r} has the shapes {column.shape} and {other.shape}"


def _list_difference(what: str, ours: Sequence[str], theirs: Sequence[str]) -> str:
    if set(ours) == set(theirs):
        return f"the {what} are in another order, [{quoted_list(ours)}] and [{quoted_list(theirs)}]"
    extras = {"first": set(ours) - set(theirs), "second": set(theirs) - set(ours)}
    only = [
        f"only the {which} has [{quoted_list(sorted(names))}]"
        for which, names in extras.items()
        if names
    ]
    return f"of the {what}, {' and '.join(only)}"
