import os
import shutil
import subprocess

import pytest

from tests.support import toy
from tests.support.helpers import unavailable


@pytest.fixture
def exacting_words(toy_data):
    return [f"{key}={value}" for key, value in toy.exacting(toy_data).items()]


@pytest.fixture
def littered_folder(tmp_path):
    """A user's folder whose files have the names of our packages."""
    folder = tmp_path / "my project"
    folder.mkdir()
    for name in ("server", "client", "common", "data_prep"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('imported the wrong {name}.py')")
    return folder


@pytest.fixture(scope="session")
def isolated():
    """A command prefix that gives a network with nothing but loopback."""
    prefix = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if os.geteuid() or not shutil.which("ip") or subprocess.run([*prefix, "true"]).returncode:
        unavailable("network namespaces need Linux, root and iproute2")
    return prefix
