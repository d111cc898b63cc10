"""The two exchanges by which a node joins: it describes itself, and then it is given its users."""

import hashlib
import time
from collections import Counter
from typing import NamedTuple

import numpy as np

from fedpace.common.config import Config
from fedpace.common.data import user_lists
from fedpace.common.data.samples import DIGEST_BYTES, SPLITS
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import Mask, as_bits
from fedpace.common.data.views import View
from fedpace.common.model.weights import Weights, layout
from fedpace.common.protocol.handshake import (
    InfoRequest,
    NodeInfo,
    SetupRequest,
    SetupResponse,
    Terms,
    UserStats,
)
from fedpace.common.protocol.messages import (
    MALFORMED,
    ModelSpec,
    Padding,
    Request,
    Response,
    RpcFailure,
    StepSpec,
)
from fedpace.common.protocol.secure import SumMasks
from fedpace.common.protocol.training import padded_rows
from fedpace.server.nodes.dispatcher import Call, Dispatcher

# A node whose handshake fails is asked again after a pause, which doubles each time.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 60.0


class NewNode(NamedTuple):
    """A node that has described itself."""

    info: NodeInfo
    users: list[str]
    """Its users. Nodes that hold the same users share this very list."""


class NodeSetup(NamedTuple):
    """A node's response to its setup, with the arrays that came with it."""

    response: SetupResponse
    stats: UserStats
    masked_labels: Weights
    """Its part in the sum of label statistics, if it was asked for one."""


class NewNodes:
    """The nodes that have connected and serve no users yet."""

    def __init__(self, dispatcher: Dispatcher, timeout: float, terms: Terms) -> None:
        self._dispatcher, self._timeout, self._terms = dispatcher, timeout, terms
        self.waiting: dict[int, NewNode] = {}
        self.asked: dict[int, int] = {}
        """The nodes that have yet to describe themselves, by the ids of their calls."""
        self._known: set[int] = set()
        self._failures, self._due = Counter[int](), dict[int, float]()
        self._lists: dict[bytes, list[str]] = {}

    def ask(self, connected: set[int]) -> None:
        """Ask the nodes that are new, or due for another try, to describe themselves."""
        now = time.monotonic()
        due = {node for node, moment in self._due.items() if moment <= now}
        self._due = {node: moment for node, moment in self._due.items() if node not in due}
        nodes, self._known = sorted(connected - (self._known - due)), connected
        hello = Request(InfoRequest(terms=self._terms))
        calls = (Call(node, lambda: hello, self._timeout) for node in nodes)
        self.asked.update(zip(self._dispatcher.submit(calls), nodes, strict=True))

    def collect(self) -> list[str]:
        """Read the replies that have come, and return the reasons of the nodes that refused."""
        refusals, replies = [], self._dispatcher.replies
        for call_id in [call_id for call_id in replies if call_id in self.asked]:
            node, found = self.asked.pop(call_id), self._read(replies.pop(call_id).body)
            if isinstance(found, NewNode):
                self.waiting[node] = self._identified(node, found)
                continue
            self.retry(node)
            if reason := refusal_in(found):
                site = self._dispatcher.certificates.site_of(node)
                subject = f"The site {site}" if site else "A node"
                refusals.append(
                    f"{subject} cannot take part. {reason.removesuffix(f' (node {site})')}"
                )
                self._dispatcher.monitor.name(node, name := site or "(unnamed)")
                self._dispatcher.monitor.mark(name, "declined", reason)
        self.waiting = {node: found for node, found in self.waiting.items() if node in self._known}
        return refusals

    def retry(self, node: int) -> None:
        """Start a node's handshake again after a pause."""
        self.waiting.pop(node, None)
        pause = min(LONGEST_PAUSE, FIRST_PAUSE * 2 ** min(self._failures[node], 10))
        self._failures[node] += 1
        self._due[node] = time.monotonic() + pause

    def _identified(self, node: int, new: NewNode) -> NewNode:
        """A site goes by the name in its certificate, and no other node can."""
        known = self._dispatcher.certificates
        site, name = known.site_of(node), new.info.name
        name = site or (f"uncertified {name}"[:200] if name in known.site_names() else name)
        self._dispatcher.monitor.name(node, name)
        self._dispatcher.monitor.mark(name, None)
        return new._replace(info=new.info.model_copy(update={"site": site, "name": name}))

    def _read(self, body: Response | RpcFailure) -> NewNode | RpcFailure:
        if isinstance(body, RpcFailure):
            return body
        try:
            (array,) = body.arrays
            if (key := hashlib.sha256(array.tobytes()).digest()) not in self._lists:
                self._lists[key] = user_lists.from_array(array)
        except ValueError:
            return MALFORMED
        assert isinstance(body.content, NodeInfo)
        return NewNode(body.content, self._lists[key])


