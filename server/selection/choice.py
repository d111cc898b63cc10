"""The selector that a config asks for."""

from collections.abc import Callable

from common.config import Config
from server.selection.interface import OWN_SELECTOR, Selector
from server.selection.oort import Oort
from server.selection.power_of_choice import PowerOfChoice
from server.selection.uniform import Uniform
from server.storage.run_record import ALGORITHM_RULES

_BUILT_IN: dict[str, Callable[[Config], Selector]] = {
    "uniform": Uniform,
    "power-of-choice": PowerOfChoice,
}


def selector_for(config: Config, rules: int = ALGORITHM_RULES) -> Selector:
    if (name := config.selection.name) == "oort":
        return Oort(config, caps_sizes=rules > 2)
    return OWN_SELECTOR.load(name) if config.selection.is_own else _BUILT_IN[name](config)
