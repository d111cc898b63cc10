"""Importing TensorFlow with the settings that make its arithmetic repeatable."""

import os
import sys

from common.environment import ARITHMETIC
from common.model.backends import importing

# With growth, several nodes fit on one card.
GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TF_DETERMINISTIC_OPS": "1"}


def load_tensorflow(gpu: bool = False) -> None:
    """Import TensorFlow with our settings, unless someone has already done it with theirs."""
    if "tensorflow" in sys.modules:
        return
    on_gpu = {key: value for key, value in ARITHMETIC.items() if "CUDA" not in key} | GPU
    os.environ.update(on_gpu if gpu else ARITHMETIC)
    with importing("jax"):
        import tensorflow  # noqa: F401


def sees_gpu() -> bool:
    load_tensorflow()
    import tensorflow as tf

    return bool(tf.config.list_logical_devices("GPU"))
