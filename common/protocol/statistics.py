"""The messages by which sites agree on a schema, and describe their data."""

from pydantic import NonNegativeInt

from fedpace.common.data.schema import Schema
from fedpace.common.protocol.messages import Content
from fedpace.common.protocol.secure import SumMasks


class SchemaRequest(Content):
    """The request for a node's whole schema, when all nodes have the same."""


class SchemaResponse(Content):
    """That schema."""

    data_schema: Schema


class MomentsRequest(Content):
    """The request for the sums of some users' raw training samples. The response is one masked
    array, and no content."""

    users: bytes
    """A bit for each of the node's users."""
    masks: SumMasks


class SummaryRequest(Content):
    """The request to describe some users' training samples, column by column."""

    users: bytes
    edges: list[list[float]] | None = None
    """The inner edges of each column's histogram, and last the label's. Without them, only means
    and deviations are wanted."""
    masks: SumMasks | None = None
    """If they are given, the response has only the counts, as one masked array."""


class ColumnSummary(Content):
    """One column's figures. None stands for one that is withheld, or does not apply."""

    gaps: NonNegativeInt | None = None
    cells: list[NonNegativeInt | None] = []
    """The rows in each category or bin."""
    mean: float | None = None
    std: float | None = None


class DataSummary(Content):
    """The figures of each column, and last those of the label."""

    rows: NonNegativeInt | None = None
    columns: list[ColumnSummary] = []
