"""The loss that training uses against the one that the core computes in NumPy."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from fedpace.common.data.schema import Schema
from fedpace.common.tasks.registry import task_of
from tests.support.helpers import load_keras

load_keras()
from keras import ops  # noqa: E402

from fedpace.common.model.learning.heads import Head  # noqa: E402

ACTIVATIONS = {
    Head.SOFTMAX: lambda z: softmax(z, axis=1),
    Head.SIGMOIDS: expit,
    Head.SIGMOID: expit,
}


@pytest.mark.parametrize("head", Head)
def test_a_heads_losses_are_its_tasks(head):
    rng, is_regression = np.random.default_rng(0), head in (Head.VALUE, Head.VALUES)
    shape = (3,) * (head.name.startswith("LABEL") or head is Head.VALUES)
    classes = 1 if head is Head.VALUE else 2 if head.is_one_unit else 3
    task = "regression" if is_regression else "multilabel" if shape else "classification"
    schema = Schema(
        kind="vector",
        shape=(1,),
        classes=classes,
        task=task,
        label_shape=shape,
        default_model="softmax",
    )
    z = rng.normal(size=(8, 1 if head.is_one_unit else classes)).astype(np.float32)
    y = (
        rng.normal(size=(8, *shape))
        if is_regression
        else rng.integers(2 if shape else classes, size=(8, *shape))
    )
    if shape:
        y[0, 1] = np.nan if is_regression else -1
    y, outputs = (
        y.astype(schema.target_dtype),
        ops.array(
            ACTIVATIONS.get(Head.SIGMOIDS if head is Head.LABEL_SIGMOIDS else head, np.array)(z)
        ),
    )
    expected = task_of(schema).sample_losses(ops.convert_to_numpy(head.logits(outputs)), y)
    np.testing.assert_allclose(head.losses(ops.array(y), outputs), expected, rtol=1e-5)
