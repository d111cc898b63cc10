"""Which node serves each shard now, and sending requests to shards."""

import time
from collections.abc import Generator, Iterator, Sequence, Set
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from fedpace.common.config import Config
from fedpace.common.console import WarningLog, err
from fedpace.common.errors import RunError
from fedpace.common.model.submodel import Slice
from fedpace.common.protocol.handshake import NodeInfo, NotAdmitted
from fedpace.common.protocol.messages import Request
from fedpace.server.nodes.dispatcher import Call, Reply
from fedpace.server.nodes.handshake import NewNode, NodeSetup, setup_in
from fedpace.server.nodes.joining import (
    DATA_CHANGED,
    Gate,
    Offer,
    could_serve,
    invitation,
    refusal,
    takeover,
)
from fedpace.server.nodes.lobby import Lobby
from fedpace.server.nodes.transport import POLL_SECONDS
from fedpace.server.population import Population, Shard
from fedpace.server.storage.arrays import SpilledArrays
from fedpace.server.trips import Failure

T = TypeVar("T")
NOTICE_SECONDS = 5
_NO_VACANCY = "waits, as no shard of its data is vacant."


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
        request = replace(self.request, view=self.shard.view) if self.shard.view else self.request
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


class NodeRegistry:
    """The run's nodes. A node that arrives in mid-run is set up while the rounds go on, for a
    vacant shard or as a new site."""

    def __init__(
        self,
        lobby: Lobby,
        config: Config,
        population: Population,
        node_of: dict[Shard, int],
        warnings: WarningLog,
    ) -> None:
        self.dispatcher, self._new_nodes, self._warnings = (
            lobby.dispatcher,
            lobby.new_nodes,
            warnings,
        )
        self._config, self._population, self._node_of = config, population, node_of
        self._shards, self._monitor = list(population.shards), lobby.dispatcher.monitor
        self._joining: dict[int, Offer] = {}
        self._infos = {shard: shard.info for shard in self._shards}
        self._busy: set[int] = set()
        self._notified: set[int] = set()
        self._queries: list[BackgroundQuery[Any]] = []
        self._departed: Set[str] = set()
        self._excluded: Set[str] = set()
        self._has_served = set(node_of)
        self.gate: Gate | None = None
        """What decides on new sites. Without one, they wait."""
        self.arrivals: dict[Shard, int] = {}
        """The new sites that are ready, with their nodes."""
        self.left: set[Shard] = set()
        """The shards whose nodes are away and are not expected back."""
        self.misfits: dict[str, str] = {}
        """Why nodes that have connected do not have the data of any shard, by their names."""

    @property
    def is_setting_up(self) -> bool:
        """Whether any node is being set up."""
        return bool(self._joining)

    def go_on_without(self, departed: Set[str], excluded: Set[str]) -> None:
        """Expect the nodes of those shards no longer, and keep the `excluded` ones out."""
        self._departed, self._excluded = departed, excluded
        for shard in self._shards:
            self._monitor.mark(shard.info.name, None)

    def admit_arrivals(self, first_round: int) -> list[Shard]:
        """Make the new sites that are ready a part of the run, and return all its shards."""
        for arrival, node in self.arrivals.items():
            self._shards.append(shard := replace(arrival, first_round=first_round))
            self._serve(shard, node, shard.info)
            err.print(f"The node {shard.name} joins from round {first_round}.")
        self.arrivals = {}
        return list(self._shards)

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

    def info_of(self, shard: Shard) -> NodeInfo:
        """Return the description of the node that last served a shard."""
        return self._infos[shard]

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
        while all(map(self.absence, self._shards)):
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
            if not self._why_left(shard):
                self._warnings.add(
                    f"The node {shard.name} left. Its users are lost until it returns."
                )
        self.arrivals = {shard: node for shard, node in self.arrivals.items() if node in connected}
        self._new_nodes.ask(connected)
        self._warnings.add(*self._new_nodes.collect())
        for call_id, offer in list(self._joining.items()):
            if offer.node not in connected:
                self.dispatcher.cancel([call_id])
                del self._joining[call_id]
            elif reply := self.dispatcher.replies.pop(call_id, None):
                self._admit(self._joining.pop(call_id), reply)
        for node, new in list(self._new_nodes.waiting.items()):
            self._offer(node, new)
        away = (shard for shard in self._shards if shard not in self._node_of)
        reasons = {shard: reason for shard in away if (reason := self._why_left(shard))}
        for shard in (shard for shard in reasons if shard not in self.left):
            self._warnings.add(f"The run goes on without {shard.name}, as {reasons[shard]}.")
            self._monitor.mark(shard.info.name, "left")
        self.left = set(reasons)

    def _why_left(self, shard: Shard) -> str | None:
        if shard.name in self._departed:
            return "it has left"
        return (
            self.dispatcher.certificates.barred().get(shard.info.site) if shard.info.site else None
        )

    def _call(self, request: NodeRequest, window: int) -> Call:
        return Call(self._node_of[request.shard], request.build, request.timeout, window)

    def _window(self, shard: Shard) -> int:
        """Return how many requests a node may hold: one for each worker and a spare, so that no
        worker waits. A node in this process holds as many for each lane."""
        return (shard.info.workers + 1) * (1 if shard.info.is_device else self._population.lanes)

    def _offer(self, node: int, new: NewNode) -> None:
        if isinstance(offer := self._offer_for(node, new), str):
            # It keeps waiting, since after a network cut its old connection may still be up.
            self._warnings.add(f"The node {new.info.name} {offer}")
            if new.info.name not in (self._infos[shard].name for shard in self._node_of):
                self._monitor.mark(new.info.name, "waiting", f"It {offer}")
            if offer != _NO_VACANCY:
                self._notify(node)
        elif offer:
            request = offer.request(self._config, self._population)
            call = Call(node, lambda: request, self._config.nodes.timeout)
            self._joining[self.dispatcher.submit([call])[0]] = offer
            self._monitor.mark(new.info.name, "joining")
            del self._new_nodes.waiting[node]

    def _offer_for(self, node: int, new: NewNode) -> Offer | str | None:
        """Return what a node can be set up for, or why it waits, or None before the rounds."""
        info, has_sites = new.info, bool(self.dispatcher.certificates.site_names())
        if info.name in self._excluded:
            return "is kept out by --without."
        if own := [shard for shard in self._shards if could_serve(new, shard, has_sites)]:
            taken = self._node_of.keys() | {offer.shard for offer in self._joining.values()}
            vacant = [s for s in own if s not in taken and s.name not in self._excluded]
            return takeover(node, new, vacant) if vacant else _NO_VACANCY
        self.misfits[info.name] = f"The node {info.name} has other users or another schema."
        if info.site and info.site in (shard.info.site for shard in self._shards):
            return f"cannot serve its users. {DATA_CHANGED}"
        if not self.gate:
            return None if self._population.is_remote else _NO_VACANCY
        others = [shard.held for shard in (*self._shards, *self.arrivals)]
        others += [offer.held for offer in self._joining.values()]
        offer = self.gate(info, len(new.users)) or invitation(node, new, self._population, others)
        return f"cannot join. {offer}" if isinstance(offer, str) else offer

    def _admit(self, offer: Offer, reply: Reply) -> None:
        node, info, shard = offer.node, offer.info, offer.shard
        setup = setup_in(reply.body, offer.request(self._config, self._population), info)
        reason = refusal(offer, setup, self._shards) if isinstance(setup, NodeSetup) else setup
        if reason or not isinstance(setup, NodeSetup):
            what = f"serve the users of {shard.name}" if shard else "join"
            text = f"The node {info.name} cannot {what}. {reason or 'It gave no answer.'}"
            self._warnings.add(text)
            self._monitor.mark(info.name, "waiting", text)
            self.misfits |= {info.name: text} if reason == DATA_CHANGED else {}
            if isinstance(setup, NodeSetup):
                self._notify(node)
            return self._new_nodes.retry(node)
        if setup.response.numerics_digest != (shard or self._shards[0]).setup.numerics_digest:
            verb = "came back" if shard else "joins"
            self._warnings.add(
                f"The node {info.name} {verb} with other numerics, so replay will not be exact."
            )
        if not shard:
            self.arrivals[offer.as_shard(setup, [*self._shards, *self.arrivals])] = node
            return
        if setup.response.tag != shard.setup.tag:
            self._warnings.add(
                f"The node {info.name} lacks the key of {shard.name}, so only its users' ids "
                "and sizes could be checked against that node's."
            )
        if shard in self._has_served:
            err.print(f"The node {info.name} serves the users of {shard.name} again.")
        self._serve(shard, node, info)

    def _notify(self, node: int) -> None:
        """Tell a node, once, that it was not admitted. Its reply is of no use."""
        if node not in self._notified:
            self._notified.add(node)
            notice = Call(node, lambda: Request(NotAdmitted()), NOTICE_SECONDS)
            self.dispatcher.cancel(self.dispatcher.submit([notice]))

    def _serve(self, shard: Shard, node: int, info: NodeInfo) -> None:
        self._node_of[shard], self._infos[shard] = node, info
        self._has_served.add(shard)
        self._departed = self._departed - {shard.name}
        self._monitor.mark(info.name, None)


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
