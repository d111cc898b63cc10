"""All that real nodes send, against the manual's list, and what they keep on their own disks."""

import re
import shutil

import numpy as np
import pytest
from pydantic import BaseModel

from fedpace.client.site import Site
from fedpace.common.config.algorithm import PRESETS
from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.flower_records import ROUTES
from fedpace.common.protocol.messages import Response
from fedpace.common.protocol.training import TrainRequest
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, toy
from tests.support.helpers import ROOT, record, table
from tests.support.processes import timeless
from tests.support.sites import Consortium, figures

MODES = {
    "plain": {},
    "secure": {"privacy.secure_aggregation": True},
    "sample": {"privacy.unit": "sample", "privacy.clip": 1, "privacy.noise_multiplier": 9},
}
MODES["sample"] |= {"privacy.public_schema": True}
FEATURES = [
    {"algorithm.name": name} for name in PRESETS if name not in ("fedbn", "fedsgd", "central")
]
FEATURES += [
    {"algorithm.mu_rule": "adaptive", "eval.validation": 0.3, "eval.finetune_epochs": 1},
    {"compression.method": "topk", "compression.error_feedback": True},
    {"selection.name": "oort", "eval.metric": "auc", "train.class_weight": "balanced"},
    {"selection.name": "power-of-choice", "algorithm.personal": "fedper"},
    {"measure.dissimilarity": True, "measure.inexactness": True},
    {"algorithm.name": "central"},
    {"eval.metric": "balanced_accuracy"},
]


def listed():
    """Each mode's items in the manual's table, whose rows have a cell for each mode."""
    text = (ROOT / "docs/reference/security.md").read_text()
    rows = re.findall(
        r"^\|(.*`.*)\|(.*)\|(.*)\|(.*)\|$",
        text.split("## What a node sends")[1].split("\n## ")[0],
        re.M,
    )
    return {
        mode: {
            name
            for row in rows
            if row[column].strip() != "no"
            for name in re.findall(r"`(\w+\.\w+)`", row[0].rpartition(": ")[2])
        }
        for column, mode in enumerate(MODES, start=1)
    }


def items(request, response):
    """The names of the fields and arrays that carry anything."""
    route = ROUTES[type(request.content)].message_type.rpartition(".")[2]
    route = "evaluate" if route == "personal" else route
    fields = dict(iter(response.content or ())) | {
        "arrays": response.arrays,
        "state": response.client_state,
    }
    for name, value in fields.items():
        if value.model_dump(exclude_defaults=True) if isinstance(value, BaseModel) else value:
            yield f"{route}.{name}"


def as_bytes(response):
    content = response.content.model_dump_json().encode() if response.content else b""
    return content + b"".join(array.tobytes() for array in response.arrays)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """The same users in two places, which the server has to compare."""
    return [toy.write(tmp_path_factory.mktemp("copy")) for _ in range(2)]


def sites(copies, folder, **options):
    return [
        memory.node(data, name, is_device=True, site=Site(folder / name, **options))
        for name, data in zip("ab", copies, strict=True)
    ]


@pytest.mark.parametrize("mode", MODES)
def test_nodes_send_what_the_manual_lists_and_no_digest_or_state(quick, copies, tmp_path, mode):
    found, sent, runs = set(), [], []

    def listen(transport, node, request, response):
        assert isinstance(response, Response), response
        found.update(items(request, response))
        sent.append(as_bytes(response))

    for keys in FEATURES:
        settings = (
            toy.settings(copies[0], rounds=2, train__clients_per_round=3) | MODES[mode] | keys
        )
        try:
            runs.append(quick(settings, sites(copies, tmp_path), listen))
        except InputError:
            assert mode != "plain"
    # Sites that were prepared apart, with a summary of their data and models of their own.
    apart = Consortium(tmp_path / "apart")
    plain = {"scale": "none", "missing": "drop"} if mode == "sample" else {}
    nodes = [apart.site(n, None, {"share_own_model": True}, True, prepare=plain) for n in "ab"]
    apart.start(nodes, MODES[mode] | {"train.lr": 1e-4}, listen)
    like = {"like": apart.data["a"], "missing": "drop"}
    alike = [apart.site(name, prepare=like) for name in "cd"]
    apart.start(alike, MODES[mode] | {"train.lr": 1e-4}, listen)
    if mode != "sample":
        figures(nodes, listen, **MODES[mode])
    # These come only from tables, throttled nodes, the built-in data, BatchNorm and lost state.
    rare = {
        "provenance",
        "user_column",
        "step_rate",
        "builtin_data",
        "keeps_statistics",
        "lost_state",
    }
    expected = listed()[mode]
    # tests/server/submodels captures these, which need Keras.
    expected -= {"hello.width", "statistics.arrays"}
    assert found <= expected and {name.split(".")[1] for name in expected - found} <= rare
    assert len(runs) > 8

    everything = b"".join(sent) + b"".join((run / "run.json").read_bytes() for run in runs)
    digests = Dataset.open(copies[0]).statistics(np.arange(6)).digests
    secrets = [text for row in digests for text in (row.tobytes(), row.tobytes().hex().encode())]
    secrets.append(record(quick(toy.settings(copies[0])))["dataset"]["fingerprint"].encode())
    for file in (files := list(tmp_path.rglob("*.npz"))):
        with np.load(file) as arrays:
            secrets += [
                arrays[name].tobytes()
                for name in arrays
                if name == "variate" or (name == "personal" and mode != "plain")
            ]
    assert files and not any(secret in everything for secret in secrets)
    assert not any(
        path
        for run in runs
        for name in ("personal", "residual", "variate")
        for path in run.glob(f"user-states/{name}*")
    )


