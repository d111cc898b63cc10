"""The config of an experiment, with one model for each of its tables."""

from fedpace.common.config.algorithm import PRESETS, Algorithm
from fedpace.common.config.base import Count, Section
from fedpace.common.config.experiment import Config
from fedpace.common.config.fleet import Device
from fedpace.common.config.sections import Compression, Data, Model

__all__ = [
    "PRESETS",
    "Algorithm",
    "Compression",
    "Config",
    "Count",
    "Data",
    "Device",
    "Model",
    "Section",
]
