"""Personal models and the two baselines in a report, from numbers written by hand."""

import pytest

import fedpace
from tests.support.handmade import HandmadeStudy

# Each arm's pooled score, and its four users'.
ARMS = {
    "fedavg": (0.6, [0.2, 0.6, 0.7, 0.9]),
    "ditto": (0.7, [0.6, 0.6, 0.7, 0.9]),
    "local": (0.5, [0.4, 0.6, 0.5, 0.5]),
    "central": (0.9, [0.9, 0.9, 0.9, 0.9]),
}


def study(folder, arms=ARMS):
    made = HandmadeStudy(folder)
    for name, (score, scores) in arms.items():
        prefix = "personal" if name in ("ditto", "local") else "test"
        users = {
            f"u{n}": {"test_samples": 1000, "test_accuracy": 0.1, f"{prefix}_accuracy": value}
            for n, value in enumerate(scores)
        }
        columns = {f"{prefix}_accuracy": [score], f"{prefix}_accuracy_p50": [scores[2]]}
        columns[f"{prefix}_loss"] = [1]
        columns |= {"personal_untrained": [1]} if name == "local" else {}
        config = {"algorithm": {"name": name}}
        made.add_arm(
            name, [0.1] * 3, columns=columns | {"test_samples": [4000]}, users=users, config=config
        )
    return fedpace.load(folder)


def test_the_gap_and_who_is_better_off_alone(tmp_path):
    found = study(tmp_path)
    summary = found.summary
    assert summary["test_accuracy"] == pytest.approx([0.6, 0.7, 0.5, 0.9])
    assert summary["gap_closed"] == pytest.approx([0.25, 0.5, None, None])
    assert summary["worse_than_alone"] == [0.25, 0, None, 0]
    assert summary["better_than_alone"] == [0.5, 0.75, None, 1]
    assert summary["worst_tenth"] == pytest.approx([0.2, 0.6, 0.4, 0.9])
    assert summary["global_score"] == pytest.approx([None, 0.1, 0.1, None])
    assert found.verdict.startswith("ditto is more accurate than fedavg.")
    for words in (
        "closed is 50% with ditto and 25% with fedavg",
        "worse than with local training is 0% with ditto and 25% with fedavg",
        "For the median user, no arm is significantly better than fedavg",
        "For the worst 10% of users, ditto and local are significantly better than fedavg",
        "with the global model: 1 user with local",
    ):
        assert words in found.verdict
    assert "gap closed" in found._repr_html_()
    assert all(found.plot(name).axes[0].has_data() for name in found.plots())


def test_where_alone_beats_central_there_is_no_gap(tmp_path):
    found = study(tmp_path, ARMS | {"central": (0.45, [0.45] * 4)})
    assert set(found.summary["gap_closed"]) == {None} and "there is no gap" in found.verdict
