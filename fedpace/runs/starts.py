"""Building custom models in worker processes, to find their errors and their initial weights."""

from collections.abc import Iterable

from fedpace.common.config import Config
from fedpace.common.console import err
from fedpace.common.errors import InputError
from fedpace.common.plugins import Plugin
from fedpace.runs.pool import Pool
from fedpace.runs.worker import RunJob
from fedpace.server.storage.run_record import RunRecord


class InitialWeights:
    """A cache of the digests of the initial weights that configs start from."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._digests: dict[object, str | None] = {}

    def build(self, configs: Iterable[Config]) -> None:
        """Build each model that needs checking, and raise `InputError` for the first faulty one."""
        wanted = (
            config
            for config in configs
            if Plugin.named(config.model.name)
            or config.model.weights
            or config.train.objective
            or config.algorithm.personal in ("fedper", "fedbn")
        )
        jobs = {_key(c): RunJob(config=c) for c in wanted if _key(c) not in self._digests}
        if jobs and not self._digests:
            err.print("Building the model, to check it and its initial weights.")
        for job, result in self._pool.work(jobs.values()):
            if result.bad_input:
                raise InputError(result.error)
            self._digests[_key(job.config)] = result.initial_sha256

    def other_than(self, record: RunRecord, config: Config) -> str | None:
        """Return the digest of the config's initial weights if it differs from the run's."""
        if record.initial_sha256 is None:
            return None
        self.build([config])
        found = self._digests.get(_key(config))
        return None if found == record.initial_sha256 else found


def _key(config: Config) -> object:
    """Return the settings that can change how a model is built or whether it is valid."""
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
