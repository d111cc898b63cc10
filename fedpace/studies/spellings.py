"""Settings that are spelled differently and train alike, such as FedAvg and FedProx with mu 0."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from fedpace.common.config import Config
from fedpace.common.config.algorithm import PRESETS
from fedpace.common.config.settings import Settings


class Spelling(NamedTuple):
    name: str
    """A preset's name only chooses defaults, and the config holds what it chose."""
    partial_work: str

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.algorithm.name, config.algorithm.partial_work)

    def settings(self) -> Settings:
        shown = self._asdict() if self.name in PRESETS else {"partial_work": self.partial_work}
        return {f"algorithm.{key}": value for key, value in shown.items()}


def respelled(config: Config, spellings: Iterable[Spelling]) -> Iterator[Config]:
    """The config in each of those other spellings that would change nothing."""
    own, stragglers = Spelling.of(config), config.stragglers
    all_finish = not (stragglers.share or stragglers.deadline or config.fleet.members)
    for other in spellings:
        same_code = other.name == own.name or {other.name, own.name} <= PRESETS.keys()
        if other != own and same_code and (all_finish or other.partial_work == own.partial_work):
            yield config.with_values(algorithm=other._asdict())
