"""What a round needs of a way to choose users."""

from typing import Protocol


class Selector(Protocol):
    def select(self, number: int, candidates: list[str]) -> list[str]:
        """That round's cohort, in any order."""
