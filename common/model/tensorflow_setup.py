"""Importing TensorFlow with the settings that make its arithmetic repeatable."""

import gc
import os
import sys
from pathlib import Path
from typing import Any

from common.environment import ARITHMETIC

# With growth, several nodes fit on one card.
GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TF_DETERMINISTIC_OPS": "1"}


# Keras imports these if it can, to read sound files and data frames and to draw galleries. They are
# a quarter of its import time.
_KERAS_EXTRAS = ("scipy.signal", "matplotlib", "pandas")
_withheld: list[str] = []


def withhold_keras_extras() -> None:
    """For fedpace's own processes. In a user's program Keras stays whole."""
    _withheld[:] = _KERAS_EXTRAS


def load_tensorflow(gpu: bool = False) -> None:
    """Import TensorFlow with our settings, unless someone has already done it with theirs."""
    if "tensorflow" in sys.modules:
        return
    on_gpu = {key: value for key, value in ARITHMETIC.items() if "CUDA" not in key} | GPU
    os.environ.update(on_gpu if gpu else ARITHMETIC)
    # Its C++ greets on stderr before it reads any log level.
    stderr = os.dup(2)
    # Collecting among this import's many lasting objects would only waste time.
    gc.disable()
    absent: dict[str, Any] = {name: None for name in _withheld if name not in sys.modules}
    sys.modules.update(absent)
    try:
        with Path(os.devnull).open("w") as null:
            os.dup2(null.fileno(), 2)
        import tensorflow  # noqa: F401
    finally:
        for name in absent:
            del sys.modules[name]
        gc.freeze()
        gc.enable()
        os.dup2(stderr, 2)
        os.close(stderr)


def sees_gpu() -> bool:
    load_tensorflow()
    import tensorflow as tf

    return bool(tf.config.list_logical_devices("GPU"))
