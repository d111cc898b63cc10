"""The package as users get it, outside the checkout."""

import re
import subprocess
import sys
import sysconfig
import tomllib
import venv

import pytest
from packaging.specifiers import SpecifierSet

from tests.support.helpers import ROOT, record, table


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.usefixtures("without_keras")
def test_a_wheel_runs_the_demo_from_any_folder(tmp_path):
    pip = sys.executable, "-m", "pip"
    call(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT)
    home = tmp_path / "env"
    venv.create(home)
    # Borrows the dependencies. The checkout's own link is a .pth file there, and is not followed.
    (site,) = home.glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    wheel = next(tmp_path.glob("*.whl"))
    call(*pip, "--python", home / "bin/python", "install", "--no-deps", "--ignore-installed", wheel)
    (tmp_path / "server.py").write_text("raise SystemExit('the wrong server.py')")
    assert call(
        home / "bin/python", "-Pc", "import fedpace.server as s; print(s.__file__)"
    ).startswith(str(site))

    printed = call(home / "bin/fedpace", "demo", cwd=tmp_path)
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
