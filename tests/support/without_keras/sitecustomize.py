"""With this folder on PYTHONPATH, fedpace's processes train on the NumPy engine.

They then start in a second or two, for tests that are about processes and not about Keras.
"""

import os
from pathlib import Path

from numpy_engine import NumpyEngine, NumpyModel

import fedpace  # noqa: F401  First, since it turns off Flower's calls home.
from fedpace.client.engines import registry
from fedpace.common.model import backends, keras_model


class Tripwire(NumpyEngine):
    """Raises while the file that $TRIPWIRE names exists."""

    def begin(self, *arguments):
        if Path(os.environ.get("TRIPWIRE", "/no/such/file")).exists():
            raise RuntimeError("tripped")
        return super().begin(*arguments)


registry.keras_engine, keras_model.KerasModel = Tripwire, NumpyModel
backends.load_tensorflow = backends.load_jax = lambda gpu=False: None