def test_what_a_node_says_of_the_same_data_changes_with_its_key(quick, copies, tmp_path):
    first, second, third = (
        record(quick(toy.settings(copies[0], rounds=0), sites(copies, tmp_path / name)))["dataset"]
        for name in "xxy"
    )
    assert first == second and first["fingerprint"] is None
    assert not set(first["tags"].values()) & set(third["tags"].values())


STATEFUL = {
    "algorithm.name": "ditto",
    "compression.method": "topk",
    "compression.error_feedback": True,
}
STATEFUL |= {"rounds": 8, "train.clients_per_round": 3}


def interrupted(folder, copies, **keys):
    def stop(transport, node, request, response):
        if isinstance(request.content, TrainRequest) and request.content.round == 5:
            raise KeyboardInterrupt

    settings = toy.settings(copies[0]) | STATEFUL | keys
    with pytest.raises(KeyboardInterrupt):
        memory.start(folder / "run", settings, sites(copies, folder), stop)
    return folder / "run"


def scores(run):
    return [(row["model_sha256"], row["personal_loss"]) for row in timeless(run, "rounds")]


def test_state_on_nodes_gives_the_same_bytes_and_old_versions_go(
    quick, copies, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedpace.server.storage.run_folder.CHECKPOINT_SHARE", 1e9)
    run = memory.finish(RunFolder(interrupted(tmp_path, copies)), sites(copies, tmp_path))
    assert scores(run) == scores(quick(toy.settings(copies[0]) | STATEFUL))
    assert memory.replays_exactly(run)
    assert 5 <= len(list(tmp_path.rglob("[0-9]*.npz"))) <= 2 * 5 + 1 < len(table(run, "ledger"))


@pytest.mark.parametrize("damage", ["removed", "cut"])
def test_a_node_that_lost_its_state_says_so_and_nothing_is_lost(quick, copies, tmp_path, damage):
    run = interrupted(tmp_path, copies)
    files = {path: path.read_bytes() for path in (tmp_path / "a").rglob("*.npz")}
    for path, content in files.items():
        path.unlink() if damage == "removed" else path.write_bytes(content[:-30])
    with pytest.raises(RunError, match="The node a has lost the state of the user"):
        memory.finish(RunFolder(run), sites(copies, tmp_path))
    shutil.copytree(tmp_path, other := tmp_path.with_name(f"{tmp_path.name}-reset"))
    memory.finish(RunFolder(other / "run"), sites(copies, other, resets_lost_state=True))
    assert any("starts them afresh" in note for note in record(other / "run")["notes"])

    for path, content in files.items():
        path.write_bytes(content)
    memory.finish(RunFolder(run), sites(copies, tmp_path))
    assert scores(run) == scores(quick(toy.settings(copies[0]) | STATEFUL))


def test_a_simulated_node_cannot_go_on_without_the_real_ones_state(copies, tmp_path):
    with pytest.raises(InputError, match="on the disks of the run's own nodes"):
        memory.finish(RunFolder(interrupted(tmp_path, copies)))


def test_changed_values_are_noticed_without_a_digest(copies, tmp_path):
    run, (x, y) = interrupted(tmp_path, copies), toy.USERS["b"][0]
    users = toy.USERS | {"b": [(x + 1e-3, y), toy.USERS["b"][1]]}
    changed = toy.write(tmp_path / "changed", users)
    with pytest.raises(InputError, match="not the run's data"):
        memory.finish(RunFolder(run), sites([changed] * 2, tmp_path))
    with pytest.raises(InputError, match=r"different data under the user id 'b'\. "):
        memory.start(tmp_path / "new", {}, sites([changed, copies[1]], tmp_path))
