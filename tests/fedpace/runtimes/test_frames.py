import numpy as np
import pytest
from flwr.proto.transport_pb2 import Parameters
from hypothesis import given, settings
from hypothesis import strategies as st

from fedpace.common.protocol.flower_records import to_record
from fedpace.runtimes import frames
from fedpace.runtimes.limits import MESSAGE_LIMIT


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.binary(max_size=20), max_size=5), max_size=4), st.integers(1, 9))
def test_messages_come_whole_out_of_small_frames(messages, frame_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "FRAME_BYTES", frame_bytes)
        sent = [frame for parts in messages for frame in frames.split(parts)]
    assert all(sum(map(len, frame.tensors)) <= frame_bytes for frame in sent)
    stream = iter(sent)
    assert [frames.join(stream) for _ in messages] == messages
    assert frames.join(stream) is None


def frame(remaining, *pieces):
    return Parameters(tensors=pieces, tensor_type=str(remaining))


def test_a_stream_that_ends_in_mid_message_gives_none():
    assert frames.join([frame(2, b"a"), frame(1, b"b")]) is None


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        ([frame(MESSAGE_LIMIT, b"a")], "over the limit of 512 MiB"),
        ([frame(1, b"a"), frame(MESSAGE_LIMIT - 2, b"b", b"c")], "over the limit"),
        ([frame(2, b"a"), frame("", b"b")], "does not continue"),
        ([frame(2, b"a"), frame("", b"bcd")], "does not continue"),
        ([frame(2, b"a"), frame("")], "does not continue"),
        ([frame(-1, b"a")], "malformed"),
        ([frame(1)], "malformed"),
    ],
)
def test_frames_that_do_not_add_up(stream, cause):
    with pytest.raises(frames.FramingError, match=cause):
        frames.join(stream)


@pytest.mark.parametrize(
    "values",
    [np.float32(3), np.zeros((0, 2)), np.arange(6).reshape(2, 3).T, np.ones(9, np.float16)[::2]],
)
def test_flower_reads_our_arrays(values):
    np.testing.assert_array_equal(to_record([values])["0"].numpy(), values, strict=True)
