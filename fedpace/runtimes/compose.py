"""Writing a Docker Compose project in which each container sees only its own users' data."""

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
from fedpace.common.model.pretrained.files import (
    SCHEME,
    has_pretrained_layers,
    is_pretrained,
    locate,
)
from fedpace.common.plugin_imports import imported_modules
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import PluginId
from fedpace.common.seeding import stream
from fedpace.data_prep.subset import write_subset
from fedpace.runtimes import authority, credentials
from fedpace.server import assembly
from fedpace.server.nodes.sharding import users_by_node

CLIENT_WAIT_SECONDS = 600
MODULES, PRETRAINED = "modules", "pretrained"
# The folders that every container mounts, with the variables by which it finds them.
SHARED_FOLDERS = {
    MODULES: {"PYTHONPATH": f"/project/{MODULES}"},
    PRETRAINED: {"HF_HUB_CACHE": f"/project/{PRETRAINED}", "HF_HUB_OFFLINE": "1"},
}
# The custom code that only the server runs: its table, its key and its file in the project.
SERVER_CODE = [("algorithm", "name", "algorithm.py"), ("selection", "name", "selector.py")]
SERVER_CODE += [("train", "planner", "planner.py")]


@dataclass(frozen=True)
class ClientContainer:
    """A client's service name, with its limits on training steps a second, CPUs and width."""

    name: str
    step_rate: float | None = None
    cpus: float | None = None
    width: float | None = None


def write_project(
    data: Path,
    config: Config,
    clients: list[ClientContainer],
    users_per_client: int | None,
    out: Path,
) -> None:
    """Write the project to `out`, atomically. Without `users_per_client`, every user is used."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another.")
    if config.algorithm.baseline == "central" and len(clients) > 1:
        raise InputError(
            "algorithm.name=central needs one node that holds everything. Use `fedpace run`."
        )
    if config.train.objective:
        PluginId.of(config.train.objective, {})
    dataset = Dataset.open(data)
    shards = _assign_users(dataset, len(clients), users_per_client, config.seed)
    name = config.model.name or dataset.schema.default_model
    ModelId.of(name)
    assembly.load(config)
    check_kind(name, dataset.schema)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fedpace-", dir=out.parent) as scratch:
        project = Path(scratch, "project")
        (project / "runs").mkdir(parents=True)
        # The custom code that clients also run, by the name of the flag that allows it.
        code: dict[str, str] = {}
        if model := Plugin.named(name):
            name = code["model"] = _copy_into(project, model, f"model{model.file.suffix}")
        elif is_pretrained(name):
            name = code["model"] = locate(name).copy_to(project / PRETRAINED) or f"./{PRETRAINED}"
        # The server never opens this path. It is there for `fedpace replay` on the host.
        settings = config.model_dump(exclude_none=True)
        settings |= {
            "data": {"path": str(data.resolve())},
            "model": settings["model"] | {"name": name},
        }
        for key in ("objective", "part"):
            if plugin := Plugin.named(settings["train"].get(key)):
                settings["train"][key] = code[key] = _copy_into(project, plugin, f"{key}.py")
        mounts = []
        if config.model.weights:
            weights = weights_file(config.model.weights)
            mounts.append("start.keras" if weights.suffix == ".keras" else "start.weights.h5")
            settings["model"]["weights"] = shutil.copyfile(weights, project / mounts[0]).name
        for section, key, file in SERVER_CODE:
            if plugin := Plugin.named(settings[section].get(key)):
                settings[section][key] = _copy_into(project, plugin, file)
                mounts.append(file)
        if trace := config.fleet.trace_file:
            mounts.append(shutil.copyfile(trace, project / "trace.csv").name)
            settings["fleet"]["trace"] = mounts[-1]
        (project / "config.toml").write_text(tomli_w.dumps(settings), encoding="utf-8")
        authority.create(project / "secrets", ["server"], [client.name for client in clients])
        services = {"server": _server(len(clients), code, mounts)}
        for client, shard in zip(clients, shards, strict=True):
            write_subset(dataset, shard, project / "data" / client.name)
            services[client.name] = _client(client, code, config.train.engine)
        for service in services.values():
            for folder in (folder for folder in SHARED_FOLDERS if (project / folder).exists()):
                service["volumes"].append(f"./{folder}:/project/{folder}:ro")
                service["environment"] |= SHARED_FOLDERS[folder]
        extras = {
            "jax": config.train.engine == "jax",
            "pretrained": is_pretrained(name) or bool(model and has_pretrained_layers(model.file)),
            "tensorboard": config.log.tensorboard,
        }
        if needed := [extra for extra, is_needed in extras.items() if is_needed]:
            _add_extras(project, services, needed)
        volumes = {f"{client.name}-state": None for client in clients}
        text = yaml.safe_dump({"services": services, "volumes": volumes}, sort_keys=False)
        (project / "docker-compose.yml").write_text(text)
        _set_permissions(project, clients)
        project.replace(out)


def _copy_into(project: Path, code: Plugin, file_name: str) -> str:
    """Copy a plugin and the user's modules that it imports, and return its name in the project."""
    shutil.copyfile(code.file, project / file_name)
    for module, source in imported_modules(code.file).items() if code.member else []:
        target = project.joinpath(MODULES, *module.split("."))
        target = target / source.name if source.name == "__init__.py" else target.with_suffix(".py")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)
    return str(Plugin(Path(file_name), code.member))


