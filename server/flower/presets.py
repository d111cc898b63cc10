"""The algorithms by name, as Flower strategies."""

from pathlib import Path
from typing import Any, ClassVar

from typing_extensions import override

from fedpace.common.config import Algorithm, Config
from fedpace.common.config.settings import anchor_paths, check_nesting, flatten, to_config
from fedpace.server.flower.strategy import FederatedStrategy


class Preset(FederatedStrategy):
    """A strategy for one of the built-in algorithms."""

    name: ClassVar[str]

    def __init__(self, *, num_nodes: int | None = None, **settings: Any) -> None:
        """A strategy takes the keys of [algorithm] directly, and other tables as dictionaries:
        `FedProx(mu=0.1, seed=3, train={"lr": 0.01})`. It waits for `num_nodes` nodes."""
        check_nesting(settings)
        flat = {
            f"algorithm.{key}" if key in Algorithm.model_fields else key: value
            for key, value in flatten(settings).items()
        }
        self._given = anchor_paths(flat, Path.cwd()) | {"algorithm.name": self.name}
        super().__init__(to_config(self._given), num_nodes)

    @override
    def _config_for(self, rounds: int) -> Config:
        config, given = super()._config_for(rounds), self._given
        if given.get("rounds") is not None:
            if int(given["rounds"]) != rounds:
                self._warnings.add(f"rounds is {given['rounds']}, and num_rounds={rounds} decides.")
        elif config.train.lr_decay_rounds and not given.get("train.lr_decay_rounds"):
            train = config.train.model_copy(update={"lr_decay_rounds": max(1, rounds)})
            return config.model_copy(update={"train": train})
        return config


class FedAvg(Preset):
    """FedAvg (McMahan et al. 2017), which has no proximal term and drops partial work."""

    name = "fedavg"


class FedProx(Preset):
    """FedProx (Li et al. 2020), which has a proximal term and keeps partial work."""

    name = "fedprox"


class FedSGD(Preset):
    """FedSGD (McMahan et al. 2017), in which each user takes one full-batch step."""

    name = "fedsgd"


class FedAvgM(Preset):
    """FedAvg with momentum on the server (Hsu, Qi and Brown 2019)."""

    name = "fedavgm"


class FedAdam(Preset):
    """FedAvg with Adam on the server (Reddi et al. 2021)."""

    name = "fedadam"


class FedYogi(Preset):
    """FedAvg with Yogi on the server (Reddi et al. 2021)."""

    name = "fedyogi"


class FedAdagrad(Preset):
    """FedAvg with Adagrad on the server (Reddi et al. 2021)."""

    name = "fedadagrad"


class FedNova(Preset):
    """FedNova (Wang et al. 2020), which divides each delta by its steps and keeps partial work."""

    name = "fednova"


class Scaffold(Preset):
    """SCAFFOLD (Karimireddy et al. 2020), which has control variates and keeps partial work."""

    name = "scaffold"
