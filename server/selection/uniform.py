"""Every candidate has the same chance."""

import math
from dataclasses import dataclass

from common.config import Config
from server.draws import draw


@dataclass(frozen=True)
class Uniform:
    config: Config

    def select(self, number: int, candidates: list[str]) -> list[str]:
        wanted, spare = self.config.train.clients_per_round, self.config.fleet.over_selection
        count = min(math.ceil(wanted * (1 + spare) - 1e-9), len(candidates))
        return [candidates[i] for i in draw(self.config, "cohort", number, len(candidates), count)]
