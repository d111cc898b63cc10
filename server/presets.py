"""The algorithms by name, for a ServerApp of your own."""

from pathlib import Path
from typing import Any, ClassVar

from common.config import Algorithm
from common.settings import anchor_paths, flatten, to_config
from server.strategy import FederatedStrategy


class Preset(FederatedStrategy):
    name: ClassVar[str]

    def __init__(self, *, num_nodes: int | None = None, **settings: Any) -> None:
        """Takes the keys of [algorithm] directly and the config's other tables as dictionaries:
        `FedProx(mu=0.1, seed=3, train={"lr": 0.01})`. It waits for `num_nodes` nodes."""
        flat = {
            f"algorithm.{key}" if key in Algorithm.model_fields else key: value
            for key, value in flatten(settings).items()
        }
        config = to_config(anchor_paths(flat, Path.cwd()) | {"algorithm.name": self.name})
        super().__init__(config, num_nodes)


class FedAvg(Preset):
    """McMahan et al. 2017: no proximal term, and partial work is dropped."""

    name = "fedavg"


class FedProx(Preset):
    """Li et al. 2020: a proximal term, and partial work is kept."""

    name = "fedprox"


class FedSGD(Preset):
    """McMahan et al. 2017: one full-batch step for each user."""

    name = "fedsgd"


class FedAvgM(Preset):
    """Hsu, Qi and Brown 2019: momentum on the server."""

    name = "fedavgm"


class FedAdam(Preset):
    """Reddi et al. 2021: Adam on the server."""

    name = "fedadam"


class FedYogi(Preset):
    """Reddi et al. 2021: Yogi on the server."""

    name = "fedyogi"


class FedAdagrad(Preset):
    """Reddi et al. 2021: Adagrad on the server."""

    name = "fedadagrad"


class FedNova(Preset):
    """Wang et al. 2020: each change is divided by its steps, and partial work is kept."""

    name = "fednova"


class Scaffold(Preset):
    """Karimireddy et al. 2020: control variates, and partial work is kept."""

    name = "scaffold"
