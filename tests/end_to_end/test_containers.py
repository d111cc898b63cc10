"""The real Dockerfiles and compose files, on whichever base $FEDPACE_BASE_IMAGE names."""

import json
import os
import shutil
import subprocess
from urllib.request import ProxyHandler, build_opener

import pytest

from fedpace.common.data.dataset import Dataset
from fedpace.runs.replay import prepare_replay
from tests.support import memory, toy
from tests.support.docker import docker, inspect
from tests.support.helpers import ROOT, command, record, table
from tests.support.processes import free_port, rows_so_far, wait_for, wait_for_round

pytestmark = pytest.mark.containers

# Neither root nor the images' own user, where the tests have the right to choose.
OWNER = os.getuid() or 4321
HOSPITALS = "north", "south", "east", "west"
CODE = {"/project/model.py", "/project/objective.py"}
LINEAR_MODEL = """
import keras

def build(input_shape, num_classes):
    layers = keras.layers.Flatten(), keras.layers.Dense(num_classes)
    return keras.Sequential([keras.Input(input_shape), *layers])
"""
# A user's server.py, which imports their client.py beside fedpace's modules of the same names.
USERS_SERVER = """
import importlib.metadata, importlib.util, json, os, sys

import client
import fedpace.cli, fedpace.client.node, fedpace.common, fedpace.data_prep, fedpace.server
from fedpace import *

packages = importlib.metadata.packages_distributions()
caches = [getattr(module, "__dict__", {}).get("__cached__") for module in sys.modules.values()]
print(json.dumps({
    "client": client.__file__,
    "top level": [name for name, owners in packages.items() if "fedpace" in owners],
    "importable": [name for name in ("common", "data_prep") if importlib.util.find_spec(name)],
    "uncompiled": [c for c in caches if c and c.startswith("/opt/") and not os.path.exists(c)],
}))
"""


@pytest.fixture
def checkout(project):
    """A project with the checkout's compose file."""
    shutil.copytree(ROOT / "docker", project.folder / "docker")
    shutil.copy(ROOT / "docker-compose.yml", project.folder)
    (project.folder / "runs").mkdir()
    os.chown(project.folder / "runs", OWNER, -1)
    return project


def on_numpy(project, file, services, working_folder):
    """Make a project train on the NumPy engine, with a user's server.py on the import path."""
    engine = ROOT / "tests/support/without_keras"
    # These choose NumPy's kernels, which must be the same here for a replay to be exact.
    kernels = {key: value for key, value in os.environ.items() if key.startswith("OPENBLAS_")}
    service = {
        "environment": {"PYTHONPATH": "/work:/engine"} | kernels,
        "volumes": [f"{working_folder}:/work:ro", f"{engine}:/engine:ro"],
    }
    service |= {"working_dir": "/work"} if "client" in services else {}
    (project.folder / file).write_text(json.dumps({"services": dict.fromkeys(services, service)}))


@pytest.fixture
def checkout_without_keras(checkout, working_folder):
    services = "server", "client", "straggler"
    on_numpy(checkout, "docker-compose.override.yml", services, working_folder)
    return checkout


def test_the_images_have_one_package_which_works_beside_a_users_server_py(images, tmp_path):
    (folder := tmp_path / "work").mkdir()
    (folder / "server.py").write_text(USERS_SERVER)
    (folder / "client.py").touch()
    flags = "--rm", "--network=none", f"--volume={folder}:/work:ro", "--workdir=/work"
    for image in images:
        found = json.loads(docker("run", *flags, "--entrypoint=python", image["Id"], "server.py"))
        assert found == {
            "client": "/work/client.py",
            "top level": ["fedpace"],
            "importable": [],
            "uncompiled": [],
        }


def test_the_images(images):
    server, client = images
    assert server["RootFS"]["Layers"] == client["RootFS"]["Layers"]
    for image in images:
        assert docker("run", "--rm", "--entrypoint=id", image["Id"], "-u") == "1000"
        assert not image["Config"].get("ExposedPorts")
        check = image["Config"]["Healthcheck"]["Test"]
        probe = ["sh", "-c", check[1]] if check[0] == "CMD-SHELL" else check[1:]
        idle = ["docker", "run", "--rm", "--network=none", "--entrypoint", probe[0], image["Id"]]
        assert subprocess.run([*idle, *probe[1:]], capture_output=True, timeout=120).returncode == 1


