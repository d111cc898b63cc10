"""An attack on many tiny runs gives a lower bound on epsilon, which must stay below the claim.

A canary pushes one weight as far as the clip allows, and no other data touches that weight. The
attacker sees every round's model. FEDPACE_TEST_AUDIT=5000 makes that many runs, with secret noise.
"""

import json
import os

import h5py
import numpy as np
import pytest
from scipy.linalg import toeplitz
from scipy.stats import beta

from fedpace.common.config.settings import to_config
from fedpace.server import assembly
from fedpace.server.privacy import blt
from fedpace.server.privacy.guarantees import guarantee_for
from fedpace.server.state import ServerState
from fedpace.server.storage.client_states import StateHome
from tests.support import memory

RUNS = int(os.environ.get("FEDPACE_TEST_AUDIT", 250))
NOISE = "secret" if "FEDPACE_TEST_AUDIT" in os.environ else "seeded"
# With so large a delta, the best attack errs often enough for a few hundred runs to measure it.
EPSILON, DELTA = 0.4, 0.25
BASE = {"privacy.clip": 1, "privacy.epsilon": EPSILON, "privacy.delta": DELTA, "train.lr": 1e-4}
BASE |= {"privacy.noise": NOISE, "train.clients_per_round": 2, "train.steps": 1, "rounds": 1}
METHODS = {
    "poisson": {"rounds": 3},
    "fixed": {"privacy.sampling": "fixed", "train.clients_per_round": 3},
    "blt": {"privacy.mechanism": "blt", "rounds": 4, "train.clients_per_round": 1},
    "sample": {"privacy.unit": "sample", "train.batch_size": 2, "train.steps": 3, "rounds": 1},
}


def write(folder, label, users):
    """The first user's first sample is the canary. With a label of 0 it has no features."""
    folder.mkdir()
    schema = {"kind": "vector", "shape": [1], "classes": 1, "task": "regression"}
    for split in ("train", "test"):
        with h5py.File(folder / f"{split}.h5", "w") as file:
            file.attrs.update(
                fedpace_format=2, fedpace_schema=json.dumps(schema | {"default_model": "softmax"})
            )
            for user in users:
                y = np.float32([label * (user == "canary"), 0, 0])
                file[f"examples/{user}/x"], file[f"examples/{user}/label"] = (
                    np.float32(100 * (y != 0))[:, None],
                    y,
                )
    return folder


def halved(calibration):
    def half(noise):
        return noise.model_copy(update={"noise_multiplier": noise.noise_multiplier / 2})

    sites = {user: half(site) for user, site in calibration.sites.items()}
    return half(calibration).model_copy(update={"sites": sites})


def evidence(data, keys, seeds, is_halved):
    """For each run, how far the canary's weight has moved, in the direction that tells most."""
    config, found = to_config(BASE | keys), []
    transport = memory.MemoryTransport([memory.node(data)])
    with transport.clock.installed():
        population, nodes = memory.enrol(transport, config)
        noise = guarantee_for(config, population.sizes).calibration
        guarantee = guarantee_for(config, population.sizes, halved(noise) if is_halved else noise)
        for seed in seeds:
            plugins = assembly.load(config := config.model_copy(update={"seed": seed}))
            home = StateHome(data / "state", "0" * 16, dict)
            _, schedule = assembly.assemble(config, plugins, population, nodes, home, guarantee)
            state, moves, turns = ServerState(0, population.model.initial_weights()), [], []
            for _ in range(config.rounds):
                before, (state, result) = state, schedule.run_round(state)
                moves.append((state.weights[0] - before.weights[0]).item())
                turns.append(result.ledger and result.ledger[0].user == "canary")
            if noise.buffers:
                # This guarantee holds even against an attacker who knows the cohorts.
                matrix = np.tril(toeplitz(blt.coefficients(noise.buffers, config.rounds)))
                moves = (matrix @ moves) * (signal := matrix @ turns) / np.linalg.norm(signal)
            found.append(sum(moves))
    return np.array(found)


def lower_bound(present, absent, threshold):
    """Clopper and Pearson's bounds on the two rates, which together hold with 95% confidence."""
    hits, alarms = ((runs > threshold).sum() for runs in (present, absent))
    least_hits = beta.ppf(0.025, hits, len(present) - hits + 1)
    most_alarms = beta.ppf(0.975, alarms + 1, len(absent) - alarms)
    return np.log(max(1, (least_hits - DELTA) / most_alarms))


@pytest.mark.parametrize("method", METHODS)
def test_the_estimate_passes_the_claim_only_if_the_noise_is_halved(method, tmp_path):
    users, keys = (
        ["canary"] if method == "sample" else ["canary", "second", "third"],
        METHODS[method],
    )
    present = write(tmp_path / "present", 1e7, users)
    absent = write(tmp_path / "absent", -1e7 if method == "fixed" else 0, users)
    estimates = []
    for is_halved in (False, True):
        # The threshold comes from runs of its own.
        threshold = np.quantile(evidence(absent, keys, range(40), is_halved), 0.85)
        worlds = (
            evidence(data, keys, range(start, start + RUNS), is_halved)
            for data, start in ((present, 10**6), (absent, 2 * 10**6))
        )
        estimates.append(lower_bound(*worlds, threshold))
    print(f"{method}: {estimates[0]:.2f}, and {estimates[1]:.2f} with half the noise")
    assert estimates[0] < EPSILON < estimates[1]
