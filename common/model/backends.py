"""Loading the library that Keras computes with. A process can have only one."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from common.errors import InputError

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
    from common.model import jax_setup, tensorflow_setup

    if (loaded := loaded_backend()) not in (None, engine):
        raise InputError(
            f"train.engine is {engine}, and this process has loaded Keras on {loaded}. Start a "
            f"client with --engine {engine}, or your own program with KERAS_BACKEND={engine}."
        )
    check_installed(engine)
    (jax_setup.load_jax if engine == "jax" else tensorflow_setup.load_tensorflow)(gpu)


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
