"""Which node serves each shard now, and sending requests to shards."""

import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fedpace.common.config import Config
from fedpace.common.console import WarningLog, err
from fedpace.common.errors import RunError
from fedpace.common.model.submodel import Slice
from fedpace.common.protocol.handshake import DataTag, NodeInfo
from fedpace.common.protocol.messages import Request
from fedpace.server.nodes.dispatcher import Call, Dispatcher, Reply
from fedpace.server.nodes.handshake import NewNode, NewNodes, NodeSetup, setup_in, setup_request
from fedpace.server.nodes.transport import POLL_SECONDS
from fedpace.server.population import Population, Shard
from fedpace.server.storage.arrays import SpilledArrays
from fedpace.server.trips import Failure

T = TypeVar("T")


class NodeRequest(NamedTuple):
    """A request for whichever node serves a shard."""

    shard: Shard
    request: Request
    timeout: float
    correction: SpilledArrays | None = None
    """The request's correction, where a whole cohort's are worked out before any is sent."""
    part: Slice | None = None
    """The part of the request's model to send, which is taken only then, to save memory."""

    def build(self) -> Request:
        """Return the whole request. It may be called only once."""
        request = self.request
        if self.correction is not None:
            request = replace(request, correction=self.correction.take()[0])
        if not self.part:
            return request
        if request.correction is not None:
            request = replace(request, correction=self.part.extract_vector(request.correction))
        return replace(request, weights=self.part.extract(request.weights))


Query = Generator[list[NodeRequest], list[Reply], T]
"""A computation that needs nodes. It yields requests and is sent their replies, in the same order,
so one function serves both a server that waits for it and one that does not."""


class _Joining(NamedTuple):
    node: int
    info: NodeInfo
    shard: Shard


