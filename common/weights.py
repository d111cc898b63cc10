"""A model's weights: a list of arrays in the order of Keras's `model.weights`."""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Weights = list[NDArray[Any]]
Layout = list[tuple[tuple[int, ...], str]]


def sha256(weights: Weights) -> str:
    digest = hashlib.sha256()
    for array in weights:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def layout(weights: Weights) -> Layout:
    return [(array.shape, array.dtype.str) for array in weights]


def all_finite(weights: Weights) -> bool:
    return all(np.isfinite(array).all() for array in weights)