def test_a_bare_up_trains_and_replays(checkout_without_keras):
    """The written project's test trains on Keras in the same images."""
    checkout = checkout_without_keras
    checkout.compose("up")
    assert checkout.exits() == [("exited", 0)] * 5
    assert not any(c["HostConfig"]["PortBindings"] for c in checkout.containers())
    run = checkout.folder / "runs/run-001"
    assert record(run)["runtime"]["credentials"] and "warning" not in checkout.compose("logs")
    assert {path.stat().st_uid for path in [run, *run.iterdir()]} == {OWNER}
    assert [node["step_rate"] for node in record(run)["nodes"]] == [None, None, 500, 500]
    assert any(0 < int(r["steps_done"]) < int(r["steps_planned"]) for r in table(run, "ledger"))
    assert memory.replays_exactly(run)


def test_fedbuff_from_a_config_file_replays(checkout_without_keras):
    checkout = checkout_without_keras
    checkout.variables = {"FEDPACE_NODES": 2, "FEDPACE_CONFIG": "./docker/fedbuff.toml"}
    checkout.compose("up", "--scale=client=1", "--scale=straggler=1")
    assert checkout.exits() == [("exited", 0)] * 3
    run = checkout.folder / "runs/run-001"
    (slow,) = (node["name"] for node in record(run)["nodes"] if node["step_rate"])
    rows = [row for row in table(run, "ledger") if row["node"] == slow]
    assert 0 < len(rows) < 200 and any(int(row["staleness"]) for row in rows)
    assert memory.replays_exactly(run)


def test_a_users_experiment_with_a_network_cut_and_restarts(checkout_without_keras, tmp_path):
    checkout = checkout_without_keras
    data, config = toy.write(tmp_path / "my data"), tmp_path / "my.toml"
    model = tmp_path / "mine.py"
    model.write_text(LINEAR_MODEL)
    config.write_text(
        "rounds = 1000000\ntrain.steps = 20\nstragglers = {deadline = 0.1, grace = 3}"
    )
    checkout.variables = {"FEDPACE_NODES": 2, "FEDPACE_STEP_RATE": 100, "FEDPACE_MODEL": model}
    checkout.variables |= {"FEDPACE_DATA": data, "FEDPACE_CONFIG": config}
    up, run = ("up", "--scale=client=1", "--scale=straggler=1"), checkout.folder / "runs/run-001"
    checkout.compose(*up, "--detach")
    wait_for_round(run, 3)
    wait_for(lambda: {c["State"]["Health"]["Status"] for c in checkout.containers()} == {"healthy"})
    (fast,), network = checkout.containers("client"), f"{checkout.name}_default"

    def fast_node_is(status):
        seen, name = len(rows_so_far(run, "ledger")), fast["Config"]["Hostname"]
        wait_for(
            lambda: (
                (name, status)
                in {(r["node"], r["status"]) for r in rows_so_far(run, "ledger")[seen:]}
            )
        )

    docker("network", "disconnect", network, fast["Id"])
    fast_node_is("lost")
    docker("network", "connect", network, fast["Id"])
    fast_node_is("complete")

    checkout.compose("kill", "server")
    reached = len(rows_so_far(run, "rounds"))
    checkout.compose("start", "server")
    wait_for_round(run, reached + 3)
    assert inspect(fast["Id"])["State"]["StartedAt"] == fast["State"]["StartedAt"]
    checkout.compose("stop")
    assert record(run)["status"] == "interrupted"
    assert [path.name for path in run.parent.iterdir()] == ["run-001"]
    # A node joins only if it has the same file as the server.
    assert record(run)["config"]["model"]["name"] == "/experiment/model.py:build"
    replay = prepare_replay(
        run, {"model.name": f"{model}:build", "data.path": str(data)}, tmp_path / "replay"
    )
    memory.finish(replay.run, [memory.node(data, custom_model=f"{model}:build")])
    assert replay.run.record.rounds_done >= reached + 2 and replay.first_difference() is None


