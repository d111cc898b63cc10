"""Asking sites to describe their training samples, and finding columns whose units differ."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from fedpace.common.data.agreement import SchemaMoments
from fedpace.common.data.schema import Schema
from fedpace.common.data.summaries import SMALLEST_CELL, described_columns, without_small
from fedpace.common.errors import InputError
from fedpace.common.protocol.messages import Request
from fedpace.common.protocol.statistics import ColumnSummary, DataSummary, SummaryRequest
from fedpace.common.secure import totals
from fedpace.server.nodes.agreement import Division
from fedpace.server.nodes.lobby import Holders

Edges = list[list[float]]
# A histogram's inner edges, in standard deviations from the mean of all sites.
EDGES = -1, 0, 1
# Values this many times larger are in another unit, and so are twice larger ones that lie apart.
FAR, NEAR, DEVIATIONS_APART = 5, 2, 1.5


def pooled_figures(
    schema: Schema, moments: SchemaMoments
) -> list[tuple[float, float, bool] | None]:
    """Return each numeric column's mean and deviation over all sites, and whether it is binary."""
    found: list[tuple[float, float, bool] | None] = []
    for column in described_columns(schema):
        if column.categories:
            found.append(None)
            continue
        part, at = moments.targets if column.is_label else moments.features, column.span.start
        # The deviation of the known values, and not that after filling in the others.
        std = part.std[at] * math.sqrt(part.rows / max(1, part.count[at]))
        found.append((float(part.mean[at]), float(std), bool(part.is_binary[at])))
    return found


def edges_for(schema: Schema, moments: SchemaMoments) -> Edges:
    """Return the inner edges of each column's histogram."""

    def edges(mean: float, std: float, is_binary: bool) -> list[float]:
        if is_binary or not std:
            return [1.0] * is_binary
        digits = 1 - math.floor(math.log10(std))
        return sorted({round(mean + step * std, digits) for step in EDGES})

    return [edges(*figures) if figures else [] for figures in pooled_figures(schema, moments)]


def by_site(
    holders: Holders, division: Division, schema: Schema, edges: Edges | None
) -> dict[str, DataSummary]:
    """Return each holder's summary. Without `edges` it has only means and deviations."""
    requests = [
        (holder, Request(SummaryRequest(users=division.bits(holder), edges=edges), view=view))
        for holder, view in enumerate(division.views(schema))
    ]
    found, count = {}, len(described_columns(schema))
    for name, response in zip(holders.names, holders.ask(requests), strict=True):
        if not (
            isinstance(summary := response.content, DataSummary) and len(summary.columns) == count
        ):
            raise InputError(f"The node {name} describes other columns. Install one release.")
        found[name] = summary
    return found


def summed(
    holders: Holders, division: Division, schema: Schema, moments: SchemaMoments
) -> DataSummary:
    """Return the summary of all holders together, from their masked counts."""
    masks, edges = totals.masks_for([i.sum_key for i in holders.infos]), edges_for(schema, moments)
    requests = [
        (n, Request(SummaryRequest(users=division.bits(n), edges=edges, masks=masks[n]), view=view))
        for n, view in enumerate(division.views(schema))
    ]
    parts = [array for response in holders.ask(requests) for array in response.arrays]
    columns = zip(described_columns(schema), edges, strict=True)
    ends = np.cumsum([1 + (len(column.categories) or len(inner) + 1) for column, inner in columns])
    if len(parts) != len(requests) or not totals.fits(parts, 2 * ends[-1]):
        raise InputError("The nodes' counts do not fit together. Install one release.")
    (counts, (rows, *_)), found = totals.decode(parts, 2 * ends[-1]), []
    by_column = np.split(counts.reshape(2, -1), ends[:-1], axis=1)
    for (part, withheld), figures in zip(by_column, pooled_figures(schema, moments), strict=True):
        shown = without_small(part.tolist(), SMALLEST_CELL)
        gaps, *cells = (None if hidden else n for n, hidden in zip(shown, withheld, strict=True))
        is_shown = (
            figures and part[1:].sum() >= SMALLEST_CELL and not (figures[2] and None in cells)
        )
        mean, std = figures[:2] if figures and is_shown else (None, None)
        found.append(ColumnSummary(gaps=gaps, cells=cells, mean=mean, std=std))
    return DataSummary(rows=rows, columns=found)


def odd_units(schema: Schema, summaries: Mapping[str, DataSummary]) -> Iterator[str]:
    """Yield a sentence for each site whose values in a column are of another size than most."""
    for index, column in enumerate(described_columns(schema)):
        figures = ((name, summary.columns[index]) for name, summary in summaries.items())
        sites = sorted(
            (math.hypot(each.mean, each.std), each.mean, each.std, name)
            for name, each in figures
            if each.mean is not None and each.std is not None and not _is_flag(each.mean, each.std)
        )
        usual_size, usual_mean, usual_std, usual = (
            sites[len(sites) // 2] if sites else (0, 0, 0, "")
        )
        for size, mean, std, name in sites:
            low, high = sorted((size, usual_size))
            is_apart = abs(mean - usual_mean) > DEVIATIONS_APART * max(std, usual_std)
            if high > (NEAR if is_apart else FAR) * low:
                cause = "The units may differ." if low else "One may write 0 for a missing value."
                yield (
                    f"The column {column.name!r} is {mean:.3g} ± {std:.3g} at {name}, and "
                    f"{usual_mean:.3g} ± {usual_std:.3g} at {usual}. {cause}"
                )


def _is_flag(mean: float, std: float) -> bool:
    """Return whether the values are both 0 and 1, whose shares may well differ between sites."""
    return 0 < mean < 1 and math.isclose(std**2, mean * (1 - mean), rel_tol=1e-6)
