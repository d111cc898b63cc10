"""What a node finds out about the users who are dealt to it."""

import numpy as np

from fedpace.common.data.annotations import WEIGHT
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.user_lists import Indices, from_bits
from fedpace.common.data.validation import held_out_sizes
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.handshake import LabelStats, SetupRequest, UserStats
from fedpace.common.tasks.registry import task_of


def take(dataset: Dataset, assignment: SetupRequest) -> tuple[LabelStats, Weights]:
    """Also gives the arrays that go with a `SetupResponse`."""
    sizes, digests, labels = dataset.statistics(places := _places(dataset, assignment.users))
    held = held_out_sizes(dataset, places, sizes[:, 0], assignment.validation, assignment.seed)
    grouped = np.zeros((len(sizes), len(assignment.class_groups)), np.int64)
    for column, classes in enumerate(assignment.class_groups):
        owners = np.repeat(np.arange(len(sizes)), sizes[:, 0])[np.isin(labels, classes)]
        grouped[:, column] = np.bincount(owners, minlength=len(sizes))
    compared = dataset.statistics(_places(dataset, assignment.compare)).digests
    census = UserStats(sizes, digests, grouped, held[:, None])
    targets = task_of(dataset.schema).summarise(labels)
    if assignment.balances_classes and targets.counts and dataset.schema.roles.weight:
        sums = np.bincount(labels, dataset.annotation(WEIGHT, places))
        targets = targets.model_copy(update={"weights": dict(enumerate(sums.tolist()))})
    return targets, [*census, compared]


def _places(dataset: Dataset, bits: bytes) -> Indices:
    return np.flatnonzero(from_bits(bits, len(dataset.users)))
