"""Whether a batch may be filled up to a fixed size with rows that a mask leaves out."""

from typing import Any

import numpy as np
from keras import ops

from common.model.learning.learner import Learner, Values
from common.model.learning.traits import trial_samples
from common.seeding import stream


def can_pad(learner: Learner, is_built_in: bool) -> bool:
    """Statistics would see the padding, and so would any loss that is not a mean over samples, as
    an objective need not be."""
    if learner.has_statistics or learner.objective or learner.traits.loss == "compute_loss":
        return False
    try:
        return is_built_in or _padding_changes_nothing(learner)
    except Exception:
        return False


def _padding_changes_nothing(learner: Learner) -> bool:
    rng, (live, frozen) = stream(0, "padding"), learner.split_weights()
    trainable, state = learner.arrays(live, rng)
    # Shaken, since weights that start at zero would hide what lies before them.
    trainable = [(w + rng.normal(0, 0.05, w.shape)).astype(w.dtype) for w in trainable]
    groups = trainable, state, frozen.arrays
    values = Values(*([ops.convert_to_tensor(array) for array in group] for group in groups))
    x, y = trial_samples(learner.model, learner.schema)

    def loss(rows: list[int], training: bool) -> Any:
        mask = ops.array([1.0, 1.0, 0.0, 0.0]) if len(rows) > 2 else None
        batch = (ops.take(part, ops.array(rows), axis=0) for part in (x, y))
        return float(learner.loss(values, next(batch), next(batch), training, mask)[0])

    # Random layers draw by the batch's shape, so only batches of one shape can be compared.
    unpadded = loss([0, 1], training := not learner.has_seeds)
    same_mean = np.isclose(unpadded, loss([0, 1, 2, 3], training), rtol=1e-5)
    return bool(same_mean and loss([0, 1, 2, 3], True) == loss([0, 1, 0, 0], True))
