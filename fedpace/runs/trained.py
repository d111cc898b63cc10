"""The global model in a folder: a run's, that of its last checkpoint, or a site's result."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fedpace.common.data.schema import Schema
from fedpace.common.errors import InputError, summarize_error
from fedpace.common.files import file_sha256
from fedpace.common.model.backends import load_backend, loaded_backend
from fedpace.common.model.global_model import BuildOptions, saved_model
from fedpace.common.model.identity import ModelId
from fedpace.common.model.keras_model import KerasModel, build_learner
from fedpace.common.model.options import ModelOptions
from fedpace.common.model.text import TextEncoder, Texts
from fedpace.common.plugins import Plugin, wrap_user_errors
from fedpace.common.protocol.messages import EngineId
from fedpace.common.site_result import SiteResult
from fedpace.data_prep.source import Array
from fedpace.server.storage import checkpoint, tables
from fedpace.server.storage.migrations import without_frozen
from fedpace.server.storage.run_record import RunRecord

BATCH = 128


class SavedModel(NamedTuple):
    """A model's file, and what it takes to build the model if Keras cannot load it."""

    file: Path
    name: str
    id: ModelId | None
    engine: str
    seed: int
    width: float
    outputs: str | None
    options: ModelOptions

    @classmethod
    def of_run(cls, run: Path, record: RunRecord, schema: Schema, scratch: Path) -> Self:
        """Return a run's final model, or else save that of its checkpoint in `scratch`."""
        config, name = record.config, record.config.model.name or schema.default_model
        file, width = saved_model(run), record.width
        if not file.exists():
            file, width = _save_checkpoint(run, record, name, schema, scratch)
        return cls(
            file,
            name,
            record.model,
            config.train.engine,
            config.seed,
            width,
            record.outputs,
            config.model.options,
        )

    @classmethod
    def of_site(cls, folder: Path, result: SiteResult) -> Self:
        """Return the model that a site has received."""
        if not (file := saved_model(folder)).exists() or file_sha256(file) != result.file_sha256:
            raise InputError(f"{file} is missing, or is not the one of result.json. Put it back.")
        facts = result.model, result.engine, result.seed, result.width, result.outputs
        return cls(file, result.model_name, *facts, result.options)

    def keras_model(self, schema: Schema) -> Any:
        """Return the model as Keras has it."""
        # A saved model opens on either backend.
        load_backend(backend := loaded_backend() or self.engine)
        from fedpace.common.model.learning import building

        name, model = self.name, None
        # Custom layers need their classes, which only the model's own file has.
        try:
            model = building.load_saved(self.file, compile=False)
        except Exception as error:
            if not Plugin.named(name):
                raise InputError(f"Cannot load {self.file}. {summarize_error(error)}") from error
        if model is None:
            if ModelId.of(name) != self.id:
                raise InputError(
                    f"The model {name} has changed since the run, and {self.file.name} cannot be "
                    "loaded without its custom layers. Restore the original."
                )
            engine = EngineId(name=backend)
            model = build_learner(
                name, schema, self.seed, engine, width=self.width, options=self.options
            ).model
            with self._wrap_errors():
                model.optimizer = None
                model.load_weights(self.file)
        return model

    def load(self, schema: Schema) -> "Predictor":
        """Return the model as a function from samples and their texts to logits."""
        model = self.keras_model(schema)
        from fedpace.common.model.learning import building, wiring
        from fedpace.common.model.learning.multitask_head import named_head

        head = named_head(self.outputs, schema)
        text = building.text_encoder(str(self.file.with_suffix(".keras")), schema, self.options)
        taken = text.schema if text else schema

        def outputs(x: Array) -> Array:
            with self._wrap_errors():
                given = wiring.call(model, taken, x, training=False)
                return np.asarray(head.logits(wiring.joined(model, taken, given)), np.float32)

        return Predictor(outputs, text)

    def _wrap_errors(self) -> AbstractContextManager[None]:
        return wrap_user_errors(f"The model in {self.file} fails", self.name)


class Predictor(NamedTuple):
    """A loaded model."""

    batch: Callable[[Array], Array]
    text: TextEncoder | None

    def __call__(self, x: Array, texts: Texts) -> Array:
        """Return the logits of any number of samples."""
        x = self.text(x, texts) if self.text else x
        return np.concatenate([self.batch(x[i : i + BATCH]) for i in range(0, len(x), BATCH)])


def _save_checkpoint(
    run: Path, record: RunRecord, name: str, schema: Schema, scratch: Path
) -> tuple[Path, float]:
    """Return the file and the width of the model that the run would save if it ended now."""
    engine = EngineId(name=loaded_backend() or record.config.train.engine)
    model = KerasModel(BuildOptions(name, schema, record.config, engine, True))
    if ModelId.of(name) != record.model or record.frozen_sha256 not in (None, model.frozen.sha256):
        raise InputError(f"The model {name} has changed since the run began. Put it back.")
    state = checkpoint.read(run / checkpoint.FILE_NAME)
    weights, width = without_frozen(state, model.frozen, model.trainable.count).weights, 1.0
    if record.widths:
        if any(array.momentum is not None for array in model.structure.arrays):
            raise InputError(
                "The BatchNorm statistics of sub-models are estimated on the nodes when the run "
                "ends, so its checkpoint cannot predict. Finish it with `fedpace resume`."
            )
        rows = tables.read_rounds(run, record.rounds_done)
        scored = (
            w for w in record.widths for row in rows if hasattr(row, record.score.at_width(w))
        )
        width = max(scored, default=min(record.widths))
        weights = model.structure.leading(width).extract(weights)
    model.save(weights, scratch / model.file_name, width)
    return scratch / model.file_name, width
