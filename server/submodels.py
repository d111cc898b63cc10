"""A run's sub-models: their widths, and the channels that each trip keeps."""

from collections.abc import Callable, Iterable, Sequence, Set
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from fedpace.common.config import Config
from fedpace.common.config.submodel import DEFAULT_WIDTHS, WIDTH_LIMIT
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.global_model import GlobalModel
from fedpace.common.model.submodel import Slice
from fedpace.common.parts import Need, Part
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.handshake import NodeInfo
from fedpace.server.state import ServerState
from fedpace.server.trips import TripPlan

# Where a checkpoint keeps the widths that have had a part in the model.
TRAINED_WIDTHS = "trained-widths"

ChannelRule = Callable[[int, int, int, np.random.Generator], Any]
"""Takes a layer's units, how many to keep, the round and random numbers, and returns which."""

RULES: dict[str, ChannelRule] = {
    # HeteroFL: Diao, Ding and Tarokh 2021, arXiv:2010.01264.
    "nested": lambda size, count, round_number, rng: np.arange(count),
    # FedRolex: Alam et al. 2022, arXiv:2212.01548.
    "rolling": lambda size, count, round_number, rng: (round_number - 1 + np.arange(count)) % size,
    # Federated dropout: Caldas et al. 2018, arXiv:1812.07210.
    "random": lambda size, count, round_number, rng: rng.choice(size, count, replace=False),
}


class Submodels(Part):
    """The sub-models of a run in which some device trains less than the whole model."""

    withholds: ClassVar = {Need.WHOLE_MODEL: "a device may have only a part of it"}
    # A weight that only one user holds would show in a secure sum.
    needs = frozenset({Need.INDIVIDUAL_UPDATES})

    def __init__(
        self, config: Config, model: GlobalModel, widths: list[float], rule: ChannelRule
    ) -> None:
        self._config, self._rule, self.structure = config, rule, model.structure
        self.costs = {width: self.structure.cost(width) for width in widths}
        """The widths from the widest down, each with its share of a full step's time."""
        self.leading = lru_cache(WIDTH_LIMIT)(self.structure.leading)

    def slice_of(self, plan: TripPlan) -> Slice | None:
        """Return a trip's part of the model, or None if it has all of it."""
        if plan.width == 1:
            return None
        if self._config.submodel.rule == "nested":
            return self.leading(plan.width)
        rng, name = plan.stream(self._config.seed, "channels"), self._config.train.planner or ""
        channels = []
        with wrap_user_errors(f"The planner {name} fails in channels", name, RunError):
            for axis in self.structure.axes:
                size, count = axis.units, axis.kept_units(plan.width)
                kept = self._rule(size, count, plan.round, rng) if axis.is_cut else range(size)
                channels.append(_checked(kept, size, count))
        return Slice(self.structure, channels)

    def trained(self, state: ServerState) -> list[float]:
        """Return the widths of the updates that have been accepted so far."""
        part = state.parts.get(TRAINED_WIDTHS)
        return list(part.arrays["widths"].tolist()) if part else []

    def scored(self, state: ServerState) -> list[float]:
        """Return the widths that make a model, of which the first is the run's own. Nested channels
        beyond the widest update have never been trained."""
        is_nested = self._config.submodel.rule == "nested"
        widest = max(self.trained(state), default=1) if is_nested else 1
        return [width for width in self.costs if width <= widest]


def _checked(kept: Any, size: int, count: int) -> Any:
    units = np.unique(list(kept) if isinstance(kept, Set) else kept)
    if (
        units.dtype.kind not in "iu"
        or not len(kept) == len(units) == count
        or not 0 <= units[0] <= units[-1] < size
    ):
        raise ValueError(f"it must return {count} different whole numbers from 0 to {size - 1}")
    return units


def choices(config: Config, model: GlobalModel) -> list[float]:
    """Return the widths among which submodel.width=auto chooses."""
    default = [width for width in DEFAULT_WIDTHS if not model.structure.emptied(width)]
    return config.submodel.widths or default


def widths_for(
    config: Config, name: str, model: GlobalModel, nodes: Sequence[NodeInfo], known: Iterable[float]
) -> list[float]:
    """Return every width that a run may need, from the widest down, or none if all devices train
    the whole model. `known` are those that it had before. Refuse any that the model cannot have."""
    settings = config.submodel
    if not settings.is_on:
        for node in (node for node in nodes if (node.width or 1) < 1):
            raise InputError(
                f"The node {node.name} was started with --width, and this run gives every device "
                "the whole model. Set algorithm.name=heterofl or submodel.rule, or drop --width."
            )
        return []
    if settings.width == "auto":
        wanted = choices(config, model)
    elif settings.width:
        wanted = [settings.width]
    else:
        wanted = [device.width for device in config.fleet.members] or [1.0]
    limits = {node.width or 1.0 for node in nodes}
    if settings.width == "auto":
        limits = {min(limit, d.width) for limit in limits for d in config.fleet.members} or limits
    found = {min(width, limit) for width in {*wanted, *(settings.widths or [])} for limit in limits}
    found |= {*known} | ({1.0} if settings.rule != "nested" else set())
    if found == {1} and settings.width != "auto":
        return []
    if len(found) > WIDTH_LIMIT:
        raise InputError(
            f"The devices have {len(found)} different widths, and a run can have {WIDTH_LIMIT}. "
            "Round them to fewer."
        )
    _check(name, model, found)
    return sorted(found, reverse=True)


def _check(name: str, model: GlobalModel, widths: set[float]) -> None:
    structure = model.structure
    if not any(axis.is_cut for axis in structure.axes):
        whole = ", ".join(structure.whole_layers[:5])
        cause = (
            f"{whole} must stay whole, as does any layer that is custom or frozen, or that takes a "
            "constant. Give it other hidden layers"
            if whole
            else "it has no hidden layer that trains. Use another, such as model.name=mlp"
        )
        raise InputError(f"The model {name} cannot be made narrower, since {cause}.")
    if axis := structure.emptied(min(widths)):
        kind = "channels" if axis.units == axis.size else "groups of channels"
        raise InputError(
            f"A width of {min(widths):g} would leave the layer {axis.layer} empty, which has "
            f"{axis.units} {kind}. Use a width of at least 1/{axis.units}."
        )
    for width in widths - {1}:
        model.check_width(width)