def _assign_users(
    dataset: Dataset, count: int, users_per_client: int | None, seed: int
) -> list[list[str]]:
    users, needed = dataset.users, count * (users_per_client or 1)
    if len(users) < needed:
        raise InputError(
            f"{count} clients need {needed} users; {dataset.name} has {len(users)}. Lower "
            "--clients or --users-per-client."
        )
    if users_per_client:
        users = [
            users[i] for i in stream(seed, "compose").choice(len(users), needed, replace=False)
        ]
    return users_by_node([sorted(users)] * count, seed)


def _service(folder: str, code: dict[str, str], command: list[str], *mounts: str) -> dict[str, Any]:
    side = "server" if folder == "server" else "client"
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


def _client(client: ClientContainer, code: dict[str, str], engine: str) -> dict[str, Any]:
    command = ["--server=server:8080", f"--wait={CLIENT_WAIT_SECONDS}", "--data=/data"]
    command += [f"--engine={engine}"] if engine == "jax" else []
    command += [f"--step-rate={client.step_rate}"] if client.step_rate else []
    command += [f"--width={client.width}"] if client.width else []
    paths = {k: n if n.startswith(SCHEME) else Path("/project", n) for k, n in code.items()}
    command += [f"--{kind}={path}" for kind, path in paths.items()]
    service = _service(
        client.name, code, command, f"./data/{client.name}:/data:ro", f"{client.name}-state:/state"
    )
    return service | {"depends_on": ["server"]} | ({"cpus": client.cpus} if client.cpus else {})


def _add_extras(project: Path, services: dict[str, Any], extras: list[str]) -> None:
    """Run every service on one image that adds the extras, and that the server's service builds."""
    # In a folder of its own, so that no data or key is sent to the builder.
    (folder := project / "image").mkdir()
    install = " ".join(["RUN sh /src/docker/install-extras", *extras])
    lines = "FROM fedpace-client", "USER root", install, "USER 1000:1000", ""
    (folder / "Dockerfile").write_text("\n".join(lines))
    for service in services.values():
        service |= {"image": "-".join(["fedpace", *extras]), "pull_policy": "never"}
    services["server"] |= {"build": f"./{folder.name}", "pull_policy": "build"}


def _set_permissions(project: Path, clients: list[ClientContainer]) -> None:
    """Let the clients, which run under another uid, read what they mount.

    The folders above the mounts stay private, which keeps out other accounts on the host.
    """
    for pattern in (
        "data/*",
        "data/*/*",
        *(f"secrets/{client.name}{files}" for client in clients for files in ("", "/*")),
        "*.py",
        "model.keras",
        *(f"{folder}{files}" for folder in SHARED_FOLDERS for files in ("", "/**/*")),
    ):
        for path in project.glob(pattern):
            path.chmod(0o755 if path.is_dir() else 0o644)
    for name in ("data", "secrets"):
        (project / name).chmod(0o700)
