"""One contender's go at one workload, with the data and cohorts that all contenders share."""

from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import h5py

from benchmarks.speed.workloads import Workload
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.schema import Schema
from fedpace.common.data.tff_layout import find_pair, group_name
from fedpace.common.seeding import draw
from fedpace.server.trips import TripPlan, plan_trips


@dataclass(frozen=True)
class Trial:
    workload: Workload
    data: Path
    folder: Path
    """Empty at the start, and removed at the end."""
    scored: bool

    def cohorts(self) -> list[list[TripPlan]]:
        config, sizes = self.workload.config(), _train_sizes(self.data)
        users, plans = sorted(sizes)[: self.workload.nodes], []
        for number in range(1, config.rounds + 1):
            drawn = draw(config.seed, "cohort", number, len(users), config.cohort)
            plans.append(plan_trips(config, number, [users[index] for index in drawn], sizes))
        return plans

    def users(self) -> int:
        return len(sorted(_train_sizes(self.data))[: self.workload.nodes])

    def schema(self) -> Schema:
        with closing(Dataset.open(self.data)) as dataset:
            return dataset.schema

    def data_for_fedpace(self) -> Path:
        """fedpace always evaluates its first and last round, so unscored it gets one test user."""
        if self.scored:
            return self.data
        folder = self.folder / "data"
        folder.mkdir()
        users = sorted(_train_sizes(self.data))
        train, test = find_pair(self.data)
        _copy_users(test, folder / "test.h5", users[:1])
        if self.workload.nodes:
            _copy_users(train, folder / "train.h5", users[: self.workload.nodes])
        else:
            (folder / "train.h5").symlink_to(train)
        return folder


@cache
def _train_sizes(data: Path) -> dict[str, int]:
    with closing(Dataset.open(data)) as dataset:
        sizes = {user: len(dataset.stored(user, "train").y) for user in dataset.users}
    return {user: size for user, size in sizes.items() if size}


def _copy_users(source: Path, target: Path, users: list[str]) -> None:
    with h5py.File(source, "r", locking=False) as old, h5py.File(target, "w") as new:
        new.attrs.update(old.attrs)
        examples = new.create_group("examples")
        for name in map(group_name, users):
            if name in old["examples"]:
                old.copy(old["examples"][name], examples)
