"""`fedpace server --runs`, which is how compose chooses between resuming and starting anew."""

import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.data.dataset import Dataset
from fedpace.runs.numbered import resume_or_start
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord
from tests.support import toy
from tests.support.helpers import record
from tests.support.without_keras.numpy_engine import NumpyEngine, NumpyModel


def test_only_a_matching_unfinished_run_is_resumed(tmp_path, monkeypatch):
    runs, link = tmp_path / "runs", tmp_path / "data"
    monkeypatch.setattr("fedpace.runs.launch.KerasModel", NumpyModel)
    monkeypatch.setattr("fedpace.runtimes.nodes.keras_engine", NumpyEngine)

    def up(data_seed=0, **changes):
        # One path with changing content, as a container's mount is.
        dataset = Dataset.open(
            toy.write(tmp_path / f"data-{len(opened)}", toy.make_users(data_seed))
        )
        opened.append(dataset)
        for module in ("fedpace.runtimes.nodes", "fedpace.runs.launch"):
            monkeypatch.setattr(f"{module}.open_dataset", lambda _: dataset)
        return resume_or_start(
            runs, RunRecord(config=to_config(toy.settings(link, **changes)))
        ).path.name

    opened = []

    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunFolder, "save_models", interrupt)
        up()
    assert up(seed=1) == "run-002"
    assert up(model__name=toy.model("regularised")) == "run-003"
    assert up(data_seed=1) == "run-004"
    assert record(runs / "run-001")["status"] == "interrupted"
    assert up(nodes__timeout=77) == "run-001"
    assert record(runs / "run-001")["config"]["nodes"]["timeout"] == 77
    assert record(runs / "run-001")["status"] == "complete"
    assert up() == "run-005"
