"""Checking that every machine of a Ray cluster would compute the same updates.

Flower may give a simulated node's messages to any actor, so that node's handshake describes only
one machine.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from fedpace.common import environment
from fedpace.common.config import Config
from fedpace.common.console import warn
from fedpace.common.errors import FedpaceError, InputError, RunError, summarize_error
from fedpace.common.model.identity import ModelId
from fedpace.common.plugins import imports_digest
from fedpace.common.protocol.messages import ModelSpec, PluginId
from fedpace.runtimes.nodes import make_node


@dataclass(frozen=True)
class Fingerprint:
    """Everything on one machine that decides what training computes there."""

    files: dict[str, object]
    """The identity of the dataset, the model and the objective, by their names in messages."""
    platform: str
    numerics_digest: str | None
    """The digest of a trial step, or None if the model draws unseeded random numbers."""


def check_machines(config: Config, *, include_this_one: bool) -> None:
    """Compare the machines of the Ray cluster that this process is connected to."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    members = [m for m in ray.nodes() if m["Alive"]]  # type: ignore[no-untyped-call]
    if not any(m["Resources"].get("CPU", 0) >= 1 for m in members):
        raise InputError("No machine of the Ray cluster offers a CPU. Start one with --num-cpus.")
    here = ray.get_runtime_context().get_node_id() if include_this_one else None
    machines = [m for m in members if m["NodeID"] == here or m["Resources"].get("CPU", 0) >= 1]
    # One call, so that the process ends and frees its copy of TensorFlow.
    task, pending = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_fingerprint), []
    for machine in sorted(machines, key=lambda m: (m["NodeID"] != here, m["NodeManagerHostname"])):
        on_machine = NodeAffinitySchedulingStrategy(machine["NodeID"], soft=False)
        name = f"the machine {machine['NodeManagerHostname']} ({machine['NodeManagerAddress']})"
        name = "this machine" if machine["NodeID"] == here else name
        pending.append((name, task.options(scheduling_strategy=on_machine).remote(config)))
    found = []
    for name, result in pending:
        try:
            found.append((name, ray.get(result, timeout=config.nodes.timeout)))
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", error)
            if isinstance(cause, FedpaceError):
                raise InputError(f"On {name}: {cause}") from error
            raise RunError(
                f"Cannot check {name}, which needs this release of fedpace: "
                f"{summarize_error(cause)}"
            ) from error
    for name, fingerprint in found[1:]:
        compare(*found[0], name, fingerprint)


def _fingerprint(config: Config) -> Fingerprint:
    objective, part = config.train.objective, config.train.part
    node = make_node("", config.data.path, config.model.name, objective, part)
    dataset = node.dataset
    model = config.model.name or dataset.schema.default_model
    spec = ModelSpec(
        id=ModelId.of(model),
        options=config.model.options,
        objective=PluginId.of(objective, config.train.options) if objective else None,
        part=PluginId.of(part, config.train.part_options, "client part") if part else None,
        imports_sha256=imports_digest(model, objective, part),
    )
    digests = dataset.statistics(np.arange(len(dataset.users))).digests
    samples = hashlib.sha256(repr(dataset.users).encode() + digests.tobytes()).hexdigest()
    warm = node.warm_engine(spec)
    return Fingerprint(
        {
            f"dataset {dataset.name}": (dataset.schema, samples),
            f"model {model}": spec.id,
            f"objective {objective}": spec.objective,
            f"client part {part}": spec.part,
        },
        f"{environment.cpu()}, {environment.versions()}",
        warm.numerics_digest if warm.repeatable else None,
    )


def compare(first_name: str, first: Fingerprint, name: str, other: Fingerprint) -> None:
    """Raise if two machines differ, or only warn if their platforms explain the difference."""
    for what, identity in first.files.items():
        if other.files.get(what) != identity:
            raise InputError(
                f"The {what} differs between {first_name} and {name}. Copy one to all machines."
            )
    if other.numerics_digest == first.numerics_digest:
        return
    trial = f"A trial step gives other weights on {name} than on {first_name}"
    if other.platform == first.platform:
        raise InputError(
            f"{trial}, with the same CPU type and libraries. Every file that the model or the "
            "objective imports or reads must be the same on all machines."
        )
    warn(f"{trial}, so replay will not be exact. They have {other.platform} and {first.platform}.")
