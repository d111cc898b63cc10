"""Keeping Ray from using the network beyond this machine.

Ray binds every interface unless told that it is not a cluster. Even with usage statistics off, its
dashboard process queries the cloud metadata addresses, and after `ray start` it reports that the
statistics are off.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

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
