"""Every model that has left the server is one of those that epsilon counts."""

import random
import stat
from collections import defaultdict

import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import FedpaceError, InputError
from fedpace.common.model.weights import sha256
from fedpace.server.storage import checkpoint
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord
from tests.faults import disk
from tests.support import memory, toy
from tests.support.helpers import record, table

PRIVATE = {"privacy.clip": "auto", "privacy.epsilon": 4, "rounds": 6, "eval.every": 2}


def counted_models(run):
    return {record(run)["initial_sha256"], *(row["model_sha256"] for row in table(run, "rounds"))}


@pytest.mark.parametrize("mechanism", ["gaussian", "blt"])
@pytest.mark.parametrize("kind", ["kill", "power cut", "full for a moment"])
def test_no_crash_lets_a_second_draw_out(toy_data, tmp_path, monkeypatch, mechanism, kind):
    # A plain run would now save a checkpoint only every 10 seconds.
    monkeypatch.setattr("fedpace.server.storage.run_folder.CHECKPOINT_SHARE", 1e-9)
    keys = {"privacy.mechanism": mechanism, "algorithm.name": "ditto", "train.clients_per_round": 2}
    config, rng = to_config(toy.settings(toy_data) | PRIVATE | keys), random.Random(0)
    for attempt in range(4):
        (run := tmp_path / str(attempt) / "run").parent.mkdir()
        seen, lives = defaultdict(int), 0

        def listen(transport, node, request, response, seen=seen):
            seen[sha256(request.weights)] += bool(request.weights)

        while not (lives and (run / "run.json").exists() and record(run)["status"] == "complete"):
            lives += 1
            device = disk.Disk(run, rng, kind, rng.randint(20, 60 + 5 * lives))
            try:
                with device.installed():
                    new = None if (run / "run.json").exists() else RunRecord(config=config)
                    memory.finish(RunFolder(run, new), meddle=listen)
            except (disk.Killed, FedpaceError):
                assert device.has_struck
        assert lives > 2
        # A Poisson cohort may be empty, and then nobody sees that model.
        assert len(left := {model for model, count in seen.items() if count}) >= 4
        assert left <= counted_models(run)
        assert record(run)["privacy"]["epsilon"] <= 4 and not list(run.glob("unscored*"))


def test_a_round_that_loses_every_node_in_its_evaluation_is_not_drawn_again(quick, toy_data):
    seen, (first, second) = set(), (memory.devices(toy_data, 0) for _ in range(2))

    def leave(transport, node, request, response):
        seen.update([sha256(request.weights)] * bool(request.weights))
        if len(seen) == 2 and node is first[0]:
            transport.nodes.clear()
            transport.connected = lambda: (
                vars(transport).pop("connected"),
                transport.join(second[0]),
                set(),
            )[-1]

    run = quick(toy.settings(toy_data) | PRIVATE, first, leave)
    assert seen <= counted_models(run) and table(run, "rounds")[0]["test_loss"]


def test_buffers_survive_in_a_file_that_only_its_owner_reads(toy_data, tmp_path):
    def stop(transport, node, request, response):
        if getattr(request.content, "round", 0) == 4:
            raise KeyboardInterrupt

    settings = toy.settings(toy_data) | PRIVATE | {"privacy.mechanism": "blt"}
    with pytest.raises(KeyboardInterrupt):
        memory.start(tmp_path / "run", settings, None, stop)
    file = tmp_path / "run/checkpoint.npz"
    assert checkpoint.read(file).parts["noise"].arrays["buffers"].all()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.unlink()
    with pytest.raises(InputError, match="drawing the noise again"):
        memory.finish(RunFolder(tmp_path / "run"))
