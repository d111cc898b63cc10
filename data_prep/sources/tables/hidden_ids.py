"""Ids that pass for features: whole numbers or codes whose names do not give them away."""

import numpy as np

from fedpace.data_prep.rows.groups import equal_rows
from fedpace.data_prep.source import Array
from fedpace.data_prep.sources.tables import evidence
from fedpace.data_prep.sources.tables.features import Feature
from fedpace.data_prep.sources.tables.guessing import A_SUBJECT, Doubt, Role
from fedpace.data_prep.sources.tables.joined import Table
from fedpace.data_prep.sources.tables.names import Hint, hint_of
from fedpace.data_prep.tokens import HIGHEST_ID

EXAMINED_ROWS = 50_000
# Some records are entered twice.
DISTINCT_SHARE = 0.98


def suspects(features: dict[str, Feature]) -> list[str]:
    """Those with more than a few values, all of them whole, and no measurement's name."""
    return [
        key
        for key, (column, values, _) in features.items()
        if hint_of(column.name) is not Hint.MEASURE
        and evidence.is_whole(values[:EXAMINED_ROWS])
        and len(np.unique(values[:EXAMINED_ROWS])) > evidence.FEW_ROWS
    ]


def record_numbers(
    table: Table, features: dict[str, Feature], keys: list[str]
) -> dict[str, Role | Doubt]:
    """Those of the `keys` that number the rows."""
    keys = [key for key in keys if not features[key].column.categories]
    # Alone, any column would have a value for each different row.
    rows = _distinct_rows(features) if keys and len(features) > 1 else np.arange(table.rows)
    found = {key: _as_record_number(table, key, features[key].values, rows) for key in keys}
    return {key: guess for key, guess in found.items() if guess}


def subjects(
    features: dict[str, Feature], keys: list[str], labels: Array
) -> dict[str, Role | Doubt]:
    """Those of the `keys` that may stand for subjects. Takes each row's label as its rank."""
    if not keys:
        return {}
    rows, found = _distinct_rows(features, EXAMINED_ROWS), dict[str, Role | Doubt]()
    for key in keys:
        values = features[key].values[rows]
        if evidence.fixes_label(values[~np.isnan(values)], labels[rows][~np.isnan(values)]):
            choices = {Role.GROUP: A_SUBJECT, Role.FEATURE: "a feature"}
            found[key] = Doubt("rows with one value of it share their label", choices)
    return found


def _distinct_rows(features: dict[str, Feature], most: int | None = None) -> Array:
    """Copies of whole rows would hide that a column never repeats itself."""
    values = np.stack([feature.values[:most] for feature in features.values()], axis=1)
    return np.unique(equal_rows(values), return_index=True)[1]


def _as_record_number(table: Table, key: str, values: Array, rows: Array) -> Role | Doubt | None:
    column = table.columns[key]
    # float32 would make large ids equal.
    values = column.cells().numbers if np.nanmax(np.abs(values)) > HIGHEST_ID else values
    if not np.isnan(values).any() and any(evidence.restarts(values, run) for run in table.runs):
        return Role.ID
    values = values[rows][~np.isnan(values[rows])]
    if len(np.unique(values)) < DISTINCT_SHARE * len(values):
        return None
    if hint_of(column.title) is Hint.NUMBERING or evidence.counts_rows(values):
        return Role.ID
    if evidence.rises_evenly(values):
        choices = {Role.ID: "a record number", Role.FEATURE: "a measurement"}
        return Doubt("it rises evenly from row to row", choices)
    return None
