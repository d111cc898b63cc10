"""Refusing data, models and fleets that would void a privacy guarantee."""

from collections.abc import Iterator

from fedpace.common.config import Config
from fedpace.common.data.schema import Provenance, Schema
from fedpace.common.errors import InputError
from fedpace.server.population import Population

_WITHOUT_STATISTICS = {
    "vocabulary": "--vocabulary hashed",
    "scaling": "--scale none",
    "filling of gaps": "--missing drop",
}


def check_leaks(config: Config, population: Population, is_unverified: bool = False) -> list[str]:
    """Refuse data or a model that would void the guarantee. A run that started before these
    checks existed goes on, with the returned warnings."""
    leaks = list(_leaks(config, population)) if config.privacy.clip else []
    if leaks and not is_unverified:
        raise InputError(f"The privacy guarantee would not hold: {leaks[0]}")
    return [f"This run's epsilon is unproven: {leak}" for leak in leaks]


def public_schema(population: Population) -> Schema:
    """Return the schema that a guarantee covers. A private run fills no gap with its users' means,
    but its schema may hold them, for predictions."""
    is_borrowed = all(shard.info.provenance.is_borrowed for shard in population.shards)
    return population.schema if is_borrowed else population.schema.model_copy(update={"fill": ()})


def _leaks(config: Config, population: Population) -> Iterator[str]:
    if any(shard.setup.keeps_statistics for shard in population.shards):
        yield (
            "the model keeps statistics of the data, as BatchNorm does, which get no noise. Use "
            "GroupNormalization instead."
        )
    if any(device.classes for device in config.fleet.members):
        yield (
            "a device that is tied to classes is assigned by all users' labels. Remove `classes` "
            "from the fleet."
        )
    for shard in population.shards:
        yield from schema_leaks(config, shard.info.provenance)


def schema_leaks(config: Config, found: Provenance) -> Iterator[str]:
    """Yield what in a dataset's schema would void a guarantee."""
    for name in found.statistics:
        remedy = _WITHOUT_STATISTICS.get(name, "no statistics")
        yield (
            f"the data's {name} was worked out from its users without noise. Prepare it with "
            f"{remedy}, or with --like and the schema of public data."
        )
    if found.conventions and not config.privacy.public_schema:
        yield (
            f"no noise covers the data's {' and '.join(found.conventions)}. If that was known "
            "without looking at these users, say so with privacy.public_schema=true."
        )
