"""Training the runs that a search asks for, each only once."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedpace.advice.methods import title_of
from fedpace.advice.record import AdviceRecord, Outcome, Profile
from fedpace.common.config import Config
from fedpace.common.config.settings import Settings, to_config
from fedpace.common.errors import InputError, RunError
from fedpace.common.protocol.messages import NUMERICS_VERSION
from fedpace.common.tasks.metrics import column
from fedpace.runs.pool import Pool
from fedpace.runs.worker import JobResult, RunJob
from fedpace.runs.worker_progress import RunProgress
from fedpace.server.storage import run_record, user_table
from fedpace.server.storage.run_record import RunRecord, Runtime
from fedpace.server.storage.tables import read_ledger, read_rounds
from fedpace.studies import measures
from fedpace.studies.identity import FREE_KEYS, Digests, changed_settings

RUNNING = "running"
QUANTILES, LAST_EVALUATIONS = 200, 3


class Trials:
    """A runner of trials. It keeps their outcomes in advice.json, and deletes their folders."""

    def __init__(self, folder: Path, record: AdviceRecord, pool: Pool) -> None:
        self._folder, self._record, self._pool = folder, record, pool
        self._digests = Digests(folder)
        # What was refused is tried again, since the cause may have been put right.
        record.outcomes = {n: o for n, o in record.outcomes.items() if o.status != "refused"}

    def question(self, given: Settings, cohort: int | None) -> str:
        """Return the digest of what is asked. Files count by their content."""
        fixed = {"fixed": sorted(given.keys() - FREE_KEYS), "cohort": cohort}
        return self._digests.of(changed_settings(to_config(given)) | fixed)

    def profile(self, config: Config) -> Profile:
        """Return what a short run shows. Its failure is that of the data or the model."""
        if (name := self._name(config)) not in self._record.profiles:
            for _, result in self._train({name: config}):
                if not self._has_ended(name):
                    raise (InputError if result.bad_input else RunError)(result.error)
            self._record.profiles[name] = _profile_of(self._path(name))
            self._save(name)
        return self._record.profiles[name]

    def outcomes(self, configs: list[Config]) -> list[Outcome]:
        """Return each config's outcome, and train those that have none yet."""
        names, known, errors = list(map(self._name, configs)), self._record.outcomes, []
        wanted = {n: config for n, config in zip(names, configs, strict=True) if n not in known}
        for name, result in self._train(wanted):
            if self._has_ended(name):
                known[name] = _outcome_of(self._path(name))
            elif result.bad_input:
                known[name] = Outcome(status="refused", reason=result.error)
            else:
                errors.append(f"A trial of {title_of(wanted[name])} failed. {result.error}")
                continue
            self._save(name)
        # Leaving the trial out would make the advice depend on the failure.
        if errors:
            raise RunError(f"{errors[0]}\nThe same command tries it again.")
        return [known[name] for name in names]

    def _train(self, configs: dict[str, Config]) -> Iterator[tuple[str, JobResult]]:
        left = {name: config for name, config in configs.items() if not self._has_ended(name)}
        # The command may have been killed between a run's end and its entry in the record.
        yield from ((name, JobResult()) for name in configs if name not in left)
        runtime = Runtime(threads=self._pool.threads_for(len(left)))
        jobs = [
            RunJob(config=config, folder=self._path(name), runtime=runtime, resume=True)
            for name, config in left.items()
        ]
        with RunProgress(jobs) as progress:
            for job, result in self._pool.work(jobs, progress.watch):
                assert job.folder
                progress.finish(job)
                yield job.folder.name, result

    def _name(self, config: Config) -> str:
        return self._digests.of(changed_settings(config) | {"arithmetic": NUMERICS_VERSION})

    def _path(self, name: str) -> Path:
        return self._folder / RUNNING / name

    def _has_ended(self, name: str) -> bool:
        path = self._path(name)
        return (path / run_record.FILE_NAME).exists() and RunRecord.read(path).finished

    def _save(self, name: str) -> None:
        self._record.write(self._folder)
        shutil.rmtree(self._path(name), ignore_errors=True)


def _profile_of(folder: Path) -> Profile:
    run = RunRecord.read(folder)
    sizes = [row.train_samples for row in user_table.read(folder) if row.train_samples]
    (first,) = read_rounds(folder, 1)
    trips = max(1, len(read_ledger(folder, 1, run.ledger_rows)))
    shares = (np.arange(QUANTILES) + 0.5) / QUANTILES
    return Profile(
        users=len(sizes),
        samples=sum(sizes),
        sizes=np.quantile(sizes, shares, method="inverted_cdf").tolist(),
        lr=run.config.train.lr or run.optimizer_keys["lr"],
        optimizer={f"train.{k}": v for k, v in run.optimizer_keys.items() if v and k != "lr"},
        bytes_down=first.bytes_down // trips,
        bytes_up=first.bytes_up // trips,
        metric=run.score,
    )


def _outcome_of(folder: Path) -> Outcome:
    run = RunRecord.read(folder)
    if run.status == "diverged":
        return Outcome(status="diverged")
    if not any(row.weight for row in read_ledger(folder, run.rounds_done, run.ledger_rows)):
        return Outcome(status="untrained")
    rounds, is_personal = read_rounds(folder, run.rounds_done), run.config.has_personal_models
    final = rounds[int(len(rounds) * (1 - measures.FINAL_SHARE)) :]

    def last(name: str) -> float | None:
        values = [getattr(row, column(name, is_personal), None) for row in final]
        known = [value for value in values if value is not None][-LAST_EVALUATIONS:]
        return sum(known) / len(known) if known and all(map(math.isfinite, known)) else None

    score, loss = last(run.score.validation), last("validation_loss")
    return Outcome(status="complete", score=score, loss=loss)
