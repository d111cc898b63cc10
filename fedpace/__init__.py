"""Federated learning on Flower and Keras, with real stragglers and exact replay."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedpace.shadowing import guard_package_names

guard_package_names()

from common.environment import OFFLINE, QUIET  # noqa: E402

os.environ.update(QUIET | dict(os.environ) | OFFLINE)

if TYPE_CHECKING:
    from fedpace.runtimes.flower_apps import client_app, server_app
    from server.presets import FedAvg, FedProx, FedSGD

__all__ = ["FedAvg", "FedProx", "FedSGD", "client_app", "server_app"]


def __getattr__(name: str) -> Any:
    # On demand, so that the command starts without Flower and TensorFlow.
    if name not in __all__:
        raise AttributeError(f"module 'fedpace' has no attribute {name!r}")
    home = "fedpace.runtimes.flower_apps" if name.endswith("_app") else "server.presets"
    return getattr(import_module(home), name)
