"""Making sure that every machine of a Ray cluster would train alike.

Flower gives each of a simulated node's messages to any actor, so what a node said on joining a run
is true of only one machine.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from fedpace.common import environment
from fedpace.common.config import Config
from fedpace.common.console import warn
from fedpace.common.errors import FedpaceError, InputError, RunError, gist
from fedpace.common.model.identity import ModelId
from fedpace.common.protocol.messages import ModelSpec, ObjectiveId
from fedpace.runtimes.nodes import make_node


@dataclass(frozen=True)
class Inventory:
    files: dict[str, object]
    """What identifies each, by the words for it in a message."""
    platform: str
    arithmetic: str | None
    """None if the model draws unseeded random numbers."""


def check_machines(config: Config, *, like_this_one: bool) -> None:
    """Ray must be connected."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    members = ray.nodes()  # type: ignore[no-untyped-call]
    machines = [m for m in members if m["Alive"] and m["Resources"].get("CPU", 0) >= 1]
    if not machines:
        raise InputError("No machine of the Ray cluster offers a CPU.")
    # One call, so that the process ends and frees its copy of TensorFlow.
    task, asked = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_inventory), []
    for machine in sorted(machines, key=lambda m: m["NodeManagerHostname"]):
        there = NodeAffinitySchedulingStrategy(machine["NodeID"], soft=False)
        name = f"the machine {machine['NodeManagerHostname']} ({machine['NodeManagerAddress']})"
        asked.append((name, task.options(scheduling_strategy=there).remote(config)))
    found = [("this machine", _inventory(config))] if like_this_one else []
    for name, answer in asked:
        try:
            found.append((name, ray.get(answer, timeout=config.nodes.timeout)))
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, FedpaceError):
                raise InputError(f"On {name}: {cause}") from error
            raise RunError(
                f"Cannot check {name}, which needs this release of fedpace: {gist(cause)}"
            ) from error
    for name, inventory in found[1:]:
        compare(*found[0], name, inventory)


def _inventory(config: Config) -> Inventory:
    objective = config.train.objective
    node = make_node("", config.data.path, config.model.name, objective)
    dataset = node.dataset
    model = config.model.name or dataset.schema.default_model
    use = ModelSpec(
        id=ModelId.of(model),
        objective=ObjectiveId.of(objective, config.train.options) if objective else None,
    )
    digests = dataset.statistics(np.arange(len(dataset.users))).digests
    samples = hashlib.sha256(repr(dataset.users).encode() + digests.tobytes()).hexdigest()
    warm = node.warm_engine(use)
    return Inventory(
        {
            f"dataset {dataset.name}": (dataset.schema, samples),
            f"model {model}": use.id,
            f"objective {objective}": use.objective,
        },
        f"{environment.cpu()}, {environment.versions()}",
        warm.numerics_digest if warm.repeatable else None,
    )


def compare(first_name: str, first: Inventory, name: str, other: Inventory) -> None:
    for what, identity in first.files.items():
        if other.files.get(what) != identity:
            raise InputError(
                f"The {what} differs between {first_name} and {name}. Copy one to all machines."
            )
    if other.arithmetic == first.arithmetic:
        return
    trial = f"A trial step gives other weights on {name} than on {first_name}"
    if other.platform == first.platform:
        raise InputError(
            f"{trial}, with the same CPU type and libraries. Every file that the model or the "
            "objective imports or reads must be the same on all machines."
        )
    warn(f"{trial}, so replay will not be exact. They have {other.platform} and {first.platform}.")
