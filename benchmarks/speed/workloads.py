"""The work that is timed, in fedpace's settings."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedpace.common.config import Config
from fedpace.common.config.settings import Settings, to_config

MEGABYTE_MODEL = f"{Path(__file__).with_name('megabyte_model.py')}:build"
BACKBONES = Path(__file__).with_name("backbone_models.py")
DENSE_MODEL = f"{Path(__file__).with_name('dense_model.py')}:build"


@dataclass(frozen=True)
class Workload:
    data: str
    """The option that names its dataset."""
    model: str
    rounds: int
    cohort: int = 10
    batch_size: int = 20
    lr: float = 0.1
    epochs: int | None = None
    steps: int | None = None
    algorithm: str = "fedavg"
    nodes: int | None = None
    """For a cluster. The dataset is cut to that many users, so each node trains one a round."""
    scored: bool = False
    """Whether its first run measures accuracy."""
    gpu: bool = False

    def settings(self) -> Settings:
        settings = {
            "rounds": self.rounds,
            "model.name": self.model,
            "algorithm.name": self.algorithm,
            "train.clients_per_round": self.nodes or self.cohort,
            "train.batch_size": self.batch_size,
            "train.lr": self.lr,
        }
        if self.gpu:
            settings |= {"train.engine": "jax", "train.device": "gpu"}
        if self.steps:
            # A peer is handed only the samples of these steps, and weights a user by those.
            return settings | {"train.steps": self.steps, "algorithm.weighting": "work"}
        return settings | {"train.epochs": self.epochs}

    def config(self) -> Config:
        return to_config(self.settings())


_A = Workload("femnist", "cnn", rounds=4, epochs=1, scored=True)
_B = Workload("femnist", "softmax", rounds=8, batch_size=10, lr=0.01, epochs=20, scored=True)
# Fixed steps, so that the work is the same whoever is drawn.
_POPULATION = Workload("femnist", "softmax", rounds=30, batch_size=10, lr=0.01, steps=400)
_COHORT = Workload("femnist_all", "cnn", rounds=1, steps=1)

WORKLOADS = {
    "A": _A,
    "A-fedprox": replace(_A, algorithm="fedprox", scored=False),
    "B": _B,
    "dense": Workload("femnist", DENSE_MODEL, rounds=8, lr=0.05, epochs=5, scored=True),
    "gpu-A": replace(_A, rounds=30, gpu=True),
    "gpu-A-100": replace(_A, rounds=8, cohort=100, gpu=True),
    "gpu-B": replace(_B, rounds=6, gpu=True),
    "celeba-cnn": Workload("celeba", "celeba-cnn", rounds=3, batch_size=10, epochs=1, scored=True),
    # Not scored: that would take longer than these few steps, which teach it next to nothing.
    "char-lstm": Workload(
        "shakespeare", "char-lstm", rounds=3, cohort=4, batch_size=10, lr=0.8, steps=4
    ),
    "3-nodes": Workload("femnist", MEGABYTE_MODEL, rounds=50, steps=1, nodes=3),
    "10-nodes": Workload("femnist", "leaf-cnn", rounds=50, steps=1, nodes=10),
    "small-backbone": Workload("femnist", f"{BACKBONES}:small", rounds=100, steps=1, nodes=2),
    "large-backbone": Workload("femnist", f"{BACKBONES}:large", rounds=100, steps=1, nodes=2),
    "few-users": _POPULATION,
    "all-users": replace(_POPULATION, data="femnist_all"),
    "cohort-10": replace(_COHORT, rounds=8),
    "cohort-100": replace(_COHORT, cohort=100, rounds=2),
    "cohort-1000": replace(_COHORT, cohort=1000),
    "evaluation": replace(_COHORT, scored=True),
}
