"""The cluster runtime: a server and its node processes on one machine."""

import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from fedpace.common.config import Config
from fedpace.common.errors import RunError
from fedpace.runtimes.credentials import FOLDER_VARIABLE, TOKEN_VARIABLE, Credentials
from fedpace.runtimes.grpc_server import GrpcGrid, listen
from fedpace.server.storage.run_record import Runtime

# -P keeps the working folder, whose files could hide a library, off the import path.
CLIENT = [sys.executable, "-P", "-m", "fedpace", "client", "--in-cluster"]


@contextmanager
def open_grid(config: Config, runtime: Runtime, state: Path) -> Iterator[GrpcGrid]:
    """Start the node processes, yield the grid that they join, and kill them afterwards. They keep
    their users' state in that folder."""
    # Loopback is open to every account on the machine, so even here nodes need a token.
    token = secrets.token_hex(32)
    with ExitStack() as stack:
        grid = stack.enter_context(listen("127.0.0.1:0", Credentials(token)))
        nodes: list[tuple[subprocess.Popen[bytes], IO[bytes]]] = []
        for arguments in _node_arguments(config, runtime):
            log = stack.enter_context(tempfile.TemporaryFile())
            process = subprocess.Popen(
                [*CLIENT, "--server", grid.address, "--state", str(state), *arguments],
                # The node exits when this pipe closes, which even kill -9 brings about.
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {TOKEN_VARIABLE: token, FOLDER_VARIABLE: ""},
                # Ctrl-C then reaches only the server, which would otherwise log lost nodes.
                process_group=0,
            )
            stack.callback(process.wait, timeout=30)
            stack.callback(process.kill)
            nodes.append((process, log))
        grid.check_nodes = lambda: _check_nodes(nodes, all_joined=grid.joined >= len(nodes))
        yield grid


def _node_arguments(config: Config, runtime: Runtime) -> Iterator[list[str]]:
    shared = ["--data", config.data.path] if config.data.path else []
    shared += ["--model", config.model.name] if config.model.name else []
    shared += ["--objective", config.train.objective] if config.train.objective else []
    shared += ["--part", config.train.part] if config.train.part else []
    shared += ["--engine", config.train.engine]
    shared += ["--gpu"] if config.train.device == "gpu" else []
    for index in range((runtime.nodes or 1) - runtime.slow_nodes):
        yield ["--name", f"node-{index + 1}", *shared]
    for index in range(runtime.slow_nodes):
        yield ["--name", f"slow-{index + 1}", "--step-rate", str(runtime.step_rate), *shared]


def _check_nodes(nodes: list[tuple[subprocess.Popen[bytes], IO[bytes]]], all_joined: bool) -> None:
    """Raise if waiting is pointless: every node has died, or one did before all had joined."""
    dead = [(process, log) for process, log in nodes if process.poll() is not None]
    if len(dead) == len(nodes) or (dead and not all_joined):
        process, log = dead[0]
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(
            f"{len(dead)} of {len(nodes)} nodes are gone. The first exited with code "
            f"{process.returncode}. Its last output was {last_line!r}."
        )
