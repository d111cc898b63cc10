"""Federated learning on Flower and Keras, with real stragglers and exact replay."""

import os

import lazy_loader

from fedpace.common.environment import OFFLINE, QUIET

os.environ.update(QUIET | dict(os.environ) | OFFLINE)

# __init__.pyi lists the public names. Each is imported on first use, so that the command starts
# without Flower and TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
