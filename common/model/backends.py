"""The registry of engines, and the loading of their Keras backends. A process can have only one.

Libraries are imported by name, so that the core can read `ENGINES` without depending on them.
"""

import gc
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from fedpace.common.console import one_line
from fedpace.common.environment import DETERMINISM, QUIET
from fedpace.common.errors import InputError

# Keras imports these if it can, to read sound files and data frames and to draw galleries. They are
# a quarter of its import time.
_KERAS_EXTRAS = ("scipy.signal", "matplotlib", "pandas", "sklearn")
_withheld: list[str] = []
_import_output: list[str] = []

# One thread for each operation, since the order of a sum depends on the number of threads.
JAX_CPU = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "1", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}
# Both libraries allocate GPU memory on demand, so that several processes fit on one card.
JAX_GPU = JAX_CPU | {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
TENSORFLOW_GPU = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "TF_DETERMINISTIC_OPS": "1"}
# Otherwise kernels are chosen by timing them, and some sum in the order in which threads arrive.
XLA_GPU_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


def load_tensorflow(gpu: bool = False) -> None:
    """Import TensorFlow with deterministic settings, unless it is imported already."""
    if "tensorflow" in sys.modules:
        return
    any_device = {key: value for key, value in DETERMINISM.items() if "CUDA" not in key}
    os.environ.update(any_device | TENSORFLOW_GPU if gpu else DETERMINISM)
    with _quiet_fast_import(gpu, "jax"):
        tensorflow = import_module("tensorflow")
        if gpu:
            tensorflow.config.list_physical_devices("GPU")


def load_jax(gpu: bool = False) -> None:
    """Import Keras on JAX with deterministic settings, unless Keras is imported already."""
    if "keras" in sys.modules:
        return
    flags = {"XLA_FLAGS": f"{XLA_GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"}
    os.environ.update((JAX_GPU | flags if gpu else JAX_CPU) | {"KERAS_BACKEND": "jax"})
    # Keras would import it wherever it is installed, and a model's use of it could not be traced.
    blocked: Any = None
    sys.modules.setdefault("tensorflow", blocked)
    with _quiet_fast_import(gpu):
        jax = import_module("jax")
        import_module("keras")
        jax.devices()


@contextmanager
def _explain_tensorflow_import() -> Iterator[None]:
    """Add the remedy to the error of a model that imports TensorFlow under JAX."""
    try:
        yield
    except InputError as error:
        cause = error.__cause__
        # Keras raises a layer's error again, with paragraphs of its own around it.
        while cause and isinstance(cause.__context__, ImportError):
            cause = cause.__context__
        if not (isinstance(cause, ImportError) and "tensorflow" in str(cause).lower()):
            raise
        where = re.split(r": (?:\w+Error|Exception)", str(error))[0]
        what = "it imports TensorFlow" if cause.name else str(cause).partition(". ")[0]
        raise InputError(
            f"{where}: {what}, which train.engine=jax cannot run. Write it with `keras` and "
            "`keras.ops`, or set train.engine=tensorflow."
        ) from error


class EngineSpec(NamedTuple):
    """What fedpace knows of an engine before it imports the engine's library.

    The name is also that of the library, of its Keras backend, and of the package under
    `fedpace.client.engines` whose module `engine` has a function `build_engine`.
    """

    name: str
    title: str
    """The library's name in messages."""
    gpu_package: str
    """What pip must install for the library to use a GPU."""
    load: Callable[[bool], None]
    """Imports the library, for a GPU if the argument is true."""
    extra: str | None = None
    """The extra of fedpace that installs the library, if it is optional."""
    build_device: str | None = None
    """The device on which a node builds its model, if not the library's default."""
    explain_errors: Callable[[], AbstractContextManager[None]] = nullcontext
    """Adds this engine's remedies to the errors of building a model."""


# The lambdas look their loaders up at each call, so that a test can replace them.
_DEFAULT = EngineSpec(
    "tensorflow", "TensorFlow", "tensorflow[and-cuda]", lambda gpu: load_tensorflow(gpu)
)
# Both on CUDA 12, since the cuDNN packages of two versions overwrite each other.
_JAX = EngineSpec(
    "jax",
    "JAX",
    "jax[cuda12]",
    lambda gpu: load_jax(gpu),
    extra="jax",
    build_device="cpu",
    explain_errors=_explain_tensorflow_import,
)
ENGINES = {spec.name: spec for spec in (_DEFAULT, _JAX)}


def engine_spec(name: str) -> EngineSpec:
    """Return an engine's entry. An unknown name gets the default engine, so that the server can
    report the mismatch when the node joins."""
    return ENGINES.get(name, _DEFAULT)


def check_installed(engine: str) -> None:
    """Raise InputError if the engine's library is optional and missing."""
    extra = engine_spec(engine).extra
    if extra and engine not in sys.modules and find_spec(engine) is None:
        raise InputError(
            f"train.engine={engine} needs fedpace's extra [{extra}], which is not installed. "
            f"Run: pip install 'fedpace[{extra}]'"
        )


def load_backend(engine: str, gpu: bool = False) -> None:
    """Load the engine's Keras backend. A process's first call decides whether it sees a GPU."""
    if (loaded := loaded_backend()) not in (None, engine):
        raise InputError(
            f"train.engine is {engine}, and this process has loaded Keras on {loaded}. Start a "
            f"client with --engine {engine}, or your own program with KERAS_BACKEND={engine}."
        )
    check_installed(engine)
    engine_spec(engine).load(gpu)


def loaded_backend() -> str | None:
    """Return the name of Keras's backend, or None if Keras is not imported yet."""
    backend = getattr(sys.modules.get("keras"), "backend", None)
    return backend.backend() if backend else None


def cuda_errors() -> str:
    """Return what the backend printed about CUDA or the GPU while it loaded, in one line."""
    lines = (line for line in _import_output if re.search("cuda|cuinit|cudnn|gpu", line, re.I))
    return one_line(" ".join(dict.fromkeys(lines)))


def withhold_keras_extras() -> None:
    """Make Keras load without its optional imports. Only fedpace's own processes call this."""
    _withheld[:] = _KERAS_EXTRAS


@contextmanager
def _quiet_fast_import(gpu: bool, *also_withheld: str) -> Iterator[None]:
    if gpu and os.environ.get("TF_CPP_MIN_LOG_LEVEL") == QUIET["TF_CPP_MIN_LOG_LEVEL"]:
        # Both libraries report CUDA's failures only in this log.
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "1"
    # These imports create many long-lived objects, so garbage collection would only waste time.
    gc.disable()
    names = [*_withheld, *also_withheld] if _withheld else []
    blocked: dict[str, Any] = {name: None for name in names if name not in sys.modules}
    sys.modules.update(blocked)
    # Their C++ writes to stderr before it reads any log level.
    stderr, log = os.dup(2), _scratch_file() if gpu else os.open(os.devnull, os.O_RDWR)
    try:
        os.dup2(log, 2)
        yield
    finally:
        os.dup2(stderr, 2)
        _import_output[:] = os.pread(log, 2**16, 0).decode(errors="replace").splitlines()
        for descriptor in (stderr, log):
            os.close(descriptor)
        for name in blocked:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


def _scratch_file() -> int:
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
