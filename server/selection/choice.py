"""The selector that a config asks for."""

from collections.abc import Callable

from fedpace.common.config import Config
from fedpace.server.selection.base import CUSTOM_SELECTOR, Selector
from fedpace.server.selection.oort import Oort
from fedpace.server.selection.sampling import PowerOfChoice, Uniform
from fedpace.server.storage.run_record import ALGORITHM_RULES

_BUILT_IN: dict[str, Callable[[Config], Selector]] = {
    "uniform": Uniform,
    "power-of-choice": PowerOfChoice,
}


def selector_for(config: Config, rules: int = ALGORITHM_RULES) -> Selector:
    if (name := config.selection.name) == "oort":
        return Oort(config, caps_sizes=rules > 2)
    return CUSTOM_SELECTOR.load(name) if config.selection.is_custom else _BUILT_IN[name](config)
