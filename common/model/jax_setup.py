"""Importing Keras on JAX, with the settings that make its arithmetic repeatable."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from common.errors import InputError
from common.model.backends import importing

# One thread for each operation, since the order of a sum follows their number.
CPU = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}
# Memory is taken as it is needed, so that several processes fit on one card.
GPU = CPU | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# Otherwise kernels are chosen by timing them, and some sum in the order in which threads arrive.
GPU_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def load_jax(gpu: bool = False) -> None:
    """Unless someone has already done it with their own settings."""
    if "keras" in sys.modules:
        return
    flags = {"XLA_FLAGS": f"{GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"}
    os.environ.update((GPU | flags if gpu else CPU) | {"KERAS_BACKEND": "jax"})
    # Keras would import it wherever it is installed, and a model's use of it could not be traced.
    absent: Any = None
    sys.modules.setdefault("tensorflow", absent)
    with importing():
        import jax
        import keras  # noqa: F401

        jax.devices()


@contextmanager
def refusing_tensorflow() -> Iterator[None]:
    """Adds the remedy to the error of a model that reached for it."""
    try:
        yield
    except InputError as error:
        cause = error.__cause__
        # Keras raises a layer's error again, with paragraphs of its own around it.
        while cause and isinstance(cause.__context__, ImportError):
            cause = cause.__context__
        if not (isinstance(cause, ImportError) and "tensorflow" in str(cause).lower()):
            raise
        place = re.split(r": (?:\w+Error|Exception)", str(error))[0]
        what = "it imports TensorFlow" if cause.name else str(cause).partition(". ")[0]
        raise InputError(
            f"{place}: {what}, which train.engine=jax cannot run. Write it with `keras` and "
            "`keras.ops`, or set train.engine=tensorflow."
        ) from error
