"""A Ray cluster of two containers that share no folder, started as the manual does it."""

import shutil
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import toy
from tests.support.docker import build_images, docker
from tests.support.helpers import ROOT, record, table
from tests.support.processes import timeless

pytestmark = [pytest.mark.containers, pytest.mark.ray_cluster]

FILES = {
    "scale.py": "SCALE = 1\n",
    "model.py": """
import keras
from scale import SCALE

def build(input_shape, num_classes):
    layers = keras.layers.Rescaling(SCALE), keras.layers.Dense(num_classes)
    return keras.Sequential([keras.Input(input_shape), *layers])
""",
    "objective.py": """
from pathlib import Path
import fedpace

class Logged(fedpace.Objective):
    def prepare(self, x, y):
        with Path(__file__).with_name("sizes").open("a") as log:
            print(len(y), file=log)
        return {}

    def loss(self, batch):
        return batch.usual_loss
""",
}
# Users whom the log can tell from the smaller samples of trial steps.
USERS = {f"{user}{copy}": toy.USERS[user] for user in ("b", "c", "é") for copy in (1, 2)}


def settings(folder):
    model = {"model__name": f"{folder}/model.py:build"}
    return toy.settings(folder / "data", train__objective=f"{folder}/objective.py:Logged", **model)


@pytest.fixture(scope="module")
def cluster():
    """A running cluster, as the containers' names by their host names."""
    build_images()
    docker("build", "-t", "fedpace-ray", "-f", "Dockerfile.ray", ".", cwd=ROOT)
    network = f"fedpace-test-{uuid.uuid4().hex[:8]}"
    names = {host: f"{network}-{host}" for host in ("head", "worker")}
    with ExitStack() as stack:
        docker("network", "create", "--internal", network)
        stack.callback(docker, "network", "rm", network)
        for host, name in names.items():
            flags = f"--name={name}", f"--hostname={host}", f"--network={network}"
            docker("run", "--detach", "--init", *flags, "fedpace-ray")
            stack.callback(docker, "rm", "--force", name)
        start = "ray", "start", "--num-cpus=1"
        docker("exec", names["head"], *start, "--head", "--include-dashboard=false")
        docker("exec", names["worker"], *start, "--address=head:6379")
        yield names


@pytest.fixture
def files(tmp_path):
    """A folder for each machine, with the same files in both."""
    head = tmp_path / "head"
    head.mkdir()
    toy.write(head / "data", USERS)
    for name, text in FILES.items():
        (head / name).write_text(text)
    head.chmod(0o777)
    return {"head": head, "worker": shutil.copytree(head, tmp_path / "worker")}


def simulate(cluster, files, code=0):
    """Run on the cluster, and return the run's parent folder on the machines and the output."""
    there = Path("/tmp", uuid.uuid4().hex)
    for host, name in cluster.items():
        docker("cp", files[host], f"{name}:{there}")
    words = [f"{key}={value}" for key, value in settings(there).items()]
    flags = "--on=simulation", "--ray-address=head:6379", f"--out={there}/run"
    return there, docker("exec", cluster["head"], "fedpace", "run", *words, *flags, code=code)


def test_both_machines_train_to_the_local_runs_bytes(cluster, files, train, tmp_path):
    there, _ = simulate(cluster, files)
    run, local = tmp_path / "run", train(settings(files["head"]))
    docker("cp", f"{cluster['head']}:{there}/run", run)
    assert record(run)["model_sha256"] == record(local)["model_sha256"]
    assert timeless(run, "rounds") == timeless(local, "rounds")
    logs = [docker("exec", name, "cat", there / "sizes").split() for name in cluster.values()]
    trips = [log.count("12") + log.count("41") for log in logs]
    assert all(trips) and sum(trips) == len(table(run, "ledger"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("data/train.h5", None, "train.h5 does not exist"),
        ("model.py", None, "Cannot read the model file"),
        ("objective.py", None, "Cannot read the objective file"),
        ("model.py", FILES["model.py"] + "# Edited.", "model.py:build differs"),
        ("objective.py", FILES["objective.py"] + "# Edited.", "objective.py:Logged differs"),
        ("scale.py", "SCALE = 2", "A trial step gives other weights"),
    ],
    ids=["no data", "no model", "no objective", "model", "objective", "imported file"],
)
def test_a_file_that_is_missing_or_differs_is_named(cluster, files, name, text, message):
    (files["worker"] / name).unlink()
    if text:
        (files["worker"] / name).write_text(text)
    _, printed = simulate(cluster, files, code=2)
    assert message in printed and "the machine worker" in printed and "Traceback" not in printed


def test_other_labels_under_the_same_ids_are_refused(cluster, files):
    relabelled = [(x, (y + 1) % 3) for x, y in USERS["b1"]]
    toy.write(files["worker"] / "data", USERS | {"b1": relabelled})
    _, printed = simulate(cluster, files, code=2)
    assert "data differs between this machine and the machine worker" in printed
