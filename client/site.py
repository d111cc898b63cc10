"""A real node's own disk, on which it keeps what must not reach the server."""

import hmac
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fedpace.common.console import warn
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.partition import PERSONAL_WEIGHTS, is_finite_state
from fedpace.common.node_folder import NodeFolder
from fedpace.common.parts import UserState
from fedpace.common.protocol.messages import Request, Response, StoredState
from fedpace.common.protocol.training import TrainRequest, TrainResult

KEY_FILE = "key"


@dataclass(frozen=True)
class Site:
    """The folder of a node that is a process of its own."""

    root: Path
    resets_lost_state: bool = False
    """Whether a user whose state is missing starts afresh. Otherwise the run stops."""
    shares_data: bool = False
    """Whether the server's own command started the node on its data, so a digest hides nothing."""

    @cached_property
    def key(self) -> bytes:
        """A secret that outlasts the process, with which the node tags its data."""
        path = self.root / KEY_FILE
        try:
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists():
                # A link never replaces a file, so nodes that start together agree on one key.
                (draft := self.root / f".{os.urandom(8).hex()}").touch(0o600)
                draft.write_bytes(os.urandom(32))
                with suppress(FileExistsError):
                    path.hardlink_to(draft)
                draft.unlink()
            return path.read_bytes()
        except OSError as error:
            raise InputError(
                f"The node cannot keep its files in {self.root}: {error.strerror}. Give it another "
                "folder with --state."
            ) from error

    def tag(self, *parts: bytes) -> str:
        """Return a digest against which nobody can test a guess without the key."""
        return hmac.new(self.key, b"".join(parts), "sha256").hexdigest()[:32]

    def train(self, request: Request, train: Callable[[Request], Response]) -> Response:
        """Train a user from its stored state, and store the new one in place of sending it."""
        task, lost = request.content, None
        assert isinstance(task, TrainRequest)
        if not (stored := task.stored):
            raise InputError("The request names no run for the node's files. Install one release.")
        folder, latest = NodeFolder(self.root, stored.run), stored.versions.get(task.user)
        if latest is not None:
            if (state := folder.read(task.user, latest)) is None:
                warn(self._lost(task.user, folder))
                if not self.resets_lost_state:
                    return Response(TrainResult(steps=0, loss=0, seconds=0, lost_state="refused"))
                lost = "reset"
            request = replace(request, client_state=state or {})
        response = train(request)
        report = response.content
        assert isinstance(report, TrainResult)
        if not response.client_state:
            return response
        if not is_finite_state(response.client_state, task.model.personal, request.weights):
            return Response(report.model_copy(update={"loss": float("nan")}))
        folder.prune(task.user, stored.checkpointed, latest or 0, task.round)
        version = folder.write(task.user, task.round, response.client_state)
        changes = {"state_version": version, "lost_state": lost}
        return replace(response, content=report.model_copy(update=changes), client_state={})

    def state_of(self, user: str, stored: StoredState) -> UserState:
        """Return the state of a user that the request names a version of."""
        folder = NodeFolder(self.root, stored.run)
        state = folder.read(user, stored.versions[user])
        if state is None and not self.resets_lost_state:
            raise RunError(self._lost(user, folder))
        return state or {}

    def _lost(self, user: str, folder: NodeFolder) -> str:
        return f"The state of the user {user!r} is missing from {folder.path}, or is damaged."


class PersonalWeights(Mapping[str, NDArray[Any]]):
    """Users' personal weights by id, which are read from the disk one at a time."""

    def __init__(self, site: Site, stored: StoredState, given: Mapping[str, NDArray[Any]]) -> None:
        """`given` has those that the server still holds, from a run that began without the site."""
        self._site, self._stored, self._given = site, stored, given

    def __getitem__(self, user: str) -> NDArray[Any]:
        if user in self._stored.versions:
            return self._site.state_of(user, self._stored)[PERSONAL_WEIGHTS]
        return self._given[user]

    def __iter__(self) -> Iterator[str]:
        return iter({*self._stored.versions, *self._given})

    def __len__(self) -> int:
        return len({*self._stored.versions, *self._given})
