"""The manual's examples, page by page. tests/support/manual.py says how a page is read."""

import shutil
from pathlib import Path

import click
import pytest

from fedpace.common.errors import InputError
from manual.pages import FOLDER, PAGES
from tests.support.helpers import ROOT, record, table
from tests.support.manual import Reader, blocks, check_parses, is_shown, refreshed

DOCS = ROOT / "docs"
FIRST_STEPS, HOSPITALS = DOCS / "tutorial/first-steps.md", DOCS / "tutorial/hospitals.md"
PREDICTIONS = DOCS / "how-to/predictions.md"
# These have tests of their own below, show the source, or are generated.
LEFT_OUT = {FIRST_STEPS, HOSPITALS, PREDICTIONS}
LEFT_OUT |= {DOCS / "development/index.md", DOCS / "development/architecture.md"}
LEFT_OUT |= {FOLDER / name for name in PAGES}
OTHER_PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(DOCS.rglob("*.md")))
    if page not in LEFT_OUT and blocks(page.read_text(encoding="utf-8"))
]


@pytest.fixture
def follow(processes, tmp_path, monkeypatch):
    """Follow a page in a folder that has the tutorial's files where a checkout has them."""
    shutil.copytree(DOCS / "tutorial", tmp_path / "docs/tutorial")
    monkeypatch.chdir(tmp_path)
    return Reader(processes).follow


@pytest.mark.parametrize("page", OTHER_PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_examples_work_and_print_what_it_shows(follow, page):
    assert "Traceback" not in follow(page)


def test_the_first_steps(follow):
    output = follow(FIRST_STEPS)
    assert "warning" not in output
    random, real = (table(Path("runs", name), "ledger") for name in ("random", "real"))
    assert [row["status"] for row in random].count("dropped") == 20 * 9
    slow = [row for row in real if "slow" in row["node"]]
    assert {row["status"] for row in slow} <= {"partial", "dropped"}
    assert 0 < max(int(row["steps_done"]) for row in slow) <= 5
    assert "95% interval" in output and Path("studies/compare/report.html").exists()


def test_the_hospitals(follow, capsys):
    # The clients run in threads, and print either during the server's command or after it.
    output = follow(HOSPITALS) + "".join(capsys.readouterr())
    assert output.count("ended the run") == 2
    assert "warning" not in output
    assert "in AUC" in output and "class scores 0.500 AUC" in output
    assert all(float(row["test_auc"]) > 0.75 for row in table(Path("studies/hospitals"), "summary"))
    for run, file, samples in (("pooled", "predictions", 340), ("apart", "predictions-apart", 210)):
        dataset = record(Path("runs", run))["dataset"]
        assert dataset["train_samples"] + dataset["test_samples"] == samples
        assert float(table(Path("runs", run), "rounds")[-1]["test_auc"]) > 0.75
        assert [row["prediction"] for row in table(Path(), file)] == ["yes", "no"]


def test_plain_keras_predicts_as_fedpace_does(follow):
    name, probability = follow(PREDICTIONS).splitlines()[-1].split()
    expected = float(table(Path(), "predictions")[0]["probability_yes"])
    assert (name, float(probability)) == ("yes", pytest.approx(expected, 1e-5))


@pytest.mark.parametrize(
    ("shown", "is_current"),
    [
        ("rounds 20\n...\naccuracy   84.2%\nsha 0123456789ab", True),
        ("accuracy 84.5%", True),
        ("acc... 84.2%", True),
        ("accuracy 74.2%", False),
        ("rounds 21", False),
        ("test accuracy 84.2%", False),
        ("accuracy 84.2%\nrounds 20", False),
    ],
)
def test_stale_output_is_noticed(shown, is_current):
    real = "rounds 20\nloss 0.5\naccuracy 84.2%\nsha fedcba987654\n"
    assert is_shown(shown, real) == is_current


def test_recording_keeps_a_pages_choice_of_lines():
    real = "rounds 20\nloss 0.5\ntest accuracy 84.2%\nDone.\n"
    assert (
        refreshed("rounds 3\n...\naccuracy 1%\n", real) == "rounds 20\n...\ntest accuracy 84.2%\n"
    )
    assert refreshed("", real) == real


@pytest.mark.parametrize(
    "line",
    ["run --node 2 -o r", "run algorithm.nu=1 -o r", "study phones prepare.sff=1 -o s"],
)
def test_a_command_that_is_not_run_must_parse(line):
    with pytest.raises((click.UsageError, InputError, AssertionError)):
        check_parses(line.split())
