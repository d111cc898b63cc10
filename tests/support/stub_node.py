"""A node without data or model, as a script. Each request says how long it takes to answer."""

import ctypes
import sys
import time

import fedpace  # noqa: F401  First, since it turns off Flower's telemetry.

# isort: split
import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from fedpace.common.protocol.flower_records import to_record
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.grpc_node import GrpcNode


def request(node, down=0, up=0, work=0, native_work=0):
    """Return a message of `down` bytes that asks for `up` bytes after some seconds of work."""
    instructions = ConfigRecord({"up": str(up), "work": str(work), "native_work": str(native_work)})
    return Message(
        RecordDict({"instructions": instructions, "payload": _payload(down)}), node, "query"
    )


def respond(message, _):
    """Sleep for as long as a request says, and return the bytes that it asks for."""
    instructions = {key: int(text) for key, text in message.content["instructions"].items()}
    time.sleep(instructions["work"])
    # No other Python thread runs during this call.
    ctypes.PyDLL(None).sleep(instructions["native_work"])
    return Message(RecordDict({"payload": _payload(instructions["up"])}), reply_to=message)


def _payload(size):
    return to_record([np.zeros(size, np.uint8)])


if __name__ == "__main__":
    GrpcNode(respond, sys.argv[1], Credentials()).serve(wait=600)
