import pytest

from fedpace.client.engines.registry import keras_engine
from fedpace.common.model.keras_model import KerasModel
from fedpace.runs.replay import prepare_replay
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, toy
from tests.support.helpers import ROOT

WIDTHS = {"b": 0.5, "c": 0.25, "é": 0.5}


class Lab:
    """Runs of the small wide models on Keras, in memory."""

    def __init__(self, data, folder):
        self.data, self._folder, self._count = data, folder, 0

    def settings(self, model="hidden", widths=WIDTHS, **keys):
        devices = [
            {"user": user, "width": width, "step_rate": 10} for user, width in widths.items()
        ]
        fleet = {"fleet.devices": [*devices, {"step_rate": 10}]} if widths else {}
        name = f"{ROOT / 'tests/fixtures/wide_models.py'}:{model}"
        keys = {"model__name": name, "algorithm__name": "heterofl", "train__lanes": None} | keys
        return toy.settings(self.data, **keys) | fleet

    def nodes(self, settings, *options):
        code = {"engine": keras_engine, "custom_model": settings["model.name"]}
        return [memory.node(self.data, f"n{n}", **code, **o) for n, o in enumerate(options or [{}])]

    def run(self, settings, nodes=None, meddle=None):
        self._count += 1
        folder = self._folder / f"run-{self._count}"
        return memory.start(folder, settings, nodes or self.nodes(settings), meddle, KerasModel)

    def finish(self, run: RunFolder):
        nodes = self.nodes({"model.name": run.record.config.model.name})
        return memory.finish(run, nodes, None, KerasModel)

    def replayed(self, run, **overrides):
        replay = prepare_replay(run, overrides, run.with_name(f"{run.name}-replayed"))
        self.finish(replay.run)
        return replay


@pytest.fixture
def lab(toy_data, tmp_path):
    return Lab(toy_data, tmp_path)
