"""Arms whose rounds are not comparable, from numbers written by hand."""

import pytest

import fedpace
from tests.support.handmade import HandmadeStudy, write_csv

ASYNCHRONOUS = {"algorithm": {"name": "fedbuff"}}
USERS = {"ann": {"slow": True, "train_samples": 30}, "bob": {"slow": False, "train_samples": 10}}


def study(folder, timed=True, last=1):
    """Waiting scores t / 100 at time t, and not waiting t / 200, over many more rounds."""
    made = HandmadeStudy(folder, last=last, target=0.3)
    for seed in range(2):
        for arm, seconds, rounds, slope, config in (
            ("waits", 20, 3, 1 / 100, {}),
            ("hurries", 8, 20, 1 / 200, ASYNCHRONOUS),
        ):
            scores = [slope * seconds * number for number in range(1, rounds + 1)]
            columns = {"test_accuracy_slow": [score / 2 for score in scores]}
            columns |= {"fleet_seconds": [seconds] * rounds} if timed else {}
            trips = {user: [("complete", 10)] * rounds for user in USERS}
            run = made.add(
                arm, seed, scores, columns=columns, config=config, trips=trips, users=USERS
            )
            row = {
                "node": "n",
                "status": "complete",
                "steps_planned": 10,
                "steps_done": 10,
                "weight": 1,
            }
            write_csv(
                run / "ledger.csv",
                [
                    row
                    | {
                        "round": number,
                        "user": user,
                        "staleness": 3 * bool(config) * (user == "ann"),
                    }
                    for number in range(1, rounds + 1)
                    for user in USERS
                ],
            )
    return fedpace.load(folder)


def test_arms_are_compared_at_equal_time(tmp_path):
    found = study(tmp_path)
    waits, hurries = found.summary
    assert (waits["test_accuracy"], hurries["test_accuracy"]) == pytest.approx((0.6, 0.3))
    assert (hurries["slow_accuracy"], hurries["trips"]) == pytest.approx((0.15, 14))
    assert (hurries["staleness"], hurries["slow_data_share"]) == (1.5, 0.75)
    assert (waits["slow_work_share"], hurries["slow_work_share"]) == pytest.approx((1 / 2, 1 / 3))
    for words in ("waits is more accurate", "after 60 s of fleet time", "33% with hurries"):
        assert words in found.verdict
    assert "rounds_to_target" not in found.differences["measure"]
    assert not any("round" in caption for caption in found.plots().values())
    assert {"staleness", "accuracy-by-trips", "accuracy-by-bytes"} <= found.plots().keys()
    assert "waits ends at that point" in found.verdict
    assert "hurries fails to reach the target accuracy of 30%" in found.verdict
    assert all(found.plot(name).axes[0].has_data() for name in found.plots())
    page = found._repr_html_()
    assert "trips to reach 30%" in page and "rounds to reach 30%" not in page


def test_the_score_is_interpolated_at_the_same_times(tmp_path):
    moment = (60 + 55 + 50) / 3
    assert study(tmp_path, last=3).summary["test_accuracy"] == pytest.approx(
        [moment / 100, moment / 200]
    )


def test_no_arm_is_scored_before_its_first_round_has_ended(tmp_path):
    made = HandmadeStudy(tmp_path, last=3)
    made.add("waits", 0, [0.4, 0.4], columns={"fleet_seconds": [95, 5]})
    made.add("hurries", 0, [0.1, 0.5], columns={"fleet_seconds": [10, 90]}, config=ASYNCHRONOUS)
    assert fedpace.load(tmp_path).summary["test_accuracy"] == pytest.approx([0.4, 0.5])
    made.add("dawdles", 0, [0.9], columns={"fleet_seconds": [101]})
    found = fedpace.load(tmp_path)
    assert found.summary["test_accuracy"][2] is None
    assert (
        "no score for dawdles, whose first round ended later" in found.verdict
        and found.report().exists()
    )


def test_without_a_clock_they_are_compared_at_equal_trips(tmp_path):
    found = study(tmp_path, timed=False)
    assert found.summary["test_accuracy"] == pytest.approx([0.6, 0.12])
    assert "after 6 trips (time cannot be used, as no devices were timed" in found.verdict
    assert "waits reaches the target accuracy of 30% in 4 trips" in found.verdict
