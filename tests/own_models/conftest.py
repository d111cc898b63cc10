import pytest

from fedpace.client.engines.registry import keras_engine
from fedpace.common.model.keras_model import KerasModel
from tests.support import memory


@pytest.fixture
def on_keras(tmp_path_factory):
    """Run in memory on Keras, and give the run's folder."""

    def run(settings, meddle=None, nodes=1):
        data, own = settings["data.path"], {"custom_model": settings.get("model.name")}
        held = [memory.node(data, f"node-{n}", keras_engine, **own) for n in range(nodes)]
        return memory.start(tmp_path_factory.mktemp("run"), settings, held, meddle, KerasModel)

    return run
