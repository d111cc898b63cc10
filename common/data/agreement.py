"""One schema for datasets that were prepared apart.

Sites first show outlines of their schemas, which hold no statistic. The union of those then gets
its means and deviations from sums over all sites.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from fedpace.common.data.differences import differences, form_differences
from fedpace.common.data.moments import WEIGHT_FACTOR, Moments, unfilled_features, unscaled_features
from fedpace.common.data.schema import MOST_CLASSES, Column, Scaling, Schema, target_fields
from fedpace.common.data.spellings import (
    are_one_word,
    in_order,
    normalize_spelling,
    numbered_classes,
)
from fedpace.common.errors import InputError, quoted_list

_STATISTICS = {"fill", "scaling", "target_scaling", "weight_unit"}


def outline(schema: Schema) -> Schema:
    """Return a schema whose statistics are neutral. It still says whether there are any."""

    def neutral(channels: int) -> Scaling:
        return Scaling(mean=(0,) * channels, std=(1,) * channels)

    return schema.model_copy(
        update={
            "fill": (0.0,) * schema.channels * bool(schema.fill),
            "scaling": schema.scaling and neutral(schema.channels),
            "target_scaling": schema.target_scaling and neutral(schema.classes),
            "weight_unit": 1,
        }
    )


def statistics_digest(schema: Schema) -> str:
    """Return a digest of the statistics, by which sites can tell that they have the same."""
    return hashlib.sha256(schema.model_dump_json(include=_STATISTICS).encode()).hexdigest()[:32]


def with_columns(schema: Schema, columns: Sequence[Column], id_ranges: Mapping[str, int]) -> Schema:
    """Return the outline of a table's schema with other columns. `id_ranges` go by column key."""
    ranges = tuple(id_ranges.get(key_of(c), 0) for c in columns for _ in c.features)
    changes = {"columns": tuple(columns), "shape": (len(ranges),)}
    return outline(schema.model_copy(update=changes | {"id_ranges": ranges * any(ranges)}))


def id_ranges_of(schema: Schema) -> dict[str, int]:
    """Return the ranges of a table's columns of ids, by key."""
    keys = (key_of(column) for column in schema.columns for _ in column.features)
    return dict(zip(keys, schema.id_ranges, strict=False))


def is_table(schema: Schema) -> bool:
    """Return whether the features are a table's named columns."""
    return bool(schema.columns) and schema.kind == "vector"


def key_of(column: Column) -> str:
    """Return what a column is known by at every site."""
    return column.name.casefold()


def position_of(name: str, names: Sequence[str]) -> int | None:
    """Return where a class or a category is in a list, in whichever spelling."""
    if name in names:
        return names.index(name)
    return next((index for index, other in enumerate(names) if are_one_word(name, other)), None)


def label_positions(own: Schema, agreed: Schema) -> list[int | None]:
    """Return where each of a dataset's classes or labels is among those of the agreed schema."""
    if not (own.targets and agreed.targets):
        return [position_of(name, agreed.labels) for name in own.labels]
    spans, found = {key_of(each[0]): each for each in agreed.label_spans}, list[int | None]()
    for target in own.targets:
        other, span = spans.get(key_of(target), (target, None))
        places = [position_of(name, other.categories) for name in target.categories] or [0]
        found += [None if place is None or not span else span.start + place for place in places]
    return found


def union(outlines: Mapping[str, Schema]) -> Schema:
    """Return the outline that has every site's classes and categories, or refuse the sites."""
    # One that names its columns leads, since the others cannot tell theirs apart.
    leader, first = max(sorted(outlines.items()), key=lambda site: bool(site[1].columns))
    for name, other in outlines.items():
        clashes = list(_clashes(first, other))
        if (bool(first.scaling), bool(first.target_scaling)) != (
            bool(other.scaling),
            bool(other.target_scaling),
        ):
            clashes.append("only one is scaled, so give both the same --scale")
        if clashes:
            raise InputError(
                f"The nodes {leader} and {name} hold different datasets: {'; '.join(clashes)}."
            )
    schemas = list(outlines.values())
    if all(map(is_table, schemas)):
        ranges = [id_ranges_of(schema) for schema in schemas]
        every = [column for schema in schemas for column in schema.columns]
        columns = [_merged_column(column, every) for column in first.columns]
        highest = {key: max(each.get(key, 0) for each in ranges) for key in ranges[0]}
        first = with_columns(first, columns, highest)
    elif first.id_ranges:
        ranges_by_site = (schema.id_ranges for schema in schemas)
        first = first.model_copy(
            update={"id_ranges": tuple(map(max, zip(*ranges_by_site, strict=True)))}
        )
    fill = (0.0,) * first.channels * any(schema.fill for schema in schemas)
    joint = first.model_copy(update=_merged_classes(schemas) | {"fill": fill})
    return outline(joint) if joint.has_several_labels else joint


def misfits(agreed: Schema, own: Schema) -> Iterator[str]:
    """Yield why a dataset cannot be read in a schema that was agreed without it."""
    yield from _clashes(agreed, own)
    places = zip(own.labels, label_positions(own, agreed), strict=True)
    unknown = [name for name, place in places if place is None]
    if unknown and own.task == agreed.task:
        yield f"the model has no class for [{quoted_list(unknown)}]"


