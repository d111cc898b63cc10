"""Fixtures that several end-to-end files share."""

import pytest

from tests.support.docker import Project, build_images, inspect
from tests.support.helpers import command, real_data


@pytest.fixture
def working_folder(tmp_path):
    """A user's folder with a server.py, a client.py and more, which fedpace must never import."""
    folder = tmp_path / "my project"
    folder.mkdir()
    for name in ("server", "client", "common", "data_prep"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('imported the user\\'s {name}.py')")
    return folder


@pytest.fixture
def default_install(tmp_path_factory):
    """Variables that hide what a default install lacks, and TensorFlow spends seconds importing."""
    folder = tmp_path_factory.mktemp("hidden")
    for name in ("jax", "pandas", "sklearn"):
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError('hidden', name={name!r})")
    return {"PYTHONPATH": folder}


@pytest.fixture(scope="session")
def femnist(tmp_path_factory):
    """The folder of ten real FEMNIST writers, prepared from LEAF's files."""
    folder = tmp_path_factory.mktemp("femnist") / "data"
    command("prepare", real_data("leaf-femnist"), "-o", folder)
    return folder


@pytest.fixture(scope="session")
def images():
    build_images()
    return [inspect(f"fedpace-{side}") for side in ("server", "client")]


@pytest.fixture
def project(images, tmp_path):
    started = Project(tmp_path / "project")
    yield started
    print(started.compose("logs", "--tail=30"))
    started.compose("down", "--volumes", "--timeout=1")