def test_a_written_project_isolates_each_writer(project, femnist, tmp_path):
    (model := tmp_path / "mine.py").write_text(LINEAR_MODEL)
    code = f"model.name={model}:build", f"train.objective={toy.personal()['train.objective']}"
    words = "algorithm.name=fedprox rounds=3 train.steps=50 train.lr=0.001 stragglers.deadline=0.5"
    words += " train.options.towards=global privacy.secure_aggregation=true"
    flags = "--clients 2 --users-per-client 1 --slow-clients 1 --step-rate 20 --cpus 0.9"
    command("compose", femnist, *code, *words.split(), *flags.split(), "-o", project.folder)
    for path in project.folder.rglob("*"):
        os.chown(path, OWNER, -1)
    # Until it is healthy, for which the check too has to read the credentials.
    project.compose("up", "--wait", "server")
    project.compose("up")
    assert project.exits() == [("exited", 0)] * 3
    assert (project.folder / "secrets/server/key.pem").stat().st_mode & 0o077 == 0

    def mounts(service):
        return {m["Destination"]: m["Source"] for m in project.containers(service)[0]["Mounts"]}

    assert mounts("server").keys() == {"/runs", "/project/config.toml", "/secrets", *CODE}
    run = project.folder / "runs/run-001"
    assert {path.stat().st_uid for path in [run, *run.iterdir()]} == {OWNER}
    for name in ("client-1", "slow-1"):
        assert mounts(name).keys() == {"/data", "/secrets", "/state", *CODE}
        partition = Dataset.open(project.folder / "data" / name)
        assert mounts(name)["/data"] == partition.name
        assert partition.users == [
            row["user"] for row in table(run, "users") if row["node"] == name
        ]
        assert (len(partition.users), partition.schema.classes) == (1, 62)
    assert project.containers("slow-1")[0]["HostConfig"]["NanoCpus"] == 9 * 10**8
    assert all(
        0 < int(r["steps_done"]) <= 10 for r in table(run, "ledger") if r["node"] == "slow-1"
    )
    assert record(run)["runtime"]["credentials"]
    assert record(run)["model_sha256"] in command("replay", run, *code).stdout


def test_the_tutorials_consortium_loses_a_site_and_its_server(project, working_folder):
    folder, names = shutil.copytree(ROOT / "docs/tutorial", project.folder), HOSPITALS
    command("credentials", folder / "secrets", "--host", "server", *(f"--site={n}" for n in names))
    for name in ("runs", *(f"sites/{name}" for name in names)):
        (folder / name).mkdir(parents=True)
    config = folder / "consortium.toml"
    config.write_text(config.read_text().replace("rounds = 600", "rounds = 80"))
    on_numpy(project, "compose.override.yaml", ["server", *names], working_folder)
    for path in folder.rglob("*"):
        os.chown(path, OWNER, -1)
    project.variables, run = {"STATUS_PORT": (port := free_port())}, folder / "runs/run-001"
    project.compose("up", "--detach")
    wait_for_round(run, 2)
    command("credentials", folder / "secrets", "--revoke", "west")
    wait_for(lambda: "has been revoked" in (run / "status.json").read_text())
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/", timeout=30) as page:
        assert b"has been revoked" in page.read()
    project.compose("kill", "server")
    assert "was killed" in command("status", folder / "runs").stdout
    project.compose("start", "server")
    wait_for(lambda: {state for state, _ in project.exits()} == {"exited"})

    codes = {name: project.containers(name)[0]["State"]["ExitCode"] for name in ("server", *names)}
    assert codes == dict.fromkeys(codes, 0) | {"west": 2}
    assert [path.name for path in run.parent.iterdir()] == ["run-001"]
    for name in names:
        model = folder / "sites" / name / "result/model.keras"
        assert model.exists() == (name != "west")
        assert name == "west" or model.read_bytes() == (run / "model.keras").read_bytes()
    assert len(table(run, "sites")) == 4 * 3
    replay = prepare_replay(run, {}, folder / "replay")
    memory.finish(replay.run, [memory.node(folder / "sites" / n / "data", n) for n in names])
    assert replay.first_difference() is None
