"""Sending requests to nodes, with a queue and a timeout for each node."""

import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Set
from typing import NamedTuple

from fedpace.common.protocol.messages import TIMED_OUT, Request, Response, RpcFailure
from fedpace.server.nodes.monitor import Monitor
from fedpace.server.nodes.transport import POLL_SECONDS, Certifying, Transport, Uncertified

STATUS_SECONDS = 0.5


class Call(NamedTuple):
    """A request for one node."""

    node: int
    build: Callable[[], Request]
    """Completes the request as it is sent, so a cohort's corrections are never all in memory."""
    timeout: float
    """The seconds that it may take, from when the node has finished its earlier requests."""
    window: int = 1
    """It is sent once the node holds fewer requests than this."""


class Reply(NamedTuple):
    """The end of a call."""

    id: int
    body: Response | RpcFailure
    seconds: float | None = None
    """The time from when the node could start on it until it arrived."""


class _Sent(NamedTuple):
    id: int
    time: float
    timeout: float


class Dispatcher:
    """Carries calls to their nodes. Each call that is not cancelled gets exactly one reply."""

    def __init__(self, transport: Transport, monitor: Monitor | None = None) -> None:
        self.certificates = transport if isinstance(transport, Certifying) else Uncertified()
        self.monitor, self._next_status = monitor or Monitor(), 0.0
        self._transport, self._ids = transport, itertools.count()
        self._queued: dict[int, deque[tuple[int, Call]]] = defaultdict(deque)
        # These three go by the transport's request ids.
        self._sent: dict[int, dict[str, _Sent]] = defaultdict(dict)
        self._node_of: dict[str, int] = {}
        self._overdue: dict[str, int] = {}
        self._free_since: dict[int, float] = defaultdict(float)
        self._unfinished: set[int] = set()
        self.replies: dict[int, Reply] = {}
        """The replies by id, in order of arrival, for their senders to take."""

    @property
    def busy_nodes(self) -> set[int]:
        """The nodes that still owe a reply which has timed out."""
        return set(self._overdue.values())

    def connected(self) -> set[int]:
        """Return the nodes that are connected now."""
        return self._transport.connected()

    def submit(self, calls: Iterable[Call]) -> list[int]:
        """Queue calls and return their ids. Those that fit are sent together, which fills lanes."""
        numbered = [(next(self._ids), call) for call in calls]
        for call_id, call in numbered:
            self._queued[call.node].append((call_id, call))
            self._unfinished.add(call_id)
        self._send(dict.fromkeys(call.node for _, call in numbered))
        return [call_id for call_id, _ in numbered]

    def as_completed(self, ids: Iterable[int]) -> Iterator[Reply]:
        """Yield the replies to those calls as they come."""
        waiting = set(ids)
        while waiting:
            if not (ready := [call_id for call_id in self.replies if call_id in waiting]):
                self.poll()
            for call_id in ready:
                waiting.remove(call_id)
                yield self.replies.pop(call_id)

    def cancel(self, ids: Iterable[int]) -> None:
        """Discard those calls' replies, and do not send the ones that are still queued."""
        for call_id in ids:
            self._unfinished.discard(call_id)
            self.replies.pop(call_id, None)

    def poll(self) -> None:
        """Wait a moment or until a reply comes, and end the calls that have timed out."""
        if self.monitor.publish and time.monotonic() >= self._next_status:
            self.publish_status()
        if not (awaited := self._node_of | self._overdue):
            return time.sleep(POLL_SECONDS)
        asked_at, freed = time.monotonic(), []
        for request_id, body, arrived in sorted(
            self._transport.receive(awaited), key=lambda d: d.arrived
        ):
            self._overdue.pop(request_id, None)
            # A reply may be delivered twice.
            if (node := self._node_of.pop(request_id, None)) is not None:
                sent = self._sent[node].pop(request_id)
                self.monitor.observe(node, body)
                self._finish(Reply(sent.id, body, arrived - self._started(node, sent)))
                self._free_since[node] = arrived
                freed.append(node)
        self._send(dict.fromkeys(freed))
        for node, requests in list(self._sent.items()):
            first = next(iter(requests.values()), None)
            if first and self._started(node, first) + first.timeout < asked_at:
                self._give_up(node)

    def publish_status(self) -> None:
        """Tell the monitor what each node is doing."""
        late, known = self.busy_nodes, self.certificates
        states = {
            node: "late" if node in late else "working" if self._sent.get(node) else "idle"
            for node in self.connected()
        }
        self.monitor.update(states, known.barred(), known.site_names())
        self._next_status = time.monotonic() + STATUS_SECONDS

    def drain(self, sparing: Set[int]) -> None:
        """Cancel all calls but the spared ones, and wait until the nodes have finished them."""
        self.cancel((self._unfinished | self.replies.keys()) - sparing)
        while any(sent.id not in sparing for each in self._sent.values() for sent in each.values()):
            self.poll()

    def _send(self, nodes: Iterable[int]) -> None:
        batch, now = list[tuple[int, Call]](), time.monotonic()
        for node in nodes:
            queue, held = self._queued[node], len(self._sent[node])
            while queue and held < queue[0][1].window:
                if (item := queue.popleft())[0] in self._unfinished:
                    batch.append(item)
                    held += 1
        if not batch:
            return
        request_ids = self._transport.send([(call.node, call.build()) for _, call in batch])
        for request_id, (call_id, call) in zip(request_ids, batch, strict=False):
            self._sent[call.node][request_id] = _Sent(call_id, now, call.timeout)
            self._node_of[request_id] = call.node
        for call_id, call in batch[len(request_ids) :]:
            self._finish(Reply(call_id, TIMED_OUT))
            self._give_up(call.node)

    def _give_up(self, node: int) -> None:
        self.monitor.observe(node, TIMED_OUT)
        for request_id, sent in self._sent.pop(node, {}).items():
            self._overdue[request_id] = self._node_of.pop(request_id)
            self._finish(Reply(sent.id, TIMED_OUT))
        for call_id, _ in self._queued.pop(node, ()):
            self._finish(Reply(call_id, TIMED_OUT))

    def _finish(self, reply: Reply) -> None:
        if reply.id in self._unfinished:
            self._unfinished.remove(reply.id)
            self.replies[reply.id] = reply

    def _started(self, node: int, sent: _Sent) -> float:
        """Return when the node could start on a request, since it takes them in turn."""
        return max(sent.time, self._free_since[node])
