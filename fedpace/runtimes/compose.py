"""Writing a compose project in which each container can see only its own partition."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w
import yaml

from fedpace.common.config import Config
from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from fedpace.common.model.global_model import weights_file
from fedpace.common.model.identity import ModelId, check_kind
from fedpace.common.plugin_imports import imported_modules
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import ObjectiveId
from fedpace.common.seeding import stream
from fedpace.data_prep.subset import write_subset
from fedpace.runtimes import credentials
from fedpace.server import assembly
from fedpace.server.nodes.sharding import users_by_node

CLIENT_WAIT_SECONDS = 600
MODULES = "modules"


@dataclass(frozen=True)
class Device:
    name: str
    step_rate: float | None = None
    cpus: float | None = None


def write_project(
    data: Path, config: Config, devices: list[Device], users_each: int | None, out: Path
) -> None:
    """`users_each` None deals out every user. The folder appears whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another.")
    if config.train.engine == "jax" or config.log.tensorboard:
        key = "log.tensorboard" if config.log.tensorboard else "train.engine=jax"
        raise InputError(f"{key} needs an extra that the images do not have. Use --on cluster.")
    if config.algorithm.baseline == "central" and len(devices) > 1:
        raise InputError("central needs one node that holds everything. Use `fedpace run`.")
    if config.train.objective:
        ObjectiveId.of(config.train.objective, {})
    dataset = Dataset.open(data)
    hands = _partitions(dataset, len(devices), users_each, config.seed)
    name = config.model.name or dataset.schema.default_model
    ModelId.of(name)
    assembly.load(config)
    check_kind(name, dataset.schema)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fedpace-", dir=out.parent) as scratch:
        project = Path(scratch, "project")
        (project / "runs").mkdir(parents=True)
        # The code that clients run too, by the flags that allow it.
        code: dict[str, str] = {}
        if model := Plugin.named(name):
            name = code["model"] = _copy_into(project, model, f"model{model.file.suffix}")
        # The server never opens this path. It is there for `fedpace replay` on the host.
        settings = config.model_dump(exclude_none=True)
        settings |= {"data": {"path": str(data.resolve())}, "model": {"name": name}}
        if objective := Plugin.named(config.train.objective):
            code["objective"] = _copy_into(project, objective, "objective.py")
            settings["train"]["objective"] = code["objective"]
        mounts = []
        if config.model.weights:
            weights = weights_file(config.model.weights)
            mounts.append("start.keras" if weights.suffix == ".keras" else "start.weights.h5")
            settings["model"]["weights"] = shutil.copyfile(weights, project / mounts[0]).name
        if algorithm := Plugin.named(config.algorithm.name):
            settings["algorithm"]["name"] = _copy_into(project, algorithm, "algorithm.py")
            mounts.append("algorithm.py")
        if selector := Plugin.named(config.selection.name):
            settings["selection"]["name"] = _copy_into(project, selector, "selector.py")
            mounts.append("selector.py")
        if trace := config.fleet.trace_file:
            mounts.append(shutil.copyfile(trace, project / "trace.csv").name)
            settings["fleet"]["trace"] = mounts[-1]
        (project / "config.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        credentials.create(project / "secrets", ["server"])
        services = {"server": _server(len(devices), code, mounts)}
        for device, hand in zip(devices, hands, strict=True):
            write_subset(dataset, hand, project / "data" / device.name)
            services[device.name] = _client(device, code)
        for service in services.values() if (project / MODULES).exists() else []:
            service["volumes"].append(f"./{MODULES}:/project/{MODULES}:ro")
            service["environment"]["PYTHONPATH"] = f"/project/{MODULES}"
        text = yaml.safe_dump({"services": services}, sort_keys=False)
        (project / "docker-compose.yml").write_text(text)
        _open_to_containers(project)
        project.replace(out)


def _copy_into(project: Path, code: Plugin, file_name: str) -> str:
    """With the user's modules that it imports. Gives its name there."""
    shutil.copyfile(code.file, project / file_name)
    for module, source in imported_modules(code.file).items() if code.member else []:
        target = project.joinpath(MODULES, *module.split("."))
        target = target / source.name if source.name == "__init__.py" else target.with_suffix(".py")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    return str(Plugin(Path(file_name), code.member))


def _partitions(dataset: Dataset, count: int, users_each: int | None, seed: int) -> list[list[str]]:
    users, needed = dataset.users, count * (users_each or 1)
    if len(users) < needed:
        raise InputError(f"{count} clients need {needed} users; {dataset.name} has {len(users)}.")
    if users_each:
        users = [
            users[i] for i in stream(seed, "compose").choice(len(users), needed, replace=False)
        ]
    return users_by_node([sorted(users)] * count, seed)


def _service(side: str, code: dict[str, str], command: list[str], *mounts: str) -> dict[str, Any]:
    folder = "server" if side == "server" else "node"
    names = (Plugin.named(name) for name in code.values())
    files = [f"./{name.file}:/project/{name.file}:ro" for name in names if name]
    return {
        "image": f"fedpace-{side}",
        "command": command,
        "environment": {credentials.FOLDER_VARIABLE: "/secrets"},
        "volumes": [*mounts, f"./secrets/{folder}:/secrets:ro", *files],
        "cap_drop": ["ALL"],
    }


def _server(nodes: int, code: dict[str, str], files: list[str]) -> dict[str, Any]:
    command = [f"--nodes={nodes}", "--runs=/runs", "/project/config.toml"]
    mounts = ["./runs:/runs", "./config.toml:/project/config.toml:ro"]
    mounts += [f"./{name}:/project/{name}:ro" for name in files]
    # Only in the container can the key's owner be known: rootless Docker shows it there as root.
    as_owner = ["as-owner", "/secrets", "fedpace"]
    return _service("server", code, command, *mounts) | {
        "user": "root",
        "cap_add": ["SETUID", "SETGID", "SETPCAP"],
        "entrypoint": [*as_owner, "server", "--listen=0.0.0.0:8080"],
        "healthcheck": {"test": ["CMD", *as_owner, "health"]},
    }


def _client(device: Device, code: dict[str, str]) -> dict[str, Any]:
    command = ["--server=server:8080", f"--wait={CLIENT_WAIT_SECONDS}", "--data=/data"]
    command += [f"--name={device.name}"]
    command += [f"--step-rate={device.step_rate}"] if device.step_rate else []
    command += [f"--{kind}=/project/{name}" for kind, name in code.items()]
    service = _service("client", code, command, f"./data/{device.name}:/data:ro")
    return service | {"depends_on": ["server"]} | ({"cpus": device.cpus} if device.cpus else {})


def _open_to_containers(project: Path) -> None:
    """Clients run under another uid and must read what they mount. The folders above the mounts
    stay closed, which keeps other accounts on the host out."""
    for pattern in (
        "data/*",
        "data/*/*",
        "secrets/node",
        "secrets/node/*",
        "*.py",
        "model.keras",
        MODULES,
        f"{MODULES}/**/*",
    ):
        for path in project.glob(pattern):
            path.chmod(0o755 if path.is_dir() else 0o644)
    for name in ("data", "secrets"):
        (project / name).chmod(0o700)
