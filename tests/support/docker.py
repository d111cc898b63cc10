"""Calling Docker, and building our images on whichever base $FEDPACE_BASE_IMAGE names."""

import json
import os
import shutil
import subprocess
import uuid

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


def inspect(name):
    return json.loads(docker("inspect", name))[0]


class Project:
    """A compose project with a name of its own."""

    def __init__(self, folder):
        self.folder, self.name, self.variables = folder, f"fedpace-test-{uuid.uuid4().hex[:8]}", {}

    def compose(self, *arguments):
        environment = os.environ | {key: str(value) for key, value in self.variables.items()}
        return docker("compose", "-p", self.name, *arguments, cwd=self.folder, env=environment)

    def containers(self, *services):
        return [inspect(name) for name in self.compose("ps", "--all", "-q", *services).split()]

    def exits(self):
        return [(c["State"]["Status"], c["State"]["ExitCode"]) for c in self.containers()]
