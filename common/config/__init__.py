"""An experiment's settings."""

from common.config.algorithm import PRESETS, Algorithm
from common.config.experiment import Config
from common.config.fleet import Device
from common.config.section import Count, Section
from common.config.small_tables import Compression, Data, Model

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
