"""A GPU's free memory, against a mock of NVML that keeps the library's names and signatures."""

import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml
import pytest

from fedpace.client.engines.jax import memory

# In NVML's order. JAX has a pool of 30 bytes, of which it uses 10.
UUIDS, FREE = ["GPU-aa11", "GPU-bb22", "GPU-cc33", "MIG-dd44"], [100, 200, 300, 40]
ALIKE, MIXED = ["H100"] * 3, ["T4", "H100", "H100"]


def gpu(ordinal=0, limit=1000):
    stats = {"pool_bytes": 30, "bytes_in_use": 10, "bytes_limit": limit}
    facts = {"platform": "gpu", "device_kind": "H100", "local_hardware_id": ordinal}
    return SimpleNamespace(**facts, memory_stats=lambda: stats)


@pytest.fixture
def nvml(monkeypatch):
    """Three cards and one MIG instance, whose handles are their indices."""
    functions = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetHandleByUUID": UUIDS.index,
        "nvmlDeviceGetUUID": UUIDS.__getitem__,
        "nvmlDeviceGetName": ALIKE.__getitem__,
        "nvmlDeviceGetMemoryInfo": lambda card: pynvml.c_nvmlMemory_t(free=FREE[card]),
    }
    for name, function in functions.items():
        mock = create_autospec(getattr(pynvml, name), side_effect=function)
        monkeypatch.setattr(pynvml, name, mock)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.delenv(name, raising=False)
    return pynvml


@pytest.mark.parametrize(
    ("names", "variables", "ordinal", "free"),
    [
        (ALIKE, {}, 1, 200),
        (ALIKE, {"VISIBLE_DEVICES": "2"}, 0, 300),
        (ALIKE, {"VISIBLE_DEVICES": "2, 0"}, 1, 100),
        (ALIKE, {"VISIBLE_DEVICES": "GPU-cc33,GPU-aa11"}, 0, 300),
        (ALIKE, {"VISIBLE_DEVICES": "GPU-b"}, 0, 200),
        (ALIKE, {"VISIBLE_DEVICES": "MIG-dd44"}, 0, 40),
        (MIXED, {}, 0, 200),
        (MIXED, {"DEVICE_ORDER": "PCI_BUS_ID", "VISIBLE_DEVICES": "2"}, 0, 300),
    ],
)
def test_the_card_is_the_one_that_cuda_shows(nvml, monkeypatch, names, variables, ordinal, free):
    nvml.nvmlDeviceGetName.side_effect = names.__getitem__
    for name, value in variables.items():
        monkeypatch.setenv(f"CUDA_{name}", value)
    assert memory.free_bytes(gpu(ordinal)) == free + 30 - 10
    assert nvml.nvmlInit.call_count == nvml.nvmlShutdown.call_count == 1


def test_jaxs_own_limit_holds(nvml):
    assert memory.free_bytes(gpu(limit=50)) == 40


@pytest.mark.parametrize("cause", ["Not Supported", "pynvml"])
def test_without_nvml_jaxs_limit_is_used_with_one_warning(nvml, monkeypatch, capsys, cause):
    nvml.nvmlDeviceGetMemoryInfo.side_effect = nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
    if cause == "pynvml":
        monkeypatch.setitem(sys.modules, "pynvml", None)
    assert memory.free_bytes(gpu()) == memory.free_bytes(gpu()) == 990
    (warning,) = capsys.readouterr().err.splitlines()
    assert cause in warning and "train.lanes" in warning
