"""What a node tells the server about its users' data when it joins."""

import json
from typing import NamedTuple

import numpy as np

from fedpace.client.secure import Keyring
from fedpace.client.site import Site
from fedpace.common.data.annotations import WEIGHT
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.user_lists import Indices, from_bits
from fedpace.common.data.validation import held_out_sizes
from fedpace.common.model.weights import Weights
from fedpace.common.protocol import sums
from fedpace.common.protocol.handshake import (
    CompareRequest,
    CompareResponse,
    DataTag,
    LabelStats,
    SetupRequest,
    UserStats,
)
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.secure import blinding, totals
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
        tag = DataTag(scope=scope, value=site.tag(b"data", scope.encode(), digests.tobytes()))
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


def _indices(dataset: Dataset, bits: bytes) -> Indices:
    return np.flatnonzero(from_bits(bits, len(dataset.users)))


def _ids(dataset: Dataset, indices: Indices) -> bytes:
    return json.dumps([dataset.users[index] for index in indices.tolist()]).encode()
