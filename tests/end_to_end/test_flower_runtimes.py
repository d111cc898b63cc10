"""Flower's simulation on Ray, and its stock SuperLink and SuperNodes."""

import json
import os
import re
import shutil
import socket
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

from fedpace.common.environment import DETERMINISM, OFFLINE
from fedpace.runtimes.ray_environment import offline_ray
from tests.support import toy
from tests.support.helpers import FEDPACE, ROOT, command, real_data, record, table, unavailable
from tests.support.processes import free_port, timeless, wait_for

BIN = Path(FEDPACE).parent
# Each of Ray's actors loads TensorFlow and traces the model. The test on NumPy has two of them.
ONE_ACTOR = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def processes_in(folder):
    """Ray's workers overwrite their environment, but keep the working folder of their run."""
    found = psutil.process_iter(["cwd"])
    return [p for p in found if p.info["cwd"] == str(folder) and p.pid != os.getpid()]


@pytest.fixture
def user_install(tmp_path):
    """A home folder through which alone the base Python finds fedpace, as after `pip --user`."""
    home = tmp_path / "home"
    site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": home / ".local"}))
    site.mkdir(parents=True)
    (site / "all.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    return {"HOME": home, "PYTHONUSERBASE": None, "PYTHONNOUSERSITE": None}


@pytest.fixture(scope="module")
def every_feature(toy_data, train):
    """Settings with every part that changes a message, and the folder of their local run."""
    settings = toy.laden(toy_data) | toy.personal()
    return settings, train(settings)


@pytest.mark.parametrize(("runtime", "nodes"), [("cluster", 1), ("simulation", 3)])
def test_same_bytes_no_outside_connection_and_no_process_left(
    processes, isolated, every_feature, working_folder, user_install, runtime, nodes
):
    if not shutil.which("strace"):
        unavailable("strace is not installed")
    trace = working_folder / "trace"
    strace = "strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-o", trace
    settings, local = every_feature
    words = [f"{key}={value}" for key, value in settings.items()]
    flags = "--on", runtime, "--nodes", nodes, "-o", "run"
    arguments = sys._base_executable, FEDPACE, "run", *words, *flags
    # As in a user's shell, where nobody has turned anything off.
    environment = dict.fromkeys(OFFLINE | DETERMINISM) | user_install | ONE_ACTOR
    environment["PYTHONPATH"] = working_folder
    # strace ends only when every descendant has.
    processes.start(*isolated, *strace, *arguments, cwd=working_folder, env=environment).finish()
    run = working_folder / "run"
    assert record(run)["model_sha256"] == record(local)["model_sha256"]
    assert timeless(run, "rounds") == timeless(local, "rounds")
    assert timeless(run, "ledger", ["node"]) == timeless(local, "ledger", ["node"])
    assert {row["node"] for row in table(run, "ledger")} == {f"node-{n + 1}" for n in range(nodes)}
    assert record(run)["notes"] == []
    assert processes.alive() == []
    peers = re.findall(
        r'port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()
    )
    assert peers
    assert {
        p for p in peers if not re.search(r"^(::ffff:)?127\.|^::1$", p[1]) or p[0] == "53"
    } == set()
    assert processes_in(working_folder) == []


# The head has no CPU to offer, so any training can only have been the worker's.
RAY_CLUSTER = """
import time
from ray.cluster_utils import Cluster
from fedpace.runtimes.ray_environment import without_dashboard
cluster = Cluster()
with without_dashboard():
    cluster.add_node(num_cpus=0, gcs_server_port={port}, no_monitor=True, include_log_monitor=False)
    cluster.add_node(num_cpus=2)
print("ready", flush=True)
time.sleep(600)
"""
# Flower's actors import TensorFlow before any code of ours, so its settings must be there by then.
TENSORFLOW_SPY = """
import json, os, pathlib, sys
if "default_worker" in sys.argv[0]:
    found = {{name: os.environ.get(name) for name in {names}}}
    pathlib.Path(__file__).with_name(f"{{os.getpid()}}.json").write_text(json.dumps(found))
raise ModuleNotFoundError("this test runs without TensorFlow")
"""


@pytest.fixture(autouse=True)
def private_ray_folder(monkeypatch):
    """Else Ray finds other clusters on the machine. Its sockets need a path this short."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield


@pytest.fixture
def every_writer(tmp_path):
    """All of FEMNIST's writers, each cut to four images."""
    x, y, users = [], [], []
    for path in sorted(real_data("femnist").glob("part-*.npz")):
        with np.load(path) as part:
            rows = (part["offsets"][:-1, None] + np.arange(4)).ravel()
            x.append(part["images"][rows])
            y.append(part["labels"][rows])
            users.append(part["writers"].repeat(4))
    np.savez(
        tmp_path / "all.npz", x=np.concatenate(x), y=np.concatenate(y), user=np.concatenate(users)
    )
    command("prepare", tmp_path / "all.npz", "-o", tmp_path / "data")
    return tmp_path / "data"


@pytest.mark.usefixtures("without_keras")
def test_every_writer_on_an_existing_ray_cluster(processes, every_writer, tmp_path):
    (spy := tmp_path / "spy").mkdir()
    (spy / "tensorflow.py").write_text(TENSORFLOW_SPY.format(names=list(DETERMINISM)))
    settings = {"data.path": str(every_writer), "model.name": "softmax", "rounds": 3}
    settings |= toy.hurried()
    words = [f"{key}={value}" for key, value in settings.items()]
    port, environment = free_port(), offline_ray(tmp_path) | dict.fromkeys(DETERMINISM)
    environment["PYTHONPATH"] = f"{spy}{os.pathsep}{os.environ['PYTHONPATH']}"
    ray = processes.start(BIN / "python", "-c", RAY_CLUSTER.format(port=port), env=environment)
    local = processes.fedpace("run", *words, "-o", tmp_path / "local")
    wait_for(lambda: "ready" in ray.output() or ray.poll() is not None)
    flags = "--on", "simulation", "--ray-address", f"127.0.0.1:{port}", "-o", tmp_path / "run"
    processes.fedpace("run", *words, *flags, env=environment).finish()
    assert sum(node["users"] for node in record(tmp_path / "run")["nodes"]) == 3597
    local.finish()
    assert timeless(tmp_path / "run", "rounds") == timeless(tmp_path / "local", "rounds")
    # Ray hides the GPUs in its own way.
    expected = DETERMINISM | {"CUDA_VISIBLE_DEVICES": ""}
    assert [json.loads(path.read_text()) for path in spy.glob("*.json")] == [expected] * 2
    assert listening(port)


@pytest.fixture
def superlink(processes, tmp_path):
    """A SuperLink to start, and to submit runs to. Its home folder is tmp_path."""
    port = free_port()
    (tmp_path / "config.toml").write_text(
        '[superlink]\ndefault = "test"\n'
        f'[superlink.test]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    environment = dict.fromkeys(DETERMINISM) | OFFLINE | offline_ray(tmp_path) | ONE_ACTOR
    environment |= {"FLWR_HOME": tmp_path, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}

    class SuperLink:
        address = f"127.0.0.1:{port}"

        def daemon(self, name, *flags, **variables):
            return processes.start(
                BIN / name, "--insecure", "--host=127.0.0.1", *flags, env=environment | variables
            )

        def start(self, *flags, **variables):
            self.daemon("flower-superlink", f"--port={port}", *flags, **variables)
            wait_for(lambda: listening(port))

        def submit(self, app, settings, *flags):
            settings = settings | {"out": "~/run"}
            pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
            arguments = BIN / "flwr", "run", ".", "--stream", "--run-config", pairs, *flags
            processes.start(*arguments, cwd=app, env=environment).finish(seconds=300)
            return tmp_path / "run"

    return SuperLink()


def test_flwr_run_simulates_the_checkout(superlink, default_install, toy_data, train, tmp_path):
    superlink.start("--simulation", **default_install)
    federation = "--federation-config", "num-supernodes=1 client-resources-num-cpus=1"
    settings = toy.exacting(toy_data) | {"privacy.secure_aggregation": True}
    (tmp_path / "data").symlink_to(toy_data)
    run = superlink.submit(ROOT, settings | {"data.path": "~/data"}, *federation)
    assert timeless(run, "rounds") == timeless(train(settings), "rounds")


def test_a_stock_supernode(superlink, default_install, train, toy_data, tmp_path):
    """As short as can be, since a SuperNode starts TensorFlow anew for every message."""
    superlink.start(**default_install)
    (tmp_path / "data").symlink_to(toy_data)
    node_config = f'name="site" data="~/data" model="{toy.model("regularised")}"'
    flags = (
        f"--port={free_port()}",
        f"--superlink={superlink.address}",
        "--node-config",
        node_config,
    )
    superlink.daemon("flower-supernode", *flags, **default_install)
    keys = {"model__name": toy.model("regularised"), "rounds": 1, "train__clients_per_round": 1}
    settings = toy.settings(toy_data, **keys)
    # Flower would list every file of the checkout, and take only this one.
    (app := tmp_path / "app").mkdir()
    shutil.copy(ROOT / "pyproject.toml", app)
    run = superlink.submit(app, settings | {"num-nodes": 1})
    assert timeless(run, "rounds") == timeless(train(settings), "rounds")
    assert [node["name"] for node in record(run)["nodes"]] == ["site"]
