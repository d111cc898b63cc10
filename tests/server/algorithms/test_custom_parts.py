"""Custom server parts and selectors at the edges of what they may do."""

import pytest

from fedpace.common.errors import InputError, RunError
from fedpace.server.storage.run_folder import RunFolder
from tests.support import memory, toy
from tests.support.helpers import record, table

SECURE = {"privacy__secure_aggregation": True}
PROBES = [
    "def mu(self, mu): return self.state.get('mu', 0.0)",
    "def probes(self): return sorted(self.sizes)",
    "def observe(self, loss): self.state['mu'] = loss / 10",
]


@pytest.fixture
def part(tmp_path):
    def write(*lines, base="AlgorithmPart"):
        body = "\n    ".join(lines)
        (file := tmp_path / "own.py").write_text(
            f"import fedpace\n\nclass Own(fedpace.{base}):\n    {body}\n"
        )
        return f"{file}:Own"

    return write


@pytest.mark.parametrize(
    ("lines", "base", "keys", "cause"),
    [
        (PROBES, "AlgorithmPart", SECURE, "with its `probes`, needs each user's own loss"),
        (PROBES[2:], "AlgorithmPart", {}, "only for the users that `probes` returns"),
        (["def step(self, d): pass"], "AlgorithmPart", {}, "15 values, and gave None"),
        (["def after_training(self, t, s): pass"], "ClientPart", {}, "so set train.part to it"),
    ],
)
def test_mistakes_and_conflicts_are_named(quick, toy_data, part, lines, base, keys, cause):
    with pytest.raises((InputError, RunError), match=cause):
        quick(toy.settings(toy_data, algorithm__name=part(*lines, base=base), **keys))


def test_a_mistyped_class_gets_the_nearest_name(quick, toy_data, part):
    with pytest.raises(InputError, match="Did you mean Own"):
        quick(toy.settings(toy_data, algorithm__name=part(*PROBES).replace(":Own", ":own")))


def test_a_part_that_fails_in_round_1_is_mended_and_resumed(quick, toy_data, part, tmp_path):
    keys = {"algorithm__name": part("def step(self, d): pass"), "algorithm__options__rate": 0.5}
    settings = toy.settings(toy_data, **keys)
    part("def step(self, d): d * self.options['rate']")
    with pytest.raises(RunError, match="fedpace resume"):
        memory.start(tmp_path / "run", settings)
    part("def step(self, d): return d * self.options['rate']")
    mended = memory.finish(RunFolder(tmp_path / "run"))
    halved = quick(toy.settings(toy_data, algorithm__server_lr=0.5))
    assert record(mended)["model_sha256"] == record(halved)["model_sha256"]


def test_a_replay_observes_no_loss_where_the_live_run_got_none(quick, toy_data, part):
    keys = {"algorithm__schedule": "fedbuff", "train__clients_per_round": 2, "train__steps": 4}
    settings = toy.settings(toy_data, algorithm__name=part(*PROBES), rounds=2, **keys)
    run = quick(settings, memory.devices(toy_data, 100, 1))
    assert not any(row.get("panel_loss") for row in table(run, "rounds"))
    assert memory.replays_exactly(run)


def test_a_repeated_call_of_select_keeps_its_turn(quick, toy_data, part):
    select = "def select(self, c, n): u = c[self.turn % len(c)]; self.losses([u]); return [u]"
    keys = {"algorithm__name": "fedbuff", "train__clients_per_round": 2, "train__concurrency": 1}
    settings = toy.settings(toy_data, selection__name=part(select, base="Selector"), **keys)
    run = quick(settings, memory.devices(toy_data, 100, 100))
    assert {row["polled"] for row in table(run, "rounds")} == {"2"}


def test_a_cohort_too_small_for_a_secure_sum_is_reported(quick, toy_data, part):
    name = part("needs = set()", "def select(self, c, n): return c[:1]", base="Selector")
    run = quick(toy.settings(toy_data, selection__name=name, **SECURE))
    assert any("fewer than 2 users were selected" in note for note in record(run)["notes"])
