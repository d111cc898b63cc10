"""Following each node's state, pace and last error, for `fedpace status`."""

from collections.abc import Callable, Mapping, Set

from fedpace.common.protocol.messages import Response, RpcFailure
from fedpace.common.protocol.training import TrainResult
from fedpace.server.storage.status import NodeStatus


class Monitor:
    """What the server has seen of its nodes, by their names."""

    def __init__(self, publish: Callable[[list[NodeStatus]], None] | None = None) -> None:
        self.publish, self._published = publish, list[NodeStatus]()
        self._names: dict[int, str] = {}
        self._nodes: dict[str, NodeStatus] = {}
        self._standing: dict[str, str] = {}

    def name(self, node: int, name: str) -> None:
        """Take note of a connection's name."""
        self._names[node] = name
        self._standing.setdefault(name, "")
        self._status(name)

    def mark(self, name: str, standing: str | None, error: str | None = None) -> None:
        """Give a node a state that its connection does not show, such as having left."""
        self._status(name).last_error = error or self._status(name).last_error
        self._standing[name] = standing or ""

    def observe(self, node: int, body: Response | RpcFailure) -> None:
        """Take note of a reply."""
        if not (self.publish and (name := self._names.get(node))):
            return
        if isinstance(body, RpcFailure):
            self._status(name).last_error = body.reason
        elif isinstance(report := body.content, TrainResult) and 0 < report.steps < 10**12:
            rate = report.steps / report.seconds if report.seconds > 1e-9 else None
            self._status(name).step_rate = rate and float(f"{rate:.3g}")

    def update(self, states: Mapping[int, str], barred: Mapping[str, str], sites: Set[str]) -> None:
        """Publish any change, given the states of the connected nodes."""
        self._names = {node: name for node, name in self._names.items() if node in states}
        connected = {name: states[node] for node, name in self._names.items()}
        for name in sites:
            self._status(name)
        for name, status in self._nodes.items():
            standing = self._standing.get(name)
            status.state = standing or connected.get(name, "away")
            if name not in connected and standing != "left":
                status.state = "not connected yet" if standing is None else "away"
            if reason := barred.get(name):
                status.state, status.last_error = "refused", reason
        nodes = [self._nodes[name].model_copy() for name in sorted(self._nodes)]
        if self.publish and nodes != self._published:
            self.publish(nodes)
            self._published = nodes

    def _status(self, name: str) -> NodeStatus:
        return self._nodes.setdefault(name, NodeStatus(name=name))
