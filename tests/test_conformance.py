"""Every built-in part passes the checks that users can run on their own, and bad parts fail."""

import pytest

import fedpace
from fedpace.common.config.algorithm import PRESETS
from fedpace.common.config.sections import METHODS, SELECTORS
from fedpace.common.errors import InputError, RunError
from fedpace.conformance import check_settings
from tests.support import memory, toy
from tests.support.helpers import command, examples

# FedBN needs Keras, and is FedPer with other layers. FedSGD and `central` bring their own settings.
PARTS = [{"algorithm.name": name} for name in PRESETS if name not in ("fedbn", "fedsgd", "central")]
PARTS += [{"selection.name": name} for name in SELECTORS if name != "uniform"]
PARTS += [{"compression.method": name} for name in METHODS if name != "none"]
PARTS += [
    {"algorithm.name": "fedsgd", "train.steps": 1},
    {"algorithm.name": "central", "algorithm.partial_work": "drop"},
    {"algorithm.name": "fedasync", "algorithm.schedule": "fedasync"},
    {"algorithm.mu_rule": "adaptive", "algorithm.server_lr": 0.5},
    {"algorithm.aggregate": "median"},
    {"algorithm.aggregate": "trimmed_mean"},
    {"algorithm.aggregate": "krum", "faults.share": 0.4},
    {"stragglers.deadline": "auto"},
    {"compression.method": "topk", "compression.error_feedback": True},
    {"privacy.clip": 0.1, "privacy.noise_multiplier": 1, "privacy.noise": "seeded"},
]
SEEDED = {"privacy.noise_multiplier": 1, "privacy.noise": "seeded"}
PARTS += [
    SEEDED | {"privacy.clip": "auto", "privacy.sampling": "fixed"},
    SEEDED | {"privacy.clip": "auto", "privacy.mechanism": "blt", "train.clients_per_round": 2},
    {"privacy.clip": 1, "privacy.unit": "sample", "privacy.epsilon": 8, "privacy.noise": "seeded"},
]


def checked(data, settings):
    small = {"data.path": str(data), "train.clients_per_round": 3}
    return list(check_settings(small | settings, memory.finish))


@pytest.mark.parametrize("settings", PARTS, ids=lambda s: "-".join(map(str, s.values())))
def test_a_built_in_part_conforms(toy_data, settings):
    lines = checked(toy_data, settings)
    assert len(lines) == 3 and any(line.startswith("Passed") for line in lines)


HEAD = "import random, time\nimport fedpace\n\nclass Bad(fedpace.{}):\n    {}\n"


@pytest.mark.parametrize(
    ("base", "body", "cause"),
    [
        ("AlgorithmPart", "def step(self, d): return d * random.random()", "two runs of one seed"),
        (
            "AlgorithmPart",
            "def step(self, d): self.v = d + getattr(self, 'v', 0); return self.v",
            "resumes after round 3 differs from round 4",
        ),
        (
            "ClientPart",
            "def after_training(self, t, _): self.n = getattr(self, 'n', 0) + 1; t.delta /= self.n",
            "resumes after round 3 differs from round 4",
        ),
        ("Selector", "def select(self, c, n): return random.sample(c, n)", "two runs of one seed"),
    ],
)
def test_a_part_that_would_not_resume_or_repeat_fails(toy_data, tmp_path, base, body, cause):
    (file := tmp_path / "bad.py").write_text(HEAD.format(base, body))
    key = {
        "AlgorithmPart": "algorithm.name",
        "ClientPart": "train.part",
        "Selector": "selection.name",
    }
    with pytest.raises(RunError, match=cause):
        checked(toy_data, {key[base]: f"{file}:Bad"})


def test_the_manuals_client_part_passes_on_keras(toy_data, tmp_path):
    (file := tmp_path / "part.py").write_text(examples("how-to/client-parts.md", "python")[0])
    said = command("check", f"{file}:SignFeedback", *toy.words(toy_data, rounds=4)).stdout
    assert said.count("Passed") == 3


def test_a_mistake_is_no_refusal_to_pass_over(feddyn, tmp_path):
    with pytest.raises(InputError, match=r"Did you mean train\.lr"):
        fedpace.check_part(feddyn, {"lr": 1})
    with pytest.raises(InputError, match=r"Give the text file\.py:Class"):
        fedpace.check_part(fedpace.ClientPart)
    with pytest.raises(InputError, match="no class Other that derives"):
        fedpace.check_part(feddyn.replace(":FedDyn", ":Other"))
