import numpy as np
import pytest
from flwr.common.serde import recorddict_to_proto

from fedpace.common.config import Compression
from fedpace.common.protocol import compression
from fedpace.common.protocol.flower_records import pack, to_record
from fedpace.common.protocol.training import TrainResult
from tests.support.helpers import on_both_engines, table
from tests.support.reference import assert_reached, changes, cohorts, mean


def eight_bits(delta):
    scale = np.abs(delta).max() / 127
    return np.round(delta / scale) * scale


@pytest.mark.parametrize(
    ("settings", "squeeze", "size"),
    [
        ({"compression__method": "float16"}, lambda d: d.astype(np.float16).astype(float), 30),
        ({"compression__method": "int8"}, eight_bits, 15 + 4),
        (
            {"compression__method": "topk", "compression__share": 0.2},
            lambda d: d * (np.abs(d) >= np.sort(np.abs(d))[-3]),
            3 * 8,
        ),
    ],
)
def test_against_numpy(uneven, start, settings, squeeze, size):
    run, w = uneven(rounds=2, **settings), start
    for number, cohort in cohorts(run):
        w = w + mean({user: squeeze(d) for user, d in changes(w, number, cohort).items()})
    assert_reached(run, w)
    assert {int(row["bytes_up"]) for row in table(run, "rounds")} == {4 * size}


@pytest.mark.parametrize(("method", "each"), [("float16", 2), ("int8", 1.004), ("topk", 0.8)])
def test_the_message_itself_is_that_small(method, each):
    change = np.random.default_rng(0).standard_normal(10**6, np.float32)
    arrays = compression.encode(change, Compression(method=method))
    content = pack(TrainResult(steps=1, loss=1, seconds=1), arrays=to_record(arrays))
    assert recorddict_to_proto(content).ByteSize() == pytest.approx(each * 10**6, abs=1000)


@pytest.mark.parametrize("method", ["float16", "int8", "topk"])
def test_zeros_stay_zeros_and_nan_shows(method):
    setting, change = Compression(method=method), np.zeros(3000, np.float32)
    assert not compression.decode(compression.encode(change, setting), 3000, setting).any()
    change[2500] = np.nan
    assert np.isnan(compression.decode(compression.encode(change, setting), 3000, setting)[2500])


@on_both_engines
def test_error_feedback_sends_later_what_top_k_left_out(uneven, start):
    keys = {"compression__method": "topk", "compression__share": 0.2}
    run, w, left = uneven(compression__error_feedback=True, **keys), start, {}
    for number, cohort in cohorts(run):
        sent = {}
        for user, change in changes(w, number, cohort).items():
            owed = change + left.get(user, 0)
            sent[user] = owed * (np.abs(owed) >= np.sort(np.abs(owed))[-3])
            left[user] = owed - sent[user]
        w = w + mean(sent)
    assert_reached(run, w)
    assert {row["bytes_up"] for row in table(run, "rounds")} == {str(4 * 3 * 8)}
