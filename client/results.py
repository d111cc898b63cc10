"""The folder of `fedpace client -o`: the run's final model, and how it scores at this site."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from fedpace.client.comparison import BlockScores, compared
from fedpace.client.engines.base import Engine
from fedpace.common import site_result
from fedpace.common.config import Config
from fedpace.common.config.sections import Model
from fedpace.common.console import out
from fedpace.common.data import schema_file
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError
from fedpace.common.files import file_sha256, write_atomically, write_record
from fedpace.common.model.global_model import (
    MODEL_FILE,
    WEIGHTS_FILE,
    BuildOptions,
    GlobalModel,
    ModelMaker,
)
from fedpace.common.model.identity import ModelId
from fedpace.common.model.options import ModelOptions
from fedpace.common.model.partition import Frozen
from fedpace.common.model.weights import Weights
from fedpace.common.plugins import Plugin
from fedpace.common.protocol.messages import EngineId
from fedpace.common.protocol.results import FinalModel
from fedpace.common.site_result import SiteResult, SiteScores
from fedpace.common.tasks.metrics import Metric

EARLIER = "earlier"
FILES = MODEL_FILE, WEIGHTS_FILE, schema_file.FILE_NAME, site_result.FILE_NAME


class ResultFolder:
    """A folder with the latest run's result. That of each earlier run moves to a subfolder."""

    def __init__(self, path: Path, make_model: ModelMaker) -> None:
        def build(
            name: str, schema: Schema, _: ModelId, options: ModelOptions, engine: EngineId
        ) -> GlobalModel:
            keys = Model.model_construct(**options.model_dump())
            config = Config().model_copy(update={"model": keys})
            return make_model(BuildOptions(name, schema, config, engine, True))

        # Keras never frees all of a model, so runs that have the same one share it.
        self.path, self._build = path, lru_cache(maxsize=1)(build)
        self.latest: SiteResult | None = None
        """What this process has last received."""
        self._federated: BlockScores | None = None
        if (path / site_result.FILE_NAME).exists():
            SiteResult.read(path)
        elif taken := [name for name in FILES if (path / name).exists()]:
            raise InputError(
                f"{path} already holds {taken[0]}, which is no result. Choose another -o."
            )
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            raise InputError(
                f"Cannot write to {path}: {error.strerror}. Choose another -o."
            ) from error

    def keep(
        self,
        task: FinalModel,
        name: str,
        engine: Engine,
        dataset: Dataset,
        weights_of: Callable[[str], Weights],
        shared: Weights,
        frozen: Weights,
    ) -> None:
        """Save the model, which is built from the site's own code, and score it."""
        scoring, spec = task.scoring, task.scoring.model
        self._federated = scores = BlockScores(engine, dataset, task, weights_of)
        model = self._build(name, dataset.schema, spec.id, spec.options, spec.engine)
        model.frozen = Frozen(dict(zip(model.frozen.by_position, frozen, strict=True)))
        user, *others = scoring.users
        weights = shared if others else weights_of(user)
        self._set_aside(task.run)
        file = self.path / model.file_name
        write_atomically(file, partial(model.save, weights, width=spec.width))
        schema_file.write_schema(self.path, dataset.schema)
        self.latest = SiteResult(
            run=task.run,
            rounds=task.rounds,
            model_name=_absolute(name),
            model=spec.id,
            options=spec.options,
            file_sha256=file_sha256(file),
            engine=spec.engine.name,
            seed=scoring.seed,
            outputs=model.outputs,
            width=spec.width,
            lacks_personal_layers=bool(others and spec.personal and spec.personal.pull is None),
            scores=SiteScores(
                metric=scoring.metric, test_samples=scores.samples, federated=scores.value
            ),
        )
        write_record(self.path / site_result.FILE_NAME, self.latest)
        for stale in {MODEL_FILE, WEIGHTS_FILE} - {model.file_name}:
            (self.path / stale).unlink(missing_ok=True)
        out.print(f"The model is in {self.path}, and `fedpace predict {self.path}` uses it.")

    def compare(self, task: FinalModel, engine: Engine, dataset: Dataset, own: Weights) -> None:
        """Add the score of the model that the site has trained alone."""
        if not (self.latest and self._federated and self.latest.run == task.run):
            return
        metric, alone = task.metric, BlockScores(engine, dataset, task, lambda _: own)
        self.latest.scores = scores = compared(metric, self._federated, alone)
        write_record(self.path / site_result.FILE_NAME, self.latest)
        out.print(_sentences(metric, scores))

    def _set_aside(self, run: str) -> None:
        """Copy another run's result, so that a crash at any moment leaves it whole somewhere."""
        if not (self.path / site_result.FILE_NAME).exists():
            return
        target = self.path / EARLIER / (before := SiteResult.read(self.path).run)
        if before == run or target.exists():
            return
        target.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fedpace-", dir=target.parent) as scratch:
            (copy := Path(scratch, before)).mkdir()
            for name in (name for name in FILES if (self.path / name).exists()):
                shutil.copy2(self.path / name, copy)
            copy.rename(target)


def _absolute(name: str) -> str:
    """Return a model's name such that `predict` finds its file from any folder."""
    code = Plugin.named(name)
    return str(replace(code, file=code.file.resolve())) if code else name


def _sentences(metric: Metric, scores: SiteScores) -> str:
    if not scores.test_samples:
        return "This site has no test samples, so the model has no score here."
    return (
        f"On this site's test samples its {metric.title} is {metric.show(scores.federated)}, and "
        f"that of a model trained here alone is {metric.show(scores.alone)}. {scores.verdict or ''}"
    ).strip()