def setup_request(
    config: Config,
    model: ModelSpec,
    schema: Schema,
    frozen: Weights,
    lanes: int | None,
    widths: list[float],
    users: Mask,
    labels: SumMasks | bool,
    view: View | None,
) -> Request:
    """Return the request that gives a node its users. It names the steps that the run will need, so
    that the node compiles them before any round. Without `lanes`, the node says how many suit
    it."""
    algorithm, train = config.algorithm, config.train
    step_spec = StepSpec(
        proximal=algorithm.mu > 0 or algorithm.mu_rule == "adaptive",
        momentum=train.momentum > 0,
        weight_decay=train.weight_decay > 0,
        clip=train.clip is not None,
        correction=algorithm.correction != "none",
        adam=train.optimizer == "adam",
        compiled=train.optimizer == "compiled",
        private=config.privacy.method == "dp-sgd",
        weighted=bool(schema.roles.weight or train.class_weight),
    )
    content = SetupRequest(
        model=model,
        users=as_bits(users),
        labels=labels,
        widths=widths,
        step_spec=step_spec,
        padding=Padding(
            lanes=lanes or _most_lanes(config), rows=padded_rows(train.batch_size, 256)
        ),
        fit_lanes=lanes is None,
        class_groups=config.fleet.class_groups,
        gpu=train.device == "gpu",
        validation=config.eval.validation,
        seed=config.seed,
        balances_classes=train.class_weight == "balanced",
    )
    return Request(content, frozen=frozen, view=view)


def _most_lanes(config: Config) -> int:
    """Return the lanes to ask for. They gain nothing on a CPU, nor for users who train alone."""
    train, fleet = config.train, config.fleet
    is_timed = fleet.clock == "real" if fleet.members else config.stragglers.deadline
    alone = (
        is_timed
        or config.algorithm.schedule != "synchronous"
        or config.algorithm.personal != "none"
        or train.part
        or config.trains_alone
        or config.privacy.method == "dp-sgd"
    )
    return train.clients_per_round if train.device == "gpu" and not alone else 1


def setup_in(
    body: Response | RpcFailure, request: Request, info: NodeInfo
) -> NodeSetup | str | None:
    """Return a node's setup, or the reason why it refused, or None if it left or hung."""
    if not (isinstance(body, Response) and isinstance(body.content, SetupResponse)):
        return refusal_in(body)
    asked = request.content
    assert isinstance(asked, SetupRequest)
    users = int.from_bytes(asked.users).bit_count()
    counts, digests = (np.dtype(kind).str for kind in (np.int64, np.uint8))
    expected = [
        ((users, len(SPLITS)), counts),
        ((users, DIGEST_BYTES * info.sends_digests), digests),
        ((users, len(asked.class_groups)), counts),
        ((users, 1), counts),
    ]
    stats, masked = body.arrays[: len(expected)], body.arrays[len(expected) :]
    is_whole = layout(stats) == expected and len(masked) == isinstance(asked.labels, SumMasks)
    if not is_whole or any((array < 0).any() for array in stats):
        return "It reports other users than it was given."
    return NodeSetup(body.content, UserStats(*stats), masked)


def refusal_in(body: Response | RpcFailure) -> str | None:
    """Return why a node refused, or None if it answered, left or hung."""
    if isinstance(body, Response) or body.cause in ("gone", "late"):
        return None
    foreign = "It does not answer as this release's fedpace ClientApp. Install one release on both."
    return foreign if body.cause == "malformed" else body.reason
