"""From a study file to its runs, without training."""

import pytest

from fedpace.common.errors import InputError
from fedpace.runs.starts import InitialWeights
from fedpace.runs.worker_pool import WorkerPool
from fedpace.studies import overrides
from fedpace.studies.design import Design
from fedpace.studies.plan import Plan
from tests.support.helpers import command

STUDY = """
rounds = 2
eval.validation = 0.1

[study]
seeds = 2

[grid]
stragglers.share = [0.0, 0.5]

[arms.FedAvg]

[arms.FedProx]
algorithm.name = "fedprox"
algorithm.mu = [0.1, 1.0]
"""


@pytest.fixture
def plan(tmp_path):
    def make(text=STUDY, *words):
        (file := tmp_path / "study.toml").write_bytes(text.encode())
        return Plan(
            Design.read(file),
            overrides.from_words(words),
            tmp_path / "out",
            InitialWeights(WorkerPool(1)),
        )

    return make


def cells(plan):
    configs = plan.configs.values()
    return sorted((c.seed, c.stragglers.share, c.algorithm.name, c.algorithm.mu) for c in configs)


def test_every_scenario_arm_swept_value_and_seed_is_a_run(plan):
    arms = [("fedavg", 0), ("fedprox", 0.1), ("fedprox", 1)]
    expected = [(seed, share, *arm) for seed in (0, 1) for share in (0, 0.5) for arm in arms]
    assert cells(plan()) == expected


def test_the_command_line_narrows_a_sweep_and_leaves_fedavg_without_mu(plan):
    narrowed = plan(STUDY, "algorithm.mu=0.3", "stragglers.share=0.9", "study.seeds=1")
    assert cells(narrowed) == [(0, 0.9, "fedavg", 0), (0, 0.9, "fedprox", 0.3)]


def test_a_grid_over_algorithms_makes_arms_and_any_other_key_scenarios(plan):
    runs = plan('[grid]\nalgorithm.name = ["fedavg", "fedprox"]\ntrain.epochs = [1, 2]').record.runs
    assert len({run.arm for run in runs}) == 2
    assert {tuple(run.scenario.items()) for run in runs} == {
        (("train.epochs", 1),),
        (("train.epochs", 2),),
    }


def test_a_file_as_windows_saves_it_plans_the_same_runs(plan):
    assert list(plan("\ufeff" + STUDY.replace("\n", "\r\n")).configs) == list(plan().configs)


