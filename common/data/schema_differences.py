"""Saying how two schemas differ in what a sample means."""

from collections.abc import Iterator, Sequence

from common.data.schema import Schema

SHOWN = 8


def differences(ours: Schema, theirs: Schema) -> Iterator[str]:
    """What fills a gap and what the label column is called may differ from site to site."""
    if ours.task != theirs.task:
        yield f"one is for {ours.task} and the other for {theirs.task}"
    elif ours.labels != theirs.labels:
        yield _lists("classes", ours.labels, theirs.labels)
    # Arrays, and tables that the first release prepared, have no names to compare.
    if ours.columns and theirs.columns and ours.columns != theirs.columns:
        yield from _columns(ours, theirs)
    elif (ours.kind, ours.shape) != (theirs.kind, theirs.shape):
        yield f"one has {ours} and the other {theirs}"
    if ours.vocabulary != theirs.vocabulary:
        yield _lists("vocabularies", ours.vocabulary, theirs.vocabulary)
    if (ours.scaling, ours.target_scaling) != (theirs.scaling, theirs.target_scaling):
        both = ours.scaling and theirs.scaling
        yield "they are scaled by other means and spreads" if both else "only one is scaled"
    if bool(ours.roles.weight) != bool(theirs.roles.weight):
        yield "only one has sample weights"
    elif ours.weight_unit != theirs.weight_unit:
        yield "their sample weights are in other units"
    if ours.id_ranges != theirs.id_ranges:
        yield "their ids have other ranges"
    if ours.light_background != theirs.light_background:
        yield "only one has a light background, and is inverted"
    if ours.pixel_range != theirs.pixel_range:
        ranges = (schema.pixel_range or "the usual range" for schema in (ours, theirs))
        yield "pixels have {} in one and {} in the other".format(*ranges)


def _columns(ours: Schema, theirs: Schema) -> Iterator[str]:
    first, second = ({c.name: c.categories for c in schema.columns} for schema in (ours, theirs))
    if list(first) != list(second):
        yield _lists("columns", list(first), list(second))
    for name in [name for name in first if second.get(name, first[name]) != first[name]][:SHOWN]:
        yield _lists(f"categories of {name!r}", first[name], second[name])


def _lists(what: str, ours: Sequence[str], theirs: Sequence[str]) -> str:
    if set(ours) == set(theirs):
        return f"the {what} are in another order, {_shown(ours)} against {_shown(theirs)}"
    sides = {"first": set(ours) - set(theirs), "second": set(theirs) - set(ours)}
    only = [f"only the {side} has {_shown(sorted(own))}" for side, own in sides.items() if own]
    return f"of the {what}, {' and '.join(only)}"


def _shown(names: Sequence[str]) -> str:
    return (
        f"[{', '.join(repr(name[:40]) for name in names[:SHOWN])}{', ...' * (len(names) > SHOWN)}]"
    )
