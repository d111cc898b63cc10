"""audit.jsonl: a site's record of each request, and of what it sent in reply."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedpace.common.errors import RunError
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.messages import Content, Request, Response
from fedpace.common.protocol.secure import ShareResponse, UnmaskResponse

FILE_NAME, FORMAT = "audit.jsonl", 1
# A longer field, such as the scores of thousands of users, is recorded by its size.
FIELD_CHARACTERS = 2000


class AuditLog:
    """A file to which a line is added before each answer leaves."""

    def __init__(self, folder: Path, node: str) -> None:
        self._path, self._node = folder / FILE_NAME, node

    def sent(self, request: Request, response: Response) -> None:
        """Record an answer."""
        is_secret = isinstance(response.content, ShareResponse | UnmaskResponse)
        self._add(request, {"sent": _described(response.content, response.arrays, is_secret)})

    def refused(self, request: Request, told: str, cause: str) -> None:
        """Record what the server was told in place of an answer, and the full cause."""
        self._add(request, {"refused": told} | ({} if cause == told else {"cause": cause}))

    def _add(self, request: Request, outcome: dict[str, Any]) -> None:
        entry = {
            "format": FORMAT,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "node": self._node,
            "request": type(request.content).__name__,
            "asked": _described(request.content, request.weights + request.frozen, False),
        }
        try:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            # Unbuffered, so that the lines of nodes which share the folder never mix.
            with self._path.open("ab", buffering=0) as file:
                file.write(f"{json.dumps(entry | outcome)}\n".encode())
        except OSError as error:
            raise RunError(
                f"The node cannot write its audit log, so it sends nothing: {error.strerror}."
            ) from error


def _described(content: Content | None, arrays: Weights, is_secret: bool) -> dict[str, Any]:
    fields = content.model_dump(mode="json", exclude_defaults=True) if content else {}
    for name, value in fields.items():
        if (size := len(json.dumps(value))) > FIELD_CHARACTERS or is_secret:
            fields[name] = f"({size} characters)"
    sizes = {"count": len(arrays), "bytes": sum(array.nbytes for array in arrays)}
    return fields | ({"arrays": sizes} if arrays else {})
