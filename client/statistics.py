"""What a node tells the server about its users' data when it joins."""

import json
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from fedpace.client.rules import Rules
from fedpace.client.secure import Keyring
from fedpace.client.site import Site
from fedpace.client.summary import summarise, tallies
from fedpace.common.console import warn
from fedpace.common.data.agreement import (
    id_ranges_of,
    is_table,
    outline,
    statistics_digest,
    with_columns,
)
from fedpace.common.data.annotations import RAW_FEATURES, WEIGHT
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.schema import Schema
from fedpace.common.data.summaries import SMALLEST_CELL, without_small
from fedpace.common.data.user_lists import Indices, from_bits
from fedpace.common.data.validation import held_out_sizes
from fedpace.common.data.views import DatasetView, View
from fedpace.common.errors import PolicyError
from fedpace.common.model.weights import Weights
from fedpace.common.protocol import sums
from fedpace.common.protocol.handshake import (
    CompareRequest,
    CompareResponse,
    DataTag,
    LabelStats,
    SetupRequest,
    Terms,
    UserStats,
)
from fedpace.common.protocol.messages import Response
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.protocol.statistics import (
    DataSummary,
    MomentsRequest,
    SchemaResponse,
    SummaryRequest,
)
from fedpace.common.secure import blinding, totals
from fedpace.common.secure.totals import Totals
from fedpace.common.tasks.registry import task_of


class Described(NamedTuple):
    """The parts of a `SetupResponse` that depend on the data."""

    labels: LabelStats
    tag: DataTag | None
    arrays: Weights


def describe(dataset: Dataset, setup: SetupRequest, keys: Keyring, site: Site | None) -> Described:
    """Return the statistics of the users that the node is to serve."""
    sizes, digests, labels = dataset.statistics(indices := _indices(dataset, setup.users))
    held = held_out_sizes(dataset, indices, sizes[:, 0], setup.validation, setup.seed)
    grouped = np.zeros((len(sizes), len(setup.class_groups)), np.int64)
    for column, classes in enumerate(setup.class_groups):
        owners = np.repeat(np.arange(len(sizes)), sizes[:, 0])[np.isin(labels, classes)]
        grouped[:, column] = np.bincount(owners, minlength=len(sizes))
    tag = None
    if site and not site.shares_data:
        # Anyone could test guesses at a small user's rows against a plain digest.
        scope = site.tag(b"users", _ids(dataset, indices))
        # Scaled samples alone would be the same if all of a column's values had moved.
        stored = dataset.own_schema.model_dump_json() if isinstance(dataset, DatasetView) else ""
        parts = scope.encode(), digests.tobytes(), stored.encode()
        tag = DataTag(scope=scope, value=site.tag(b"data", *parts))
        digests = digests[:, :0]
    arrays = list(UserStats(sizes, digests, grouped, held[:, None]))
    stats = task_of(dataset.schema).summarise(labels)
    if setup.balances_classes and stats.counts and dataset.schema.roles.weight:
        weights = np.bincount(labels, dataset.annotation(WEIGHT, indices))
        stats = stats.model_copy(update={"weights": dict(enumerate(weights.tolist()))})
    if isinstance(setup.labels, SumMasks):
        part = sums.of_labels(stats, dataset.schema.classes)
        arrays.append(totals.encode(part, keys.sum_keys, setup.labels))
    return Described(stats if setup.labels is True else LabelStats(), tag, arrays)


def compare(dataset: Dataset, task: CompareRequest, keys: Keyring) -> CompareResponse:
    """Return the blinded digests of the node's own groups of users, or of another node's."""
    groups = np.array_split(_indices(dataset, task.users), task.groups) if task.groups else []
    own = (_ids(dataset, group) + dataset.statistics(group).digests.tobytes() for group in groups)
    points = [*map(blinding.to_point, own), *task.points]
    return CompareResponse(points=blinding.blind(keys.secret, points))


def shown_schema(dataset: Dataset, rules: Rules, terms: Terms) -> tuple[Schema, str | None]:
    """Return the outline that a real site shows, and a digest of its statistics if it would tell
    them. The outline lacks the categories that too few rows have."""
    schema, is_borrowed = dataset.schema, "like" in dataset.origin.get("options", {})
    shown, is_own = outline(schema), not is_borrowed and outline(schema) != schema
    withholds = is_own and bool(terms.privacy or rules.require_secure_aggregation)
    if rules.min_rows > 1 and not is_borrowed and (is_own or schema.columns):
        features = DatasetView(dataset, View()).moments(np.arange(len(dataset.users))).features
        withholds |= is_own and bool(
            ((features.count > 0) & (features.count < rules.min_rows)).any()
        )
        if is_table(schema):
            rows = iter(np.rint(features.count * features.mean) >= rules.min_rows)
            common = [list(islice(rows, len(column.features))) for column in schema.columns]
            columns = [
                column.model_copy(update={"categories": tuple(compress(column.categories, kept))})
                for column, kept in zip(schema.columns, common, strict=True)
            ]
            shown = with_columns(schema, columns, id_ranges_of(schema))
    withholds |= shown.columns != schema.columns
    return shown, None if withholds else statistics_digest(schema)


def whole_schema(dataset: Dataset, rules: Rules) -> SchemaResponse:
    """Return the schema with its statistics, unless the site's rules withhold them."""
    terms = Terms(privacy="dp-sgd" if rules.needs_dp_sgd else None)
    if shown_schema(dataset, rules, terms)[1] is None:
        raise PolicyError("The site's rules withhold the statistics in its schema.")
    return SchemaResponse(data_schema=dataset.schema)


def masked_moments(dataset: Dataset, task: MomentsRequest, keys: Keyring, least: int) -> Response:
    """Return the node's part in the sums from which the agreed schema gets its statistics."""
    view = _as_view(dataset)
    if (
        view.schema.fill
        and RAW_FEATURES not in view.origin
        and view.origin.get("gaps") is not False
    ):
        warn(
            f"{dataset.name} does not record which values were missing, so any such keep this "
            "site's mean. Prepare it again from its source to give them the mean of all sites."
        )
    sums = view.moments(_indices(dataset, task.users)).sums(least)
    part = Totals(np.empty(0, np.uint32), list(sums))
    return Response(None, [totals.encode(part, keys.sum_keys, task.masks)])


def summary(dataset: Dataset, task: SummaryRequest, keys: Keyring, least: int) -> Response:
    """Return the node's summary, or its counts as a part in a sum."""
    found = tallies(_as_view(dataset), _indices(dataset, task.users), task.edges)
    if not task.masks:
        return Response(summarise(found, max(least, SMALLEST_CELL), task.edges is not None))
    # What a policy withholds from the site's own table could be worked out from that and the sum.
    cells = [cell for tally in found for cell in without_small(tally.counts.tolist(), least)]
    counts = np.array(
        [*(cell or 0 for cell in cells), *(cell is None for cell in cells)], np.uint32
    )
    rows = int(found[-1].counts.sum())
    part = Totals(counts, [rows]) if rows >= least else Totals(0 * counts, [0])
    return Response(DataSummary(), [totals.encode(part, keys.sum_keys, task.masks)])


def _as_view(dataset: Dataset) -> DatasetView:
    return dataset if isinstance(dataset, DatasetView) else DatasetView(dataset, View())


def _indices(dataset: Dataset, bits: bytes) -> Indices:
    return np.flatnonzero(from_bits(bits, len(dataset.users)))


def _ids(dataset: Dataset, indices: Indices) -> bytes:
    return json.dumps([dataset.users[index] for index in indices.tolist()]).encode()
