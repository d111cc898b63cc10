"""Warnings about a run: each is shown once and kept for run.json."""

from collections import Counter
from collections.abc import Iterable

from common.console import warn

# Of one kind, so that many of those never crowd out a different warning.
LIMIT = 100


class Notes:
    def __init__(self, earlier: Iterable[str] = ()) -> None:
        self.texts = list(earlier)
        self._known, self._kinds = set(self.texts), Counter(map(_kind, self.texts))

    def add(self, *texts: str) -> None:
        for text in texts:
            if text in self._known or self._kinds[kind := _kind(text)] > LIMIT:
                continue
            if self._kinds[kind] == LIMIT:
                text = f"{kind}: there were more of these, which are not shown."
            self._kinds[kind] += 1
            self._known.add(text)
            self.texts.append(text)
            warn(text)


def _kind(text: str) -> str:
    """What stands before a cause that may differ each time."""
    return text.partition(": ")[0]
