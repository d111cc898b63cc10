"""What users' own models start from now. Only building them shows that, and their mistakes."""

from collections.abc import Iterable

from fedpace.common.config import Config
from fedpace.common.console import err
from fedpace.common.errors import InputError
from fedpace.common.plugins import Plugin
from fedpace.runs.worker_pool import RunJob, WorkerPool
from fedpace.server.storage.run_record import RunRecord


class Starts:
    def __init__(self, pool: WorkerPool) -> None:
        self._pool = pool
        self._digests: dict[object, str | None] = {}

    def build(self, configs: Iterable[Config]) -> None:
        """Raises InputError for the first model that is at fault."""
        wanted = (
            config
            for config in configs
            if Plugin.named(config.model.name)
            or config.model.weights
            or config.train.objective
            or config.algorithm.personal in ("fedper", "fedbn")
        )
        tasks = {_key(c): RunJob(config=c) for c in wanted if _key(c) not in self._digests}
        if tasks and not self._digests:
            err.print("Building the model, to check it and its initial weights.")
        for task, outcome in self._pool.work(tasks.values()):
            if outcome.bad_input:
                raise InputError(outcome.error)
            self._digests[_key(task.config)] = outcome.initial_sha256

    def other_than(self, record: RunRecord, config: Config) -> str | None:
        """The digest of the config's initial weights, if they are not those of that run."""
        if record.initial_sha256 is None:
            return None
        self.build([config])
        found = self._digests.get(_key(config))
        return None if found == record.initial_sha256 else found


def _key(config: Config) -> object:
    return (
        config.model,
        config.data,
        config.seed,
        config.train.engine,
        config.train.optimizer,
        config.eval.metric,
        config.eval.better,
        config.train.objective,
        repr(config.train.options),
        config.algorithm.personal,
        config.algorithm.personal_layers,
    )
