"""Where users have models of their own, those are what a run is judged by."""

from collections.abc import Mapping
from typing import Any

from fedpace.common.tasks.metrics import column
from fedpace.server.storage.tables import RoundRow
from fedpace.server.storage.user_table import UserRow


def round_as_own(row: RoundRow) -> RoundRow:
    return row.model_copy(update=_own(row.model_dump()))


def user_as_own(row: UserRow) -> UserRow:
    return row._replace(scores={**row.scores, **_own(row.scores)}) if row.scores else row


def _own(cells: Mapping[str, Any]) -> dict[str, Any]:
    """The personal scores, in the places of the global model's."""
    names = (name for name in cells if name.startswith(("test_", "validation_")))
    return {name: cells.get(column(name, True)) for name in names if name != "test_samples"}
