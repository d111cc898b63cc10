"""Fixtures that several end-to-end files share."""

import pytest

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
def without_extras(tmp_path_factory, monkeypatch):
    """Hide JAX and pandas from new processes, since TensorFlow takes seconds to import them."""
    folder = tmp_path_factory.mktemp("hidden")
    for name in ("jax", "pandas"):
        (folder / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    monkeypatch.setenv("PYTHONPATH", str(folder))


@pytest.fixture(scope="session")
def femnist(tmp_path_factory):
    """The folder of ten real FEMNIST writers, prepared from LEAF's files."""
    folder = tmp_path_factory.mktemp("femnist") / "data"
    command("prepare", real_data("leaf-femnist"), "-o", folder)
    return folder
