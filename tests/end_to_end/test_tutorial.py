"""The tutorial's own commands, with real processes for the server and its nodes."""

import shlex
import shutil

import pytest

from tests.support.helpers import ROOT, command, examples, record, table
from tests.support.processes import free_port


def test_the_tutorial(processes, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(ROOT / "docs/tutorial", tmp_path / "tutorial")
    monkeypatch.chdir(folder)
    script = "".join(examples("tutorial/hospitals.md", "sh")).replace("\\\n", "")
    clients, said = [], ""
    for line in script.replace("8080", str(free_port())).splitlines():
        _, *words = shlex.split(line)
        if words[-1] == "&":
            clients.append(processes.fedpace(*words[:-1]))
        else:
            done = command(*words, *["--jobs", 1] * (words[0] == "study"))
            said += done.stdout + done.stderr
    assert ["ended the run" in client.finish() for client in clients] == [True, True]
    assert "warning" not in said + "".join(client.output() for client in clients)

    assert "in AUC" in said and "Always guessing the commonest class scores 0.500 AUC" in said
    assert all(
        float(row["test_auc"]) > 0.75 for row in table(folder / "studies/hospitals", "summary")
    )
    for run, file, samples in (("pooled", "predictions", 340), ("apart", "predictions-apart", 210)):
        dataset = record(folder / "runs" / run)["dataset"]
        assert dataset["train_samples"] + dataset["test_samples"] == samples
        assert float(table(folder / "runs" / run, "rounds")[-1]["test_auc"]) > 0.75
        assert [row["prediction"] for row in table(folder, file)] == ["yes", "no"]

    exec(examples("how-to/predictions.md", "python")[0], {})
    name, chance = capsys.readouterr().out.split()
    first = table(folder, "predictions")[0]
    assert (name, float(chance)) == ("yes", pytest.approx(float(first["probability_yes"]), 1e-5))


@pytest.mark.usefixtures("without_keras")
def test_the_first_steps(processes, tmp_path):
    page, said = "tutorial/first-steps.md", ""
    (tmp_path / "compare.toml").write_text(examples(page, "toml")[0])
    for line in "".join(examples(page, "sh")).replace("\\\n", "").splitlines():
        said = processes.fedpace(*shlex.split(line)[1:], cwd=tmp_path).finish()
        assert "warning" not in said
    drawn, real = (table(tmp_path / "runs" / name, "ledger") for name in ("drawn", "real"))
    assert [row["status"] for row in drawn].count("dropped") == 20 * 9
    slow = [row for row in real if "slow" in row["node"]]
    assert {row["status"] for row in slow} <= {"partial", "dropped"}
    assert 0 < max(int(row["steps_done"]) for row in slow) <= 5
    assert "95% interval" in said and (tmp_path / "studies/compare/report.html").exists()
