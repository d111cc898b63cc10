"""Calling Docker, and building our images on whichever base $FEDPACE_BASE_IMAGE names."""

import shutil
import subprocess

from tests.support.helpers import ROOT, TIMEOUT, unavailable


def docker(*arguments, code=0, seconds=TIMEOUT, **options):
    """Run Docker and return its output, or its errors if `code` says that it must fail."""
    done = subprocess.run(
        ["docker", *map(str, arguments)], capture_output=True, text=True, timeout=seconds, **options
    )
    assert done.returncode == code, done.stdout[-3000:] + done.stderr[-3000:]
    return (done.stderr if code else done.stdout).strip()


def build_images():
    """Build the images of the checkout's compose file."""
    for probe in ("info", "compose version"):
        if (
            not shutil.which("docker")
            or subprocess.run(["docker", *probe.split()], capture_output=True).returncode
        ):
            unavailable(f"`docker {probe}` fails, so there is no Docker Engine with Compose")
    docker("compose", "build", cwd=ROOT, seconds=1200)
