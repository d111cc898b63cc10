"""The package as users get it, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.helpers import ROOT, record, table

# It comes with Flower, and starts much faster than pip.
UV = Path(sys.executable).with_name("uv")
LINKED = "server", "client", "common", "data_prep"
# Imports the package beside a user's files, then lists which of the given names are installed.
PROBE = """
import sys
from importlib.util import find_spec

import fedpace.client, fedpace.data_prep, fedpace.server

assert "Run" in fedpace.__all__ and issubclass(fedpace.InputError, Exception)
sys.path.remove("")
print(*fedpace.__path__, *filter(find_spec, sys.argv[1:]), sep="\\n")
"""


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each way to give the package to an installer, as that installer's arguments."""
    folder = tmp_path_factory.mktemp("sources")
    call(sys.executable, "-m", "hatchling", "build", "--directory", folder, cwd=ROOT)
    (repository := folder / "repository").mkdir()
    no_bytecode = shutil.ignore_patterns("__pycache__")
    for name in ("fedpace", *LINKED):
        shutil.copytree(ROOT / name, repository / name, symlinks=True, ignore=no_bytecode)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.org"
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=test"]):
        call(*git, *words, cwd=repository)
    return {
        "wheel": list(folder.glob("*.whl")),
        "source archive": list(folder.glob("*.tar.gz")),
        "git URL": [f"git+{repository.as_uri()}"],
        "editable": ["--editable", ROOT],
    }


def install(arguments, folder):
    """Install into a new environment, put a user's files in `folder`, and return the bin folder."""
    venv.create(home := folder / "env", symlinks=True)
    # This borrows the dependencies. The checkout's own link is a .pth file there, and is not read.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    flags = "--no-deps", "--no-build-isolation", "--no-index", "--no-cache", "--no-config"
    call(UV, "pip", "install", "--python", home / "bin/python", *flags, *arguments)
    for name in LINKED:
        (folder / f"{name}.py").write_text(f"raise SystemExit('the wrong {name}.py')")
    # As in the folder into which the repository was cloned.
    (folder / "fedpace").mkdir()
    return home / "bin"


def files_under(package):
    found = (
        Path(top, name) for top, _, names in os.walk(package, followlinks=True) for name in names
    )
    return {str(path.relative_to(package)) for path in found if "__pycache__" not in path.parts}


@pytest.mark.parametrize("source", ["wheel", "source archive", "git URL", "editable"])
def test_an_install_exposes_the_whole_package_and_nothing_else(sources, tmp_path, source):
    python = install(sources[source], tmp_path) / "python"
    folders = [path.name for path in ROOT.iterdir() if path.is_dir() and path.name.isidentifier()]
    package, *importable = call(python, "-c", PROBE, *folders, cwd=tmp_path).splitlines()
    assert importable == ["fedpace"]
    assert Path(package).is_relative_to(ROOT if source == "editable" else tmp_path)
    expected = {"py.typed", "__init__.pyi", "report/templates/report.html"}
    expected |= {"studies/shipped/phones.toml", *(f"{name}/__init__.py" for name in LINKED)}
    assert expected < files_under(package) == files_under(ROOT / "fedpace")


@pytest.mark.usefixtures("without_keras")
def test_a_wheel_runs_the_demo_from_any_folder(sources, tmp_path):
    printed = call(install(sources["wheel"], tmp_path) / "fedpace", "demo", cwd=tmp_path)
    assert "FedAvg" in printed and "FedProx" in printed and "steps kept" in printed
    assert "FedProx" in (tmp_path / "runs/demo-1/report.html").read_text()
    for name, status in (("fedavg", "dropped"), ("fedprox", "partial")):
        run = tmp_path / "runs/demo-1" / name
        assert [node["step_rate"] for node in record(run)["nodes"]] == [None, None, 500, 500]
        assert {row["status"] for row in table(run, "ledger") if "slow" in row["node"]} == {status}


def test_the_package_the_makefile_and_the_readme_agree_on_python(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = [f"3.{minor}" for minor in range(9, 17)]
    allowed = list(SpecifierSet(project["requires-python"]).filter(versions))
    span = f"Python {allowed[0]} to {allowed[-1]}"
    assert re.findall(r"You need (Python \S+ to \S+)", (ROOT / "README.md").read_text()) == [span]
    python = tmp_path / "python"
    python.touch(mode=0o700)
    make = "make", "-f", ROOT / "Makefile", ".venv/bin/pip", f"PYTHON={python}"
    for version in versions:
        python.write_text(f"#!/bin/sh\necho {version}\n")
        done = subprocess.run(make, cwd=tmp_path, capture_output=True, text=True, timeout=60)
        assert (done.returncode == 0) == (version in allowed)
        assert (f"needs {span}, and {python} is {version}" in done.stderr) != (version in allowed)
