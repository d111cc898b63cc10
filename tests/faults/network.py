"""The transport in memory, with replies and nodes that go wrong by lot."""

import math
from dataclasses import replace

import numpy as np
from flwr.app import Message, Metadata, RecordDict

from fedpace.client.secure import Keyring
from fedpace.common.protocol.flower_records import reply_with, response_in
from fedpace.common.protocol.handshake import InfoRequest, SetupRequest
from fedpace.common.protocol.messages import Response, RpcFailure
from fedpace.common.protocol.statistics import SchemaRequest
from fedpace.common.protocol.training import TrainResult
from fedpace.runtimes import wire
from tests.support.memory import MemoryTransport

KINDS = "drop", "delay", "repeat", "reorder", "flip", "nonsense", "error", "lose"


class Network(MemoryTransport):
    def __init__(self, nodes, rng, rate, struck):
        """`struck` counts the faults by their kinds."""
        self._rng, self._rate, self._struck = rng, rate, struck
        self._returns, self._echoes = [], []
        super().__init__(nodes, self._spoil)

    def connected(self):
        """Whoever runs the nodes starts a lost or hung one again, with a secret of its own."""
        for moment, number, node in [each for each in self._returns if each[0] <= self.clock.now]:
            self._returns.remove((moment, number, node))
            self.nodes.pop(number, None)
            if all(other.name != node.name for other in self.nodes.values()):
                self.join(replace(node, keys=Keyring(self._rng.randbytes(32))))
        return super().connected()

    def send(self, requests):
        request_ids = super().send(requests)
        for request_id, (number, _) in zip(request_ids, requests, strict=True):
            delivery = self._under_way[request_id]
            if number in self.nodes and self._strikes("drop"):
                self._under_way[request_id] = delivery._replace(arrived=math.inf)
                self._restart(number)
            elif self._strikes("reorder"):
                later = delivery.arrived + self._rng.uniform(0, 0.5)
                self._under_way[request_id] = delivery._replace(arrived=later)
        return request_ids

    def receive(self, request_ids):
        fresh, echoes = super().receive(request_ids), self._echoes
        self._echoes = [delivery for delivery in fresh if self._strikes("repeat")]
        deliveries = fresh + echoes + self._echoes * self._rng.randrange(2)
        return self._rng.sample(deliveries, len(deliveries))

    def _spoil(self, _, node, request, response):
        if self._strikes("delay"):
            self.clock.sleep(self._rng.choice([0.1, 1, 5]))
        is_joining = isinstance(request.content, InfoRequest | SetupRequest | SchemaRequest)
        if not is_joining and self._strikes("error"):
            return RpcFailure("raised", "out of memory")
        is_work = isinstance(response, Response) and isinstance(response.content, TrainResult)
        if is_work and response.arrays and self._strikes("nonsense"):
            response = self._nonsense(response)
        if self._strikes("flip"):
            response = self._over_the_wire(request, response)
        if response is None or self._strikes("lose"):
            (number,) = (number for number, each in self.nodes.items() if each is node)
            self._restart(number)
            self.leave(node.name)
        return response

    def _nonsense(self, response):
        """From a node that is broken, and whose checksum is right."""
        first, *rest = response.arrays
        result = response.content.model_copy(
            update=self._rng.choice([{"steps": 10**6}, {"seconds": -1}, {"loss": math.nan}])
        )
        arrays = [rest, [first.ravel()[1:], *rest], [first.astype(np.float64), *rest]]
        arrays += [[first * np.nan, *rest]] if first.dtype.kind == "f" else []
        spoilt = [replace(response, arrays=each) for each in arrays]
        return self._rng.choice([*spoilt, replace(response, content=result)])

    def _over_the_wire(self, request, response):
        """One bit of its bytes changes on the way. A server that notices hangs up."""
        metadata = Metadata(1, "", 1, 2, "", "", 0, 10**12, "query")
        asked = Message(RecordDict(), metadata=metadata)
        parts = list(map(bytearray, wire.encode(reply_with(response, asked))))
        # By a share of its length, which real times and keys would otherwise make unrepeatable.
        part = parts[int(self._rng.random() * len(parts))]
        part[int(self._rng.random() * len(part))] ^= 1 << self._rng.randrange(8)
        try:
            body = wire.decode(list(map(bytes, parts)))[1]
        except wire.ChecksumError:
            return None
        return response_in(Message(body, metadata=metadata), type(request.content))

    def _restart(self, number):
        moment = self.clock.now + self._rng.choice([0, 0.5, 3, 20])
        self._returns.append((moment, number, self.nodes[number]))

    def _strikes(self, kind):
        strikes = self._rng.random() < self._rate
        self._struck[kind] += strikes
        return strikes
