"""The package as users get it, outside the checkout."""

import subprocess
import sys
import sysconfig
import venv

import pytest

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
    assert call(home / "bin/python", "-Pc", "import server; print(server.__file__)").startswith(
        str(site)
    )

    printed = call(home / "bin/fedpace", "demo", cwd=tmp_path)
    assert "FedAvg" in printed and "FedProx" in printed and "steps kept" in printed
    assert "FedProx" in (tmp_path / "runs/demo-1/report.html").read_text()
    for name, status in (("fedavg", "dropped"), ("fedprox", "partial")):
        run = tmp_path / "runs/demo-1" / name
        assert [node["step_rate"] for node in record(run)["nodes"]] == [None, None, 500, 500]
        assert {row["status"] for row in table(run, "ledger") if "slow" in row["node"]} == {status}


@pytest.mark.parametrize("name", ["server", "common"])
def test_a_users_file_that_hides_ours_is_named(tmp_path, name):
    (tmp_path / f"{name}.py").touch()
    command = sys.executable, "-c", "import fedpace"
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert f"{tmp_path / name}.py hides fedpace's own package" in done.stderr
    assert "Usage" in call(sys.executable, "-m", "fedpace", "--help", cwd=tmp_path)
