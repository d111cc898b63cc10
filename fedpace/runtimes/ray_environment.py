"""Connecting to Ray, and keeping it from using the network beyond this machine.

Ray binds every interface unless told that it is not a cluster. Even with usage statistics off, its
dashboard process queries the cloud metadata addresses, and after `ray start` it reports that the
statistics are off.
"""

import logging
import os
import signal
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

from fedpace.common.errors import InputError, RunError, summarize_error
from fedpace.runtimes import address

_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Keep a Ray that this process starts on loopback, and without its dashboard process.

    `include_dashboard=False` alone still starts that process.
    """
    with patch.dict(os.environ, _LOOPBACK), patch("ray._private.node.Node.start_api_server"):
        yield


def offline_ray(home: Path) -> dict[str, str]:
    """Return the environment variables that keep another program's Ray offline.

    `home` is an empty folder that replaces the user's home, and so hides packages installed there.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return _LOOPBACK | {"HOME": str(home), "RAY_USAGE_STATS_REPORT_URL": ""}


@contextmanager
def connected(cluster: str | None, **runtime_env: object) -> Iterator[Any]:
    """Connect to a cluster or start Ray here, with that runtime environment, and yield `ray`."""
    if find_spec("ray") is None:
        raise InputError("Ray is not installed. Install fedpace with its extra [simulation].")
    warnings.filterwarnings("ignore", "Tip: In future versions of Ray", FutureWarning)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedpace-"))
        if cluster:
            address.require_listener(cluster, "Ray cluster")
        on_terminate = signal.getsignal(signal.SIGTERM)
        # Ray puts the working folder first on its workers' import path.
        with nullcontext() if cluster else without_dashboard(), chdir(scratch):
            import ray

            stack.callback(ray.shutdown)
            try:
                ray.init(
                    cluster or "local",
                    runtime_env=runtime_env,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            except (ConnectionError, RuntimeError) as error:
                raise RunError(f"Cannot start on Ray: {summarize_error(error)}") from error
        signal.signal(signal.SIGTERM, on_terminate)
        yield ray
