"""The whole config, with the defaults that one table takes from another."""

import math
import sys
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from fedpace.common.config import conflicts
from fedpace.common.config.algorithm import PRESETS, SUBMODEL_RULES, Algorithm
from fedpace.common.config.base import Section
from fedpace.common.config.fleet import Fleet
from fedpace.common.config.privacy import Privacy
from fedpace.common.config.sections import (
    ROUND_LIMIT,
    Compression,
    Data,
    Evaluation,
    Faults,
    Log,
    Measure,
    Model,
    Nodes,
    Selection,
    Stop,
    Stragglers,
)
from fedpace.common.config.submodel import Submodel
from fedpace.common.config.train import TUNING_LR, Train
from fedpace.common.plugins import Plugin

ROUNDS, CONCURRENCY = 200, 20
FEDSGD = {"epochs": None, "steps": 1, "batch_size": "full"}


class Config(Section):
    """An experiment's settings."""

    seed: Annotated[int, Field(ge=0)] = 0
    """The seed of the initial model, cohorts, batches, dropout, drawn stragglers and the assignment
    of users to nodes."""
    rounds: Annotated[int, Field(ge=0, le=ROUND_LIMIT)] = ROUNDS
    """The number of rounds. With 0, the untrained model is written. Under `stop.fleet_seconds`
    there is no limit by default."""
    data: Data = Data()
    model: Model = Model()
    algorithm: Algorithm = Algorithm()
    train: Train = Train()
    selection: Selection = Selection()
    stragglers: Stragglers = Stragglers()
    submodel: Submodel = Submodel()
    fleet: Fleet = Fleet()
    faults: Faults = Faults()
    privacy: Privacy = Privacy()
    compression: Compression = Compression()
    eval: Evaluation = Evaluation()
    measure: Measure = Measure()
    stop: Stop = Stop()
    nodes: Nodes = Nodes()
    log: Log = Log()

    @model_validator(mode="before")
    @classmethod
    def _defaults_from_other_tables(cls, given: dict[str, Any]) -> dict[str, Any]:
        algorithm, train = given.get("algorithm", {}), given.get("train", {})
        name = str(algorithm.get("name")).lower()
        if given.get("stop", {}).get("fleet_seconds"):
            given = {"rounds": ROUND_LIMIT} | given
        schedule = algorithm.get("schedule") or PRESETS.get(name, {}).get("schedule")
        if schedule in ("fedbuff", "fedasync"):
            train = {"concurrency": CONCURRENCY} | train
        if schedule == "fedasync":
            train = {"clients_per_round": 1} | train
        if rule := SUBMODEL_RULES.get(name):
            given = given | {"submodel": {"rule": rule} | given.get("submodel", {})}
        if name == "fedsgd":
            for key in (
                key for key, value in FEDSGD.items() if str(train.get(key, value)) != str(value)
            ):
                raise ValueError(
                    f"fedsgd takes one step on a full batch, so train.{key} cannot be "
                    f"{train[key]}. Leave it out, or use fedavg."
                )
            train = train | FEDSGD
        is_custom = Plugin.named(str(given.get("model", {}).get("name")))
        if is_custom and not train.keys() & {"optimizer", "lr", "momentum"}:
            train = train | {"optimizer": "compiled"}
        if given.get("model", {}).get("tune") == "all":
            train = {"lr": TUNING_LR.get(str(train.get("optimizer", "sgd")))} | train
        if train.get("lr_schedule", "constant") != "constant":
            rounds = given.get("rounds", ROUNDS)
            train = {"lr_decay_rounds": 1 if str(rounds) == "0" else rounds} | train
        privacy = given.get("privacy", {})
        if privacy.get("clip") is not None and privacy.get("unit") != "sample":
            algorithm = {"weighting": "uniform"} | algorithm
        return given | {"algorithm": algorithm, "train": train}

    @model_validator(mode="after")
    def _tables_agree(self) -> Self:
        conflicts.check(self)
        return self

    @property
    def needs_complete_graph(self) -> bool:
        """Whether all users must be neighbours in secure aggregation. Under differential privacy a
        user's data must not decide whether the others stay connected, which it could if its size
        or its personal model decides whether its update is dropped."""
        is_dropped = self.stragglers.deadline and self.algorithm.partial_work == "drop"
        is_sized = not self.train.steps and (is_dropped or self.stragglers.share)
        may_diverge = self.algorithm.personal == "ditto"
        return bool(self.privacy.method == "gaussian" and (is_sized or may_diverge))

    @property
    def has_personal_models(self) -> bool:
        """Whether users are also scored with personal models."""
        return self.algorithm.personal != "none" or self.eval.finetune_epochs > 0

    @property
    def trains_alone(self) -> bool:
        """Whether users' models or work differ so that no two can share a call of the engine."""
        return bool(self.submodel.is_on or self.faults.share or self.train.planner)

    @property
    def draw_seed(self) -> int | None:
        """The seed of draws among users, or None if they are secret. Sampling adds to privacy only
        while nobody can work out who was drawn."""
        is_secret = self.privacy.noise == "secret" and self.privacy.method == "gaussian"
        return None if is_secret else self.seed

    @property
    def cohort(self) -> int:
        """The number of users that a synchronous round asks."""
        return math.ceil(self.train.clients_per_round * (1 + self.fleet.over_selection) - 1e-9)

    @property
    def most_accepted(self) -> int:
        """The most updates that a synchronous round accepts. Only over-selection sets a limit."""
        return self.train.clients_per_round if self.fleet.over_selection else sys.maxsize

    def with_values(self, **tables: dict[str, Any]) -> Self:
        """Return a copy with values that need no check, such as a default that has become known."""
        changed = {name: getattr(self, name).model_copy(update=new) for name, new in tables.items()}
        return self.model_copy(update=changed)

    def evaluates(self, round_number: int) -> bool:
        """Return whether that round is due for an evaluation."""
        return round_number in (1, self.rounds) or round_number % self.eval.every == 0
