"""How much of a device is free, and how much a lane takes."""

import ctypes
from typing import Any

import jax

from common.model.learning.learner import Learner, Values

# What counts as free on a CPU, where lanes are only for trying them out.
CPU_BYTES = 2**30
# Moments, a gradient and a correction, and the results that wait to be summed.
COPIES_OF_WEIGHTS = 10


def free_bytes(device: Any) -> int:
    """JAX knows only its own allocations, so the driver is asked about other programs'."""
    if device.platform != "gpu":
        return CPU_BYTES
    driver, context, ordinal = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_int()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    driver.cuDeviceGet(ctypes.byref(ordinal), device.local_hardware_id)
    driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
    driver.cuCtxPushCurrent_v2(context)
    driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    driver.cuCtxPopCurrent_v2(ctypes.byref(context))
    ours = device.memory_stats()
    return int(min(free.value + ours["pool_bytes"], ours["bytes_limit"]) - ours["bytes_in_use"])


def lane_bytes(learner: Learner, rows: int) -> int:
    """On the high side: all that the backward pass keeps, and as much again for its own use."""
    schema = learner.schema
    spec: Any = jax.ShapeDtypeStruct
    values = Values(*([spec(v.shape, v.dtype) for v in group] for group in learner.variables))
    batch = spec((rows, *schema.input_shape), schema.input_dtype), spec([rows], schema.target_dtype)

    def kept(values: Values, x: Any, y: Any) -> Any:
        def loss(trainable: list[Any]) -> Any:
            return learner.loss(values._replace(trainable=trainable), x, y, True)[0]

        return jax.vjp(loss, values.trainable)[1]

    def size(tree: Any) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    activations = size(jax.eval_shape(kept, values, *batch)) - size(values.frozen)
    return 2 * max(0, activations) + COPIES_OF_WEIGHTS * size(values.trainable)
