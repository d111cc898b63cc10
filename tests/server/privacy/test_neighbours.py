"""On datasets that differ in one user, with no noise, a round's sum moves by at most two clips."""

import json

import numpy as np
import pytest

import fedpace
from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from fedpace.common.seeding import stream
from tests.support import toy
from tests.support.helpers import record, table
from tests.support.reference import weights_of

CLIP, COHORT = 0.05, 4
PRIVATE = {"privacy.clip": CLIP, "privacy.noise_multiplier": 0, "rounds": 1}
FLEET = [{"step_rate": 2, "jitter": 0.3, "dropout": 0.2}, {"step_rate": 5}]
SECURE = {"privacy.secure_aggregation": True, "privacy.threshold": 0.75}
SETTINGS = {
    "plain": {"eval.validation": 0.3},
    "fixed": {"stragglers.share": 0.5, "privacy.sampling": "fixed"},
    "drawn": {"stragglers.share": 0.5},
    "fleet": {"fleet.devices": FLEET, "stragglers.deadline": 1},
    "secure at its threshold": {"fleet.devices": FLEET, "stragglers.deadline": 1.5} | SECURE,
}


def users(replaced=None, scale=1):
    def samples(seed, count):
        x = stream(seed, "neighbours").uniform(0, 5, (count, 4)).astype(np.float32)
        return x, x[:, :3].argmax(axis=1).astype(np.int32)

    found = {f"u{n}": [samples(n, 6 + 2 * n), samples(9, 2)] for n in range(6)}
    x, y = samples(99, 60)
    return found | ({replaced: [(scale * x, (y + 1) % 3)] * 2} if replaced else {})


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    changes = [(None, 1), ("u0", 1), ("u3", 1), ("u5", 5e37)]
    return {name: toy.write(tmp_path_factory.mktemp("data"), users(name, s)) for name, s in changes}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_sum_moves_by_at_most_two_clips_and_only_if_the_user_is_drawn(quick, datasets, name):
    moves = {True: [], False: []}
    for seed in range(6):
        keys = PRIVATE | SETTINGS[name] | {"seed": seed, "train.clients_per_round": COHORT}
        runs = {user: quick(toy.settings(data) | keys) for user, data in datasets.items()}
        before = runs.pop(None)
        drawn = {row["user"] for row in table(before, "ledger")}
        for user, run in runs.items():
            assert record(run)["status"] == "complete"
            moves[user in drawn].append(
                COHORT * np.linalg.norm(weights_of(run) - weights_of(before))
            )
    assert set(moves[False]) == {0}
    assert 0.5 * CLIP < max(moves[True]) <= 2 * CLIP * (1 + 1e-4)


def test_devices_tied_to_classes_are_refused(quick, toy_data):
    devices = [{"step_rate": 1, "classes": "1"}, {"step_rate": 9}]
    with pytest.raises(InputError, match="tied to classes"):
        quick(toy.settings(toy_data, fleet__devices=devices) | PRIVATE)


def words(folder, extra, **options):
    texts = {"ann": ["good day", "bad day"] * 3, "bob": [f"good {extra}", "so bad"] * 3}
    data = {user: {"x": x, "y": [1, 0] * 3} for user, x in texts.items()}
    folder.mkdir()
    (folder / "all.json").write_text(json.dumps({"users": list(data), "user_data": data}))
    return fedpace.prepare(folder / "all.json", folder / "data", labels="0,1", **options).path


def test_a_vocabulary_is_hashed_or_public_or_refused(quick, train, tmp_path):
    counted = words(tmp_path / "counted", "night")
    with pytest.raises(InputError, match=r"vocabulary was worked out .* --vocabulary hashed"):
        quick(PRIVATE | {"data.path": str(counted), "privacy.public_schema": True})

    hashed = [words(tmp_path / w, w, vocabulary="hashed") for w in ("day", "unheard")]
    first, second = map(Dataset.open, hashed)
    assert first.schema == second.schema
    assert np.array_equal(first.read("ann", "train").x, second.read("ann", "train").x)
    assert len(np.unique(first.read("ann", "train").x)) == 4
    assert record(train(PRIVATE | {"data.path": str(hashed[0])}))["status"] == "complete"


TABLE = "user,size,colour,label\n" + "".join(
    f"u{n % 3},{{gap}},{['red', 'blue'][n % 2]},{n % 2}\n"
    if n == 4
    else f"u{n % 3},{n % 5},red,{n % 2}\n"
    for n in range(1, 31)
).replace("u0,1,red", "u0,1,blue")


@pytest.mark.parametrize(
    ("gap", "options", "cause"),
    [
        (1, {}, "scaling was worked out"),
        ("", {"scale": "none"}, "filling of gaps was worked out"),
        (1, {"scale": "none"}, "list of classes and categories.*public_schema=true"),
        (1, {"labels": "0,1", "scale": "none"}, "the data's categories.*public_schema=true"),
    ],
)
def test_what_a_table_gives_its_schema_is_public_or_refused(quick, tmp_path, gap, options, cause):
    (tmp_path / "t.csv").write_text(TABLE.format(gap=gap))
    own = fedpace.prepare(tmp_path / "t.csv", tmp_path / "own", **options).path
    with pytest.raises(InputError, match=cause):
        quick(PRIVATE | {"data.path": str(own)})
    like = fedpace.prepare(tmp_path / "t.csv", tmp_path / "like", like=own).path
    with pytest.raises(InputError, match="came from --like"):
        quick(PRIVATE | {"data.path": str(like)})
    declared = PRIVATE | {
        "data.path": str(own if "public" in cause else like),
        "privacy.public_schema": True,
    }
    assert record(quick(declared))["status"] == "complete"


def test_under_poisson_sampling_no_user_changes_what_another_sends(quick, toy_data):
    """Secret cohorts differ from run to run, and a user's trip must not."""
    keys = PRIVATE | {"privacy.noise_multiplier": 1, "train.clients_per_round": 3}
    keys |= {"stragglers.share": 0.5, "fleet.devices": FLEET, "train.epochs": 3}
    ledgers = [table(quick(toy.settings(toy_data) | keys), "ledger") for _ in range(12)]
    trips = {(row["user"], row["status"], row["steps_done"]) for rows in ledgers for row in rows}
    assert len(trips) == len({user for user, *_ in trips}) > 2
    assert len(set(map(len, ledgers))) > 1