class NodeRegistry:
    """The run's nodes. A node that arrives in mid-run is set up for a vacant shard while the
    rounds go on."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        new_nodes: NewNodes,
        config: Config,
        population: Population,
        node_of: dict[Shard, int],
        warnings: WarningLog,
    ) -> None:
        self.dispatcher, self._new_nodes, self._warnings = dispatcher, new_nodes, warnings
        self._config, self._population, self._node_of = config, population, node_of
        self._joining: dict[int, _Joining] = {}
        self._sum_keys = {shard: shard.info.sum_key for shard in node_of}
        self._busy: set[int] = set()
        self._queries: list[BackgroundQuery[Any]] = []

    def absence(self, shard: Shard) -> Failure | None:
        """Return why a shard's users cannot be asked now. Not waiting for it keeps rounds quick."""
        if shard not in self._node_of:
            return Failure("lost", "the node is not connected")
        if self._node_of[shard] in self._busy:
            return Failure("late", "the node is busy with an earlier round")
        return None

    def node_of(self, shard: Shard) -> int:
        """Return the node that serves a shard, which must not be absent."""
        return self._node_of[shard]

    def sum_key(self, shard: Shard) -> bytes:
        """Return the public key for sums of the node that last served a shard."""
        return self._sum_keys[shard]

    def exchange(self, requests: Sequence[NodeRequest]) -> Iterator[Reply]:
        """Send requests to shards that are not absent. Yield the replies as they come, each with
        its request's index as its id."""
        ids = self.dispatcher.submit(
            self._call(each, self._window(each.shard)) for each in requests
        )
        return (reply._replace(id=reply.id - ids[0]) for reply in self.dispatcher.as_completed(ids))

    def submit(self, requests: Sequence[NodeRequest]) -> list[int]:
        """Send requests without waiting, and return the ids of their replies in the dispatcher.
        Each worker gets several, so that it has work while the server steps."""
        return self.dispatcher.submit(self._call(r, 3 * r.shard.info.workers) for r in requests)

    def start(self, query: Query[T]) -> "BackgroundQuery[T]":
        """Start a query that advances whenever the server polls."""
        self._queries.append(started := BackgroundQuery(query, self))
        return started

    def run(self, query: Query[T], replies: list[Reply] | None = None) -> T:
        """Wait for a query's result. Give the `replies` to any requests that it has yielded."""
        started = BackgroundQuery(query, self, replies)
        while not started.advance():
            self.poll()
        return started.result

    def poll(self) -> None:
        """Wait a moment or until a reply comes, and advance the queries."""
        self.dispatcher.poll()
        self._queries = [query for query in self._queries if not query.advance()]

    def drain(self) -> None:
        """Cancel the run's requests and wait until its nodes are idle, so that each hears that the
        run has ended. A node that is still joining is not waited for."""
        self._queries = []
        self.dispatcher.drain(sparing=self._joining.keys() | self._new_nodes.asked.keys())

    def any_connected(self) -> bool:
        """Return whether any shard's node is connected."""
        return not self.dispatcher.connected().isdisjoint(self._node_of.values())

    def wait_for_any(self) -> None:
        """Refresh, and wait only if no node at all can work."""
        wait = self._config.nodes.wait
        give_up = time.monotonic() + wait
        self.refresh()
        while all(map(self.absence, self._population.shards)):
            if time.monotonic() > give_up and not self._joining:
                raise RunError(
                    f"Every node is gone, and none came back within {wait:g} s. Start them again, "
                    "or raise nodes.wait."
                )
            time.sleep(POLL_SECONDS)
            self.refresh()

    def refresh(self) -> None:
        """Notice which nodes have left, which have come, and which are still busy."""
        # This comes first, or a node that leaves meanwhile would seem to be there and free.
        if self.dispatcher.busy_nodes or self._new_nodes.asked or self._joining:
            self.dispatcher.poll()
        self._busy, connected = self.dispatcher.busy_nodes, self.dispatcher.connected()
        for shard in [shard for shard, node in self._node_of.items() if node not in connected]:
            del self._node_of[shard]
            self._warnings.add(f"The node {shard.name} left. Its users are lost until it returns.")
        self._new_nodes.ask(connected)
        self._warnings.add(*self._new_nodes.collect())
        for call_id, joining in list(self._joining.items()):
            if joining.node not in connected:
                self.dispatcher.cancel([call_id])
                del self._joining[call_id]
            elif reply := self.dispatcher.replies.pop(call_id, None):
                self._admit(self._joining.pop(call_id), reply)
        for node, new in list(self._new_nodes.waiting.items()):
            self._offer(node, new)

    def _call(self, request: NodeRequest, window: int) -> Call:
        return Call(self._node_of[request.shard], request.build, request.timeout, window)

    def _window(self, shard: Shard) -> int:
        """Return how many requests a node may hold: one for each worker and a spare, so that no
        worker waits. A node in this process holds as many for each lane."""
        return (shard.info.workers + 1) * (1 if shard.info.is_device else self._population.lanes)

    def _offer(self, node: int, new: NewNode) -> None:
        taken = self._node_of.keys() | {joining.shard for joining in self._joining.values()}
        fitting = [
            shard
            for shard in self._population.shards
            if shard not in taken
            and (shard.held, shard.info.data_schema) == (new.users, new.info.data_schema)
        ]
        if not fitting:
            # It keeps waiting, since after a network cut its old connection may still be up.
            self._warnings.add(
                f"The node {new.info.name} waits, as no shard of its data is vacant."
            )
            return
        shard = min(
            fitting,
            key=lambda s: (
                s.info.name != new.info.name,
                s.info.width != new.info.width,
                s.info.step_rate != new.info.step_rate,
            ),
        )
        call = Call(node, lambda: self._setup_request(shard), self._config.nodes.timeout)
        self._joining[self.dispatcher.submit([call])[0]] = _Joining(node, new.info, shard)
        del self._new_nodes.waiting[node]

    def _setup_request(self, shard: Shard) -> Request:
        population, frozen = self._population, self._population.model.frozen.arrays
        return setup_request(
            self._config,
            population.spec,
            population.schema,
            frozen,
            population.lanes,
            population.widths,
            shard.assigned,
            labels=False,
        )

    def _admit(self, joining: _Joining, reply: Reply) -> None:
        node, info, shard = joining
        setup = setup_in(reply.body, self._setup_request(shard), info)
        known = (column[self._population.served_by(shard)] for column in self._population.stats)
        if not isinstance(setup, NodeSetup):
            reason = setup or "It gave no answer."
        elif (info.keeps_state, info.sends_digests) != (
            shard.info.keeps_state,
            shard.info.sends_digests,
        ):
            reason = "It is another kind of node."
        elif (info.width or 1) < (shard.info.width or 1):
            reason = f"Its --width is less than {shard.info.width or 1:g}."
        elif not all(map(np.array_equal, setup.stats, known)) or _differ(
            setup.response.tag, shard.setup.tag
        ):
            reason = "Its data has changed."
        elif setup.response.engine != shard.setup.engine:
            reason = (
                f"It trains with {setup.response.engine}, and the run with {shard.setup.engine}."
            )
        else:
            if setup.response.numerics_digest != shard.setup.numerics_digest:
                self._warnings.add(
                    f"The node {info.name} came back with other numerics, so replay will not be "
                    "exact."
                )
            if setup.response.tag != shard.setup.tag:
                self._warnings.add(
                    f"The node {info.name} lacks the key of {shard.name}, so only its users' ids "
                    "and sizes could be checked against that node's."
                )
            self._sum_keys[shard] = info.sum_key
            err.print(f"The node {info.name} serves the users of {shard.name} again.")
            self._node_of[shard] = node
            return
        self._warnings.add(f"The node {info.name} cannot serve the users of {shard.name}. {reason}")
        self._new_nodes.retry(node)


def _differ(now: DataTag | None, then: DataTag | None) -> bool:
    return bool(now and then and now.scope == then.scope and now.value != then.value)


class BackgroundQuery(Generic[T]):
    """A query under way. It has a `result` once `advance` has returned True."""

    result: T

    def __init__(
        self, query: Query[T], nodes: NodeRegistry, replies: list[Reply] | None = None
    ) -> None:
        self._query, self._nodes = query, nodes
        self._ids: list[int] | None = None
        self._send(replies)

    def advance(self) -> bool:
        """Give the query any complete set of replies, and return whether it has finished."""
        replies = self._nodes.dispatcher.replies
        while self._ids is not None and all(call_id in replies for call_id in self._ids):
            self._send(list(map(replies.pop, self._ids)))
        return self._ids is None

    def _send(self, replies: Any) -> None:
        try:
            self._ids = self._nodes.submit(self._query.send(replies))
        except StopIteration as stop:
            self._ids, self.result = None, stop.value
