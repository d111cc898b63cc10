"""Warnings about a run: each is shown once and kept for run.json."""

from collections.abc import Iterable

from common.console import warn

LIMIT = 100


class Notes:
    def __init__(self, earlier: Iterable[str] = ()) -> None:
        self.texts = list(earlier)

    def add(self, *texts: str) -> None:
        for text in texts:
            if text not in self.texts and len(self.texts) < LIMIT:
                self.texts.append(text)
                warn(text)
