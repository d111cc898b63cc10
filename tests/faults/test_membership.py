"""Runs at sites that join, leave and are revoked by lot, while disk and network fail too."""

import random
import shutil
from collections import Counter

import pytest

from fedpace.common.config.settings import to_config
from fedpace.common.errors import FedpaceError
from fedpace.common.protocol.training import TrainRequest
from fedpace.server.run.loop import run_to_end
from fedpace.server.run.starting import go_on_without
from fedpace.server.storage import roster
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from tests.faults import disk, network
from tests.faults.checks import assert_sound, seeds
from tests.faults.configs import random_settings
from tests.faults.test_in_memory import FORESEEN, TROUBLED_LIVES
from tests.support import toy
from tests.support.helpers import record, table
from tests.support.sites import Certified, Consortium
from tests.support.without_keras.numpy_engine import NumpyModel

USERS = {"north": ["b", "empty"], "south": ["c"], "west": ["one", "=few"], "east": ["é"]}
FOUNDERS = "north", "south", "west"


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    return {
        name: toy.write(tmp_path_factory.mktemp(name), {user: toy.USERS[user] for user in users})
        for name, users in USERS.items()
    }


class Sites(Certified, network.Network):
    """`fate` has the round in which east arrives, and that in which west is revoked or leaves."""

    def __init__(self, nodes, fate, *arguments):
        self._all, self._fate = nodes, fate
        self.revoked = frozenset(["west"] * (fate["is_gone"] and fate["is_revoked"]))
        present = ["north", "south"] + ["west"] * (not fate["is_gone"]) + ["east"] * fate["is_here"]
        super().__init__([nodes[name] for name in present], *arguments)

    def connected(self):
        super().connected()
        self._lose_west()
        return set(self.nodes)

    def _lose_west(self):
        if self._fate["is_gone"]:
            (self.revoke if self._fate["is_revoked"] else self.leave)("west")

    def send(self, requests):
        fate = self._fate
        for task in (q.content for _, q in requests if isinstance(q.content, TrainRequest)):
            if task.round >= fate["goes"] and not fate["is_gone"]:
                # This is later than planned if the rounds before it reached no training.
                fate |= {"is_gone": True, "goes": task.round}
            if task.round >= fate["comes"] and not fate["is_here"]:
                fate["is_here"] = True
                self.join(self._all["east"])
        sent = super().send(requests)
        # A real site stops answering whether or not the server looks at its connections.
        self._lose_west()
        return sent


def suffer(seed, data, datasets, folder):
    rng, run, sites = random.Random(seed), folder / "run", Consortium(folder)
    keys = random_settings(rng, data, ["measured", "measured", "drawn"]) | {"rounds": 16}
    rate, struck = rng.choice([0, 0.01, 0.03]), Counter()
    fate = {
        "comes": rng.randint(1, 6),
        "goes": rng.randint(2, 14),
        "is_revoked": rng.random() < 0.5,
    }
    fate |= {"is_here": False, "is_gone": False}
    for life in range(TROUBLED_LIVES + 1):
        is_calm, kind = life == TROUBLED_LIVES, rng.choice(disk.KINDS)
        fatal = 0 if is_calm else rng.randint(1, rng.choice([30, 150, 400]))
        device = disk.Disk(run, random.Random(rng.random()), kind, fatal)
        nodes = {name: sites.site(name, path, step_rate=50) for name, path in datasets.items()}
        if not (has_begun := (run / roster.FILE_NAME).exists()):
            fate |= {"is_here": False, "is_gone": False}
        links = Sites(nodes, fate, random.Random(rng.random()), rate * (not is_calm), struck)
        new = RunRecord(config=to_config(keys), runtime=Runtime(on="server", nodes=3))
        try:
            with pytest.MonkeyPatch.context() as patch, device.installed():
                patch.setattr("fedpace.server.storage.run_folder.time", links.clock)
                patch.setattr("fedpace.common.node_folder.write_atomically", lambda p, w: w(p))
                opened = RunFolder(run, None if (run / "run.json").exists() else new)
                with opened, links.clock.installed():
                    go_on_without(
                        opened,
                        ["west"] * (has_begun and fate["is_gone"] and not fate["is_revoked"]),
                    )
                    run_to_end(opened, links, NumpyModel)
        except (disk.Killed, FedpaceError) as error:
            is_foreseen = not is_calm and any(cause in str(error) for cause in FORESEEN)
            assert is_foreseen or (device.has_struck and kind in disk.DEATHS), error
        if (run / "run.json").exists() and record(run)["status"] == "complete":
            return run, fate
    pytest.fail("It did not finish.")


@pytest.mark.parametrize("seed", seeds("FEDPACE_TEST_FAULTS", 20))
def test_it_resumes_its_ledger_is_true_and_it_replays(toy_data, datasets, tmp_path, seed):
    run, fate = suffer(seed, toy_data, datasets, tmp_path)
    assert_sound(run)
    first = {node["name"]: node["first_round"] for node in record(run)["nodes"]}
    assert [first[name] for name in FOUNDERS] == [1, 1, 1]
    assert "east" not in first or not record(run)["config"]["privacy"]["clip"]
    for row in table(run, "ledger"):
        begun = int(row["round"]) - int(row["staleness"])
        assert row["user"].removeprefix("'") in USERS[row["node"]] and begun >= first[row["node"]]
        assert not (row["node"] == "west" and int(row["weight"]) and begun > fate["goes"] + 1)
    shutil.rmtree(tmp_path)
