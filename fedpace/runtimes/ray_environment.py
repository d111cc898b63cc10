"""Keeping Ray on this machine."""

from pathlib import Path


def offline_ray(home: Path) -> dict[str, str]:
    """Variables for a Ray that is about to start, given an empty folder.

    Even with usage statistics off, Ray asks the cloud metadata addresses where it is, unless it
    finds this file in its home. It also binds every interface unless told that it is no cluster.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {"HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
