"""Random configs, and the model that NumPy works out from a run's config and ledger alone."""

from collections import defaultdict

import numpy as np

from fedpace.common.seeding import stream
from tests.support import reference, toy
from tests.support.helpers import record, table

CLOCKS = "measured", "measured", "drawn", "virtual", "virtual", "real"
FAMILIES = "plain", "scaffold", "median", "private", "secure", "secure", "fedbuff", "fedasync"
# Top-k of everything loses nothing, and with error feedback each user has a file.
WITH_FILES = {"method": "topk", "share": 1, "error_feedback": True}


def random_settings(rng, data, clocks=CLOCKS):
    family, clock = rng.choice(FAMILIES), rng.choice(clocks)
    is_open, is_async = family not in ("private", "secure"), family in ("fedbuff", "fedasync")
    keys = {
        "rounds": rng.randint(4, 9),
        "train.clients_per_round": rng.randint(1 + (family == "secure"), 4),
        "train.epochs": rng.randint(1, 2),
        "algorithm.mu": rng.choice([0, 0.5]) * (family != "scaffold"),
        "algorithm.partial_work": rng.choice(["keep", "drop"]),
        "algorithm.server": rng.choice(["sgd", "sgd", "momentum"]),
        "eval.every": rng.randint(1, 4),
        "eval.users": rng.choice([None, 3]),
        "nodes.timeout": 8,
        "nodes.wait": 30,
        "stragglers.grace": 2,
    }
    keys |= {
        "scaffold": {"algorithm.correction": "scaffold"},
        "median": {"algorithm.aggregate": "median"},
        "private": {"privacy.clip": 0.2, "privacy.noise_multiplier": 0},
        "secure": {"privacy.secure_aggregation": True},
    }.get(family, {})
    if is_async:
        keys |= {"algorithm.schedule": family, "train.concurrency": rng.randint(1, 5)}
        keys["algorithm.max_staleness"] = rng.choice([None, 1])
    if family == "secure":
        extras = {"algorithm.personal": "ditto"}, {"algorithm.correction": "scaffold"}
        keys |= rng.choice([{}, extras[0], extras[1] | {"algorithm.mu": 0}])
    if family == "private":
        keys |= rng.choice([{}, {"privacy.sampling": "fixed"}, {"privacy.mechanism": "blt"}])
    if is_open:
        keys |= {f"compression.{k}": v for k, v in rng.choice([{}, WITH_FILES]).items()}
        keys["algorithm.personal"] = rng.choice(["none", "none", "ditto"])
        keys["selection.name"] = rng.choice(["uniform", "uniform", "oort", "power-of-choice"])
        if keys["selection.name"] == "power-of-choice":
            keys["selection.loss"] = "full"
    return toy.settings(data) | keys | _timing(rng, clock, family)


def _timing(rng, clock, family):
    if clock == "drawn":
        return {"stragglers.share": rng.random()}
    keys = {"stragglers.deadline": rng.choice([None, 0.3, 1])}
    if clock == "measured":
        return keys
    is_even = family == "private"
    keys["fleet.clock"], keys["fleet.devices"] = (
        clock,
        [
            {"step_rate": rng.uniform(5, 30), "jitter": 0.5, "latency": 0.01}
            | {
                "dropout": rng.choice([0, 0.2]),
                "availability": rng.choice([1, 1 if is_even else 0.7]),
            }
            for _ in range(3)
        ],
    )
    if not (is_even or family.startswith("fed")):
        keys["fleet.over_selection"] = rng.choice([0, 0.8])
    if not is_even and rng.random() < 0.2:
        keys["stop.fleet_seconds"] = rng.uniform(2, 6)
    return keys


def expected_weights(run):
    config, kept = record(run)["config"], defaultdict(list)
    algorithm, size = config["algorithm"], config["train"]["clients_per_round"]
    for row in table(run, "ledger"):
        assert bool(int(row["weight"])) == (row["status"] in ("complete", "partial"))
        kept[int(row["round"])] += [row] * bool(int(row["weight"]))
    first = {node["name"]: node["first_round"] for node in record(run)["nodes"]}
    joined = {r["user"].removeprefix("'"): first.get(r["node"], 1) for r in table(run, "users")}
    kernel = stream(0, "model").uniform(-0.5, 0.5, (4, 3)).astype(np.float32)
    models, velocity, controls = [np.r_[kernel.ravel(), np.zeros(3)]], 0, defaultdict(float)
    for number in range(1, record(run)["rounds_done"] + 1):
        total = sum(
            size for user, size in reference.SIZES.items() if joined.get(user, np.inf) <= number
        )
        control = sum(reference.SIZES[u] * c for u, c in controls.items()) / total
        changes = [_change(row, models, config, control, controls) for row in kept[number]]
        weights = [int(row["weight"]) for row in kept[number]]
        assert len(changes) <= size or config["privacy"]["sampling"] == "poisson"
        if config["privacy"]["clip"]:
            step = sum(changes) / size
        elif not changes:
            models.append(models[-1])
            continue
        elif algorithm["aggregate"] == "median":
            step = np.median(changes, axis=0)
        elif algorithm["schedule"] == "synchronous":
            step = np.average(changes, axis=0, weights=weights)
        else:
            step = sum(changes) / size
        velocity = (algorithm["beta1"] or 0) * velocity + step
        models.append(models[-1] + velocity)
    return models[-1]


def _change(row, models, config, control, controls):
    algorithm, user, steps = config["algorithm"], row["user"].removeprefix("'"), row["steps_done"]
    staleness, steps = int(row["staleness"]), int(steps)
    begun, is_scaffold = int(row["round"]) - staleness, algorithm["correction"] == "scaffold"
    solver = {"mu": algorithm["mu"], "repeat": int(row["repeat"])}
    solver["shift"] = control - controls[user] if is_scaffold else 0
    trained = reference.local(models[begun - 1], begun, user, steps, **solver)
    change = trained - models[-1 if algorithm["schedule"] == "fedasync" else begun - 1]
    if is_scaffold:
        controls[user] = controls[user] - control - change / (reference.LR * steps)
    if clip := config["privacy"]["clip"]:
        change = change * min(1, clip / np.linalg.norm(change))
    return change * (algorithm["alpha"] or 1) / np.sqrt(1 + staleness)
