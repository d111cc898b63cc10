"""How much memory a device has free, and how much one lane of training needs."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import jax

from fedpace.common.console import warn
from fedpace.common.errors import summarize_error
from fedpace.common.model.learning.learner import Learner, Minibatch, Values

# What counts as free on a CPU, where lanes are only for testing.
CPU_BYTES = 2**30
# Moments, a gradient and a correction, and the results that wait to be summed.
COPIES_OF_WEIGHTS = 10

_warn_once = cache(warn)


def free_bytes(device: Any) -> int:
    """Return how many more bytes this process can allocate on a JAX device."""
    if device.platform != "gpu":
        return CPU_BYTES
    stats = device.memory_stats()
    limit = stats["bytes_limit"]
    # JAX knows only its own allocations, so the driver is asked about other programs'.
    try:
        limit = min(limit, _free_on_card(device) + stats["pool_bytes"])
    except Exception as error:
        _warn_once(
            f"The GPU's free memory cannot be read with nvidia-ml-py ({summarize_error(error)}), "
            "so fedpace "
            "assumes that no other program uses the card. If memory runs out, install "
            "fedpace[jax] or set train.lanes."
        )
    return int(limit - stats["bytes_in_use"])


def _free_on_card(device: Any) -> int:
    nvml = import_module("pynvml")
    nvml.nvmlInit()
    try:
        return min(int(nvml.nvmlDeviceGetMemoryInfo(card).free) for card in _cards(nvml, device))
    finally:
        nvml.nvmlShutdown()


def _cards(nvml: Any, device: Any) -> list[Any]:
    """Return the NVML handle of a JAX device, or of every card that it could be.

    NVML numbers all cards by PCI address. CUDA numbers those in CUDA_VISIBLE_DEVICES, which lists
    indices, prefixes of UUIDs or MIG instances, and by default it puts faster cards first.
    """
    ordinal, visible = device.local_hardware_id, os.environ.get("CUDA_VISIBLE_DEVICES")
    entry = visible.split(",")[ordinal].strip() if visible else str(ordinal)
    if entry.startswith("MIG-"):
        return [nvml.nvmlDeviceGetHandleByUUID(entry)]
    cards = list(map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())))
    if entry.startswith("GPU-"):
        return [card for card in cards if nvml.nvmlDeviceGetUUID(card).startswith(entry)]
    names = list(map(nvml.nvmlDeviceGetName, cards))
    if len(set(names)) == 1 or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return [cards[int(entry)]]
    return [c for c, name in zip(cards, names, strict=True) if name == device.device_kind] or cards


def lane_bytes(learner: Learner, rows: int) -> int:
    """Estimate one lane's memory generously: twice its activations, and copies of the weights."""
    schema = learner.schema
    spec: Any = jax.ShapeDtypeStruct
    values = Values(*([spec(v.shape, v.dtype) for v in group] for group in learner.variables))
    x, y = (
        spec((rows, *schema.input_shape), schema.input_dtype),
        spec([rows, *schema.label_shape], schema.target_dtype),
    )

    def residuals(values: Values, batch: Minibatch) -> Any:
        def loss(trainable: list[Any]) -> Any:
            return learner.loss(values._replace(trainable=trainable), batch, True)[0]

        return jax.vjp(loss, values.trainable)[1]

    def size(tree: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    activations = size(jax.eval_shape(residuals, values, Minibatch(x, y))) - size(values.frozen)
    return 2 * max(0, activations) + COPIES_OF_WEIGHTS * size(values.trainable)
