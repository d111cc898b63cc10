"""With this folder on PYTHONPATH, fedpace's processes train on the NumPy engine.

They then start in a second or two, for tests that are about processes and not about Keras.
"""

import os
from pathlib import Path

from numpy_engine import NumpyEngine, NumpyModel

import fedpace  # noqa: F401  First, since it turns off Flower's calls home.
from client.engines import choice
from common.model import jax_setup, keras_model, tensorflow_setup


class Tripwire(NumpyEngine):
    """Raises while the file that $TRIPWIRE names exists."""

    def begin(self, *arguments):
        if Path(os.environ.get("TRIPWIRE", "/no/such/file")).exists():
            raise RuntimeError("tripped")
        return super().begin(*arguments)


choice.keras_engine, keras_model.KerasModel = Tripwire, NumpyModel
tensorflow_setup.load_tensorflow = jax_setup.load_jax = lambda gpu=False: None
