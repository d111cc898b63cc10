"""A node without data or model, as a script. It idles and answers as each message tells it to."""

import ctypes
import sys
import time

import fedpace  # noqa: F401  First, since it turns off Flower's calls home.

# isort: split
import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict

from fedpace.common.protocol.flower_records import to_record
from fedpace.runtimes.credentials import Credentials
from fedpace.runtimes.grpc_node import GrpcNode


def errand(node, down=0, up=0, work=0, native_work=0):
    """It has `down` bytes and asks for `up`, after some seconds of either kind of work."""
    orders = ConfigRecord({"up": str(up), "work": str(work), "native_work": str(native_work)})
    return Message(RecordDict({"orders": orders, "load": _load(down)}), node, "query")


def obey(message, _):
    orders = {key: int(text) for key, text in message.content["orders"].items()}
    time.sleep(orders["work"])
    # No other Python thread runs during this call.
    ctypes.PyDLL(None).sleep(orders["native_work"])
    return Message(RecordDict({"load": _load(orders["up"])}), reply_to=message)


def _load(size):
    return to_record([np.zeros(size, np.uint8)])


if __name__ == "__main__":
    GrpcNode(obey, sys.argv[1], Credentials()).serve(wait=600)
