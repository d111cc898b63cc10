import pytest


@pytest.fixture
def littered_folder(tmp_path):
    """A user's folder whose files have the names of our packages."""
    folder = tmp_path / "my project"
    folder.mkdir()
    for name in ("server", "client", "common", "data_prep"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('imported the wrong {name}.py')")
    return folder