def _clashes(ours: Schema, theirs: Schema) -> Iterator[str]:
    """Yield the differences that no agreement can settle."""
    ours, theirs = outline(ours), outline(theirs)
    settled = {"scaling", "target_scaling", "classes", "class_names", "label_shape", "targets"}
    has_classes = {key_of(target): bool(target.categories) for target in ours.targets}
    for target in theirs.targets:
        if has_classes.get(key_of(target)) == (not target.categories):
            yield (
                f"the label {target.name!r} is a class in one and a number in the other, so name "
                "it in --category-columns at both"
            )
    if _ids(ours) == _ids(theirs):
        settled.add("id_ranges")
    if is_table(ours) and is_table(theirs):
        settled |= {"columns", "shape"}
        yield from form_differences(ours, theirs)
        first, second = ({key_of(c): c.name for c in each.columns} for each in (ours, theirs))
        for which, names, others in (("first", first, second), ("second", second, first)):
            if extra := [name for key, name in names.items() if key not in others]:
                yield (
                    f"only the {which} has the features [{quoted_list(extra)}], so name them in "
                    "--skip-columns there, or in --feature-columns at the other"
                )
    if ours.task == theirs.task and (
        bool(ours.label_shape) != bool(theirs.label_shape)
        or (ours.task == "segmentation" and ours.label_shape != theirs.label_shape)
    ):
        yield "their samples have different numbers of labels"
    yield from differences(ours, theirs.model_copy(update={k: getattr(ours, k) for k in settled}))


def _ids(schema: Schema) -> set[object]:
    ranges = id_ranges_of(schema).items() if is_table(schema) else enumerate(schema.id_ranges)
    return {feature for feature, size in ranges if size}


def _merged_column(column: Column, every: list[Column]) -> Column:
    same = [each for each in every if key_of(each) == key_of(column)]
    categories = _merged_names([each.categories for each in same])
    codes = sorted({each.gap_code for each in same if each.gap_code is not None})
    return column.model_copy(update={"categories": categories, "gap_code": next(iter(codes), None)})


def _merged_classes(schemas: list[Schema]) -> dict[str, Any]:
    if len({schema.labels for schema in schemas}) == 1:
        return {}
    every = [target for schema in schemas for target in schema.targets]
    firsts = {key_of(target): target for target in sorted(every, key=lambda target: target.name)}
    fields = target_fields([_merged_column(target, every) for target in firsts.values()])
    names = fields["class_names"] or _merged_names([schema.labels for schema in schemas])
    if len(names) > MOST_CLASSES:
        raise InputError(f"The sites have over {MOST_CLASSES:,} classes in all. Merge some.")
    if every:
        return fields
    if schemas[0].has_several_labels:
        return {"classes": len(names), "class_names": names, "label_shape": (len(names),)}
    if numbered := numbered_classes(names):
        return {"classes": len(numbered), "class_names": ()}
    return {"classes": len(names), "class_names": names}


def _merged_names(lists: list[tuple[str, ...]]) -> tuple[str, ...]:
    """Return all names, each as most sites spell it. A list that has them all keeps its order."""
    counts, spellings = Counter(name for names in lists for name in names), dict[str, list[str]]()
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        alike = spellings.setdefault(normalize_spelling(name), [])
        alike += [name] * (position_of(name, alike) is None)
    merged = {name for alike in spellings.values() for name in alike}
    whole = {names for names in lists if set(names) == merged}
    return whole.pop() if len(whole) == 1 else tuple(in_order(merged))


def number_of_targets(schema: Schema) -> int:
    """Return the number of channels in the moments of a schema's labels."""
    return schema.classes if schema.has_float_labels else 1


class SchemaMoments(NamedTuple):
    """The moments of some training samples' features, labels and sample weights."""

    features: Moments
    targets: Moments
    weights: Moments

    def sums(self, least: int) -> list[int]:
        """Return them as integers that add up over sites."""
        return [number for part in self for number in (part.rows, *part.sums(least))]

    @staticmethod
    def length(schema: Schema) -> int:
        """Return how many integers `sums` gives for samples of that schema."""
        return 3 + 4 * (schema.channels + number_of_targets(schema) + 1)

    @classmethod
    def of_sums(cls, sums: Sequence[int], schema: Schema) -> Self:
        """Undo `sums` for the total over sites."""
        end = 1 + 4 * schema.channels
        parts = sums[:end], sums[end:-5], sums[-5:]
        return cls._make(Moments.of_sums(part[0], part[1:]) for part in parts)

    def complete(self, schema: Schema, scales_weights: bool) -> Schema:
        """Return an outline with the statistics that `prepare` finds for these samples."""
        features, changes = self.features, dict[str, Any]()
        if schema.fill:
            is_id = unfilled_features(schema.columns, schema.id_ranges)
            changes["fill"] = tuple(np.where(is_id, 0, features.mean).tolist())
        if schema.scaling:
            excluded = unscaled_features(schema.kind, schema.columns, schema.id_ranges)
            changes["scaling"] = features.scaling(excluded, bounds=schema.kind != "image")
        if schema.target_scaling:
            changes["target_scaling"] = self.targets.target_scaling(schema.is_one_hot)
        mean = float(self.weights.mean[0])
        if scales_weights and mean and not 1 / WEIGHT_FACTOR <= mean <= WEIGHT_FACTOR:
            changes["weight_unit"] = mean
        return schema.model_copy(update=changes)