def test_a_run_keeps_its_folder_however_its_settings_are_spelt(plan):
    rewritten = STUDY.replace("[0.1, 1.0]", "[1, 1e-1]").replace("rounds", "train.lr = 0.1\nrounds")
    assert set(plan(rewritten).configs) == set(plan().configs)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("algorithm.mu", "algorithm.muu", "algorithm.mu"),
        ("[0.1, 1.0]", "[0.1, -1.0]", "algorithm.mu"),
        ("[0.1, 1.0]", "[]", "no values"),
        ("[0.0, 0.5]", "[0.0, 5]", "stragglers.share"),
        ("rounds = 2", "rounds = [2, 3]", "put it in \\[grid\\]"),
        ("eval.validation = 0.1", "", "Set eval.validation"),
        ("seeds = 2", "seed = 2", "study.seeds"),
        ("seeds = 2", "seeds = [1, 1]", "different seeds"),
        ("seeds = 2", "seeds = 99999", "more than 100,000 runs"),
        ("seeds = 2", 'baseline = "FedAgv"', "FedAvg"),
        ("[grid]", "[grid]\nseed = [1, 2]", "Use study.seeds"),
        ("[grid]", "[grid]\nstragglers.deadline = [1.0]", "deadline"),
        ("[grid]", "[grid]\nprepare.mix = [0, 1]", "prepare.source"),
        ("[grid]", '[prepare]\nsource = "synthetic"\nmixx = 1\n[grid]', "mix"),
        ("[grid]", "[grid", "line 8"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(plan, tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        plan(STUDY.replace(old, new))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("wpi-femnist", 3 * 2 * 2 * (3 + 5)),
        ("wpi-celeba", 3 * 2 * 2 * (1 + 5) * 3),
        # Without stragglers, its four arms are two pairs of equals.
        ("fedprox-paper", 2 * (2 + 4 + 4) * 10),
        ("fleet", (17 * 3 + 1) * 3),
        ("phones", 6 * 3),
        ("phones-long", 2 * 10),
        ("adaptive-paper", 5),
        ("privacy", (1 + 2 * 3) * 3),
        ("deadlines", 5 * 5),
        # A list of widths is one value, and no sweep.
        ("submodels", 5 * 3),
        ("text", 3 * 3),
        ("personal", 6 * 3 * 3),
    ],
)
def test_a_dry_run_lists_a_shipped_study(name, runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for source in ("celeba", "mnist", "en-US.jsonl"):
        (tmp_path / source).mkdir()
        (tmp_path / source / "unread").touch()
    listed = command("study", name, "-o", "out", "--dry-run").stdout
    assert len({line.split()[-1] for line in listed.splitlines() if "missing" in line}) == runs
    assert f"{runs} of {runs} runs to do" in listed
    assert not (tmp_path / "out").exists()


def test_a_shipped_study_leaves_out_a_dataset_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "study", "fedprox-paper", "-o", "out", "--dry-run"
    listed = " ".join(command(*arguments).stdout.split())
    assert "100 of 100 runs to do" in listed and "It needs MNIST's four idx files" in listed
    asked = command(*arguments, "dataset=mnist", code=2).stderr
    assert "datasets.mnist.prepare.source=FOLDER" in asked
    assert "needs CelebA's" in command("study", "wpi-celeba", "-o", "out", code=2).stderr


def test_a_dataset_on_the_command_line_takes_the_place_of_the_files_source(plan, toy_data):
    sourced = 'prepare = { source = "femnist", s = "niid" }\nstudy.seeds = 1\n'
    (config,) = plan(sourced, f"data.path={toy_data}").configs.values()
    assert config.data.path == str(toy_data)
    with pytest.raises(InputError, match="both name the data"):
        plan(sourced, f"data.path={toy_data}", "prepare.source=synthetic")
    with pytest.raises(InputError, match="no data to prepare"):
        plan(sourced, f"data.path={toy_data}", "prepare.s=iid")


def test_a_target_goes_with_the_source_that_it_was_set_for(plan, toy_data):
    def targets(text, *words):
        made = plan(f"study.target = 0.75\n{text}", f"data.path={toy_data}", *words)
        return {run.target for run in made.record.runs}, made.left_out

    sourced = 'prepare.source = "femnist"'
    found, (message,) = targets(sourced)
    assert found == {None} and "target of 0.75" in message
    assert targets(sourced, "study.target=0.5") == ({0.5}, [])
    assert targets("") == ({0.75}, [])


def test_a_sweep_needs_a_sample_to_be_held_out(tmp_path, toy_data):
    (file := tmp_path / "study.toml").write_text(STUDY)
    words = "study", file, "-o", tmp_path / "out", f"data.path={toy_data}", "eval.validation=0.001"
    assert "holds out no sample" in command(*words, code=2).stderr
    assert "4 of 4 runs" in command(*words, "arms=FedAvg", "--dry-run").stdout


def test_a_seed_cannot_both_tune_and_be_reported(plan):
    with pytest.raises(InputError, match="seed 1 is among both"):
        plan(STUDY, "study.seeds=0,1", "study.tuning_seeds=1,2")


EQUALS = """
study.seeds = 1
grid.stragglers.share = [0.0, 0.5]
arms.FedAvg = {}
arms.keeping.algorithm = { name = "fedprox", mu = 0 }
arms.dropping.algorithm = { name = "fedprox", mu = 0, partial_work = "drop" }
arms.FedProx.algorithm.name = "fedprox"
"""


def test_equal_arms_share_a_run_and_keep_their_settings(plan):
    made = plan(EQUALS)
    assert cells(made) == [
        (0, 0, "fedavg", 0),
        (0, 0, "fedprox", 0.01),
        (0, 0.5, "fedavg", 0),
        (0, 0.5, "fedprox", 0),
        (0, 0.5, "fedprox", 0.01),
    ]
    calm, straggling = made.record.runs[:4], made.record.runs[4:]
    assert [run.folder == calm[0].folder for run in calm] == [True, True, True, False]
    assert [run.folder == straggling[0].folder for run in straggling] == [True, False, True, False]
    assert calm[1].own_settings == {"algorithm.name": "fedprox", "algorithm.partial_work": "keep"}


def test_runs_are_new_after_an_imported_module_or_the_arithmetic_changes(
    plan, tmp_path, monkeypatch
):
    (tmp_path / "parts").mkdir()
    (tmp_path / "model.py").write_text("import numpy\ndef build(shape, n):\n    import blocks\n")
    (tmp_path / "blocks.py").write_text("from parts import sizes")

    def folders(width):
        (tmp_path / "parts/sizes.py").write_text(f"WIDTH = {width}")
        return set(plan('model.name = "model.py:build"').configs)

    first = folders(8)
    (tmp_path / "unused.py").write_text("WIDTH = 1")
    assert first == folders(8) and not first & folders(9)
    monkeypatch.setattr("fedpace.studies.plan.NUMERICS_VERSION", 99)
    assert not first & folders(8)
