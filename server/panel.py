"""The users whom a run watches, who are the same from round to round."""

import numpy as np

from fedpace.common.config import Config
from fedpace.common.data.user_lists import among
from fedpace.common.seeding import stream
from fedpace.server.population import Population, Shard

# As many as the FedProx paper's Synthetic has, on which it tries an adaptive mu.
LOSS_USERS = 30


def panel(config: Config, population: Population) -> dict[Shard, list[str]]:
    """Those who are scored, sorted, under the slots that serve them."""
    chosen = np.full(len(population.users), not config.eval.users)
    if count := config.eval.users:
        order = stream(config.seed, "panel").permutation(len(chosen))
        tests = population.census.sizes[:, 1] > 0
        # Where users are held out whole, the validation samples are other users'.
        validating = order[population.held_out[order] > 0][:count]
        chosen[order[tests[order]][:count]] = chosen[validating[~tests[validating]]] = True
    found: dict[Shard, list[str]] = {slot: [] for slot in population.slots}
    numbers = population.slot_of.numbers[chosen].tolist()
    for user, number in zip(among(population.users, chosen), numbers, strict=True):
        found[population.slots[number]].append(user)
    return found


def loss_panel(config: Config, population: Population) -> list[str]:
    users, rng = population.trainable, stream(config.seed, "loss panel")
    places = rng.choice(len(users), min(len(users), LOSS_USERS), replace=False)
    return [users[place] for place in sorted(places)]
