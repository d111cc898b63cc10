"""Federated learning on Flower and Keras, with real stragglers and exact replay."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedpace.common.environment import OFFLINE, QUIET

os.environ.update(QUIET | dict(os.environ) | OFFLINE)

if TYPE_CHECKING:
    from fedpace.api.data import Data, prepare
    from fedpace.api.results import Run, Study, load
    from fedpace.api.training import run, study
    from fedpace.common.errors import FedpaceError, InputError, RunError
    from fedpace.common.objective import Batch, Objective
    from fedpace.common.parts import ClientPart, LocalTrip, Need
    from fedpace.conformance import check_part
    from fedpace.report.table import Table
    from fedpace.runtimes.flower_apps import client_app, server_app
    from fedpace.server.algorithms.base import AlgorithmPart, Work
    from fedpace.server.flower.presets import (
        FedAdagrad,
        FedAdam,
        FedAvg,
        FedAvgM,
        FedNova,
        FedProx,
        FedSGD,
        FedYogi,
        Scaffold,
    )
    from fedpace.server.selection.base import Selector
    from fedpace.server.state import Seen

__all__ = [
    "AlgorithmPart",
    "Batch",
    "ClientPart",
    "Data",
    "FedAdagrad",
    "FedAdam",
    "FedAvg",
    "FedAvgM",
    "FedNova",
    "FedProx",
    "FedSGD",
    "FedYogi",
    "FedpaceError",
    "InputError",
    "LocalTrip",
    "Need",
    "Objective",
    "Run",
    "RunError",
    "Scaffold",
    "Seen",
    "Selector",
    "Study",
    "Table",
    "Work",
    "check_part",
    "client_app",
    "load",
    "prepare",
    "run",
    "server_app",
    "study",
]

_HOMES = {
    "fedpace.common.parts": ("ClientPart", "LocalTrip", "Need"),
    "fedpace.conformance": ("check_part",),
    "fedpace.common.errors": ("FedpaceError", "InputError", "RunError"),
    "fedpace.common.objective": ("Batch", "Objective"),
    "fedpace.api.data": ("Data", "prepare"),
    "fedpace.api.results": ("Run", "Study", "load"),
    "fedpace.api.training": ("run", "study"),
    "fedpace.report.table": ("Table",),
    "fedpace.runtimes.flower_apps": ("client_app", "server_app"),
    "fedpace.server.algorithms.base": ("AlgorithmPart", "Work"),
    "fedpace.server.selection.base": ("Selector",),
    "fedpace.server.state": ("Seen",),
    "fedpace.server.flower.presets": (
        "FedAdagrad",
        "FedAdam",
        "FedAvg",
        "FedAvgM",
        "FedNova",
        "FedProx",
        "FedSGD",
        "FedYogi",
        "Scaffold",
    ),
}


def __getattr__(name: str) -> Any:
    # On demand, so that the command starts without Flower and TensorFlow.
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'fedpace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
