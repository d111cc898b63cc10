import numpy as np
import pytest
from flwr.app import Array, Error, Message, Metadata, RecordDict

from fedpace.common.protocol.flower_records import pack, response_in, to_record
from fedpace.common.protocol.messages import MALFORMED, RpcFailure
from fedpace.common.protocol.training import TrainRequest, TrainResult

RESULT = TrainResult(steps=1, loss=2, seconds=3)


def read(body):
    metadata = Metadata(1, "", 1, 2, "", "", 0, 10**9, "train")
    return response_in(Message(body, metadata=metadata), TrainRequest)


def test_more_than_ten_arrays_keep_their_order_shapes_and_values():
    arrays = [np.asfortranarray(np.arange(2.0 * n).reshape(2, n)) for n in range(12)]
    answer = read(pack(RESULT, arrays=to_record([*arrays, np.float32(7)])))
    assert answer.content == RESULT
    assert [a.tolist() for a in answer.arrays] == [*(a.tolist() for a in arrays), 7]


@pytest.mark.parametrize(
    "array",
    [
        Array("object", (3,), "numpy.ndarray", b"\x80" * 34),
        Array("float32", (3,), "numpy.ndarray", b""),
        Array("no type", (3,), "numpy.ndarray", bytes(22)),
    ],
)
def test_an_array_that_is_pickled_or_short_is_malformed(array):
    content = pack(RESULT, arrays=to_record([np.zeros(3)]))
    content["arrays"]["1"] = array
    assert read(content) == MALFORMED


def test_an_empty_reply_and_errors():
    assert read(RecordDict()) == MALFORMED
    assert read(Error(2, "out of \x1b[31m\nmemory")) == RpcFailure("raised", "out of [31m memory")
    assert read(Error(5, "cut off")) == RpcFailure("gone", "cut off")
