"""Facts about this machine, and the variables that Flower, Ray and TensorFlow read on import."""

import ctypes
import os
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

STATE_VARIABLE = "FEDPACE_STATE"

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}

# Each of these changes a result's low bits, so none is left to the machine's default.
DETERMINISM = {
    "KERAS_BACKEND": "tensorflow",
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_NUM_INTRAOP_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "-1",
}

# OpenBLAS's idle threads would otherwise spin for a tenth of a second after loading and each call.
NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4"}

# TensorFlow's own allocator is a little quicker, but nothing else can use what it has freed.
SYSTEM_ALLOCATOR = {"TF_ONEDNN_USE_SYSTEM_ALLOCATOR": "1"}

QUIET = {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE"}


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def gpus() -> list[str]:
    """Return the cards that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.check_output(query, text=True, timeout=60).replace("\n", ",")
    return [card for card in map(str.strip, (listed or "").split(",")) if card not in ("", "-1")]


def share_one_heap() -> None:
    """Make all threads share one heap.

    Otherwise glibc keeps a freed model in the heap of each thread that once held one.
    """
    if sys.platform == "linux":
        arena_max = -8
        ctypes.CDLL(None).mallopt(arena_max, 1)


def reuse_freed_memory() -> None:
    """Make glibc keep freed arrays of up to 32 MiB for the next ones.

    Otherwise it returns each to the kernel, and every trip faults in all of its pages again.
    """
    if sys.platform == "linux":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**26)


def release_freed_memory() -> None:
    """Make glibc return what is freed to the kernel, including the gaps in its heap."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def versions() -> dict[str, str]:
    """Return the versions of Python and of the installed packages that can affect a result."""
    packages = ("fedpace", "flwr", "tensorflow", "keras", "numpy", "h5py", "grpcio")
    found = {"python": platform.python_version()}
    for name in packages:
        # A local run on JAX needs neither Flower nor TensorFlow.
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def cpu() -> str:
    """Return the processor's name and its vector instructions, which decide a result's low bits."""
    if sys.platform != "linux":
        return f"{platform.machine()} {platform.processor()}"
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    vector = [name for name in ("avx2", "avx512f") if name in facts.get("flags", "").split()]
    return " ".join([facts.get("model name", ""), platform.machine(), *vector]).strip()


def cache_folder() -> Path:
    """Return the folder for downloads and for all else that can be made again."""
    import platformdirs

    return Path(os.environ.get("FEDPACE_CACHE") or platformdirs.user_cache_dir("fedpace"))
