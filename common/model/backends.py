"""Loading the library that Keras computes with. A process can have only one."""

import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from fedpace.common.environment import DETERMINISM
from fedpace.common.errors import InputError

# Keras imports these if it can, to read sound files and data frames and to draw galleries. They are
# a quarter of its import time.
_KERAS_EXTRAS = ("scipy.signal", "matplotlib", "pandas")
_withheld: list[str] = []


def withhold_keras_extras() -> None:
    """For fedpace's own processes. In a user's program Keras stays whole."""
    _withheld[:] = _KERAS_EXTRAS


def check_installed(engine: str) -> None:
    if engine == "jax" and "jax" not in sys.modules and find_spec("jax") is None:
        raise InputError("train.engine=jax needs fedpace's extra [jax]. Install it.")


def load_backend(engine: str, gpu: bool = False) -> None:
    """Only a process's first call decides whether it sees a GPU."""

    if (loaded := loaded_backend()) not in (None, engine):
        raise InputError(
            f"train.engine is {engine}, and this process has loaded Keras on {loaded}. Start a "
            f"client with --engine {engine}, or your own program with KERAS_BACKEND={engine}."
        )
    check_installed(engine)
    (load_jax if engine == "jax" else load_tensorflow)(gpu)


def loaded_backend() -> str | None:
    backend = getattr(sys.modules.get("keras"), "backend", None)
    return backend.backend() if backend else None


@contextmanager
def importing(*also_withheld: str) -> Iterator[None]:
    # Collecting among these imports' many lasting objects would only waste time.
    gc.disable()
    names = [*_withheld, *also_withheld] if _withheld else []
    absent: dict[str, Any] = {name: None for name in names if name not in sys.modules}
    sys.modules.update(absent)
    # Their C++ greets on stderr before it reads any log level.
    stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        os.dup2(null, 2)
        yield
    finally:
        os.dup2(stderr, 2)
        for descriptor in (stderr, null):
            os.close(descriptor)
        for name in absent:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


# One thread for each operation, since the order of a sum follows their number.
JAX_CPU = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}
# Memory is taken as it is needed, so that several processes fit on one card.
JAX_GPU = JAX_CPU | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
# Otherwise kernels are chosen by timing them, and some sum in the order in which threads arrive.
GPU_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def load_jax(gpu: bool = False) -> None:
    """Unless someone has already done it with their own settings."""
    if "keras" in sys.modules:
        return
    flags = {"XLA_FLAGS": f"{GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"}
    os.environ.update((JAX_GPU | flags if gpu else JAX_CPU) | {"KERAS_BACKEND": "jax"})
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


# With growth, several nodes fit on one card.
TENSORFLOW_GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TF_DETERMINISTIC_OPS": "1"}


def load_tensorflow(gpu: bool = False) -> None:
    """Import TensorFlow with our settings, unless someone has already done it with theirs."""
    if "tensorflow" in sys.modules:
        return
    on_gpu = {
        key: value for key, value in DETERMINISM.items() if "CUDA" not in key
    } | TENSORFLOW_GPU
    os.environ.update(on_gpu if gpu else DETERMINISM)
    with importing("jax"):
        import tensorflow  # noqa: F401


def sees_gpu() -> bool:
    load_tensorflow()
    import tensorflow as tf

    return bool(tf.config.list_logical_devices("GPU"))
