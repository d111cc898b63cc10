"""A run's personal models, as its last checkpoint has them."""

from bisect import bisect_left
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from fedpace.client.data import training_samples
from fedpace.client.encoding import encoded
from fedpace.client.engines.base import Engine
from fedpace.client.engines.registry import keras_engine
from fedpace.client.evaluation import fine_tune
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import MANY_USERS, among
from fedpace.common.environment import STATE_VARIABLE
from fedpace.common.errors import InputError, suggest
from fedpace.common.model.backends import load_backend, loaded_backend
from fedpace.common.model.global_model import BuildOptions
from fedpace.common.model.identity import ModelId
from fedpace.common.model.keras_model import KerasModel
from fedpace.common.model.partition import PERSONAL_WEIGHTS, Frozen, personal_model
from fedpace.common.model.text import TextEncoder, Texts
from fedpace.common.model.weights import Weights, all_finite
from fedpace.common.node_folder import IN_RUN_FOLDER, NodeFolder, default_root
from fedpace.common.objective import CUSTOM_OBJECTIVE, ObjectiveFile
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.protocol.evaluation import FineTuning
from fedpace.common.protocol.messages import EngineId, ModelSpec
from fedpace.data_prep.source import Array
from fedpace.runtimes.nodes import open_dataset
from fedpace.server.population import fingerprint, sizes_fingerprint
from fedpace.server.storage import checkpoint, user_table
from fedpace.server.storage.arrays import FOLDER_NAME, ArrayStores
from fedpace.server.storage.migrations import without_frozen
from fedpace.server.storage.run_record import RunRecord

OWN, UNTRAINED, SHARED = "own", "untrained", "shared"


class PersonalModels:
    """The personal models of a run's users, which are made one at a time."""

    def __init__(self, run: Path, record: RunRecord, schema: Schema, data: str | None) -> None:
        self._run, self._record, self._schema = run, record, schema
        self._data, self._name = data or record.config.data.path, str(record.config.model.name)
        self._users = sorted(row.user for row in user_table.read(run))
        self._known = set(self._users)
        self._state = checkpoint.read(run / checkpoint.FILE_NAME)
        self._store = ArrayStores(run / FOLDER_NAME, self._state)[PERSONAL_WEIGHTS]
        self.user_column = record.dataset.user_column if record.dataset else None
        self.has_own_layers = record.config.algorithm.personal not in ("none", "ditto")
        self._weights_of = lru_cache(maxsize=1)(self._make_weights)

    @property
    def text(self) -> TextEncoder | None:
        """What turns the samples' free text into tokens, if they have any."""
        return self._engine.encoder.text if self._engine.encoder else None

    def outputs(
        self, x: Array, texts: Texts, users: list[str], strict: bool
    ) -> tuple[Array, list[str]]:
        """Return each sample's outputs under its user's model, and which kind of model that was.
        Unless `strict`, an unknown user gets the shared one."""
        names, parts, kinds = np.array(users, object), {}, {}
        x = self._engine.encoder(x, texts) if self._engine.encoder else x
        for user in dict.fromkeys(users):
            if strict and user not in self._known:
                start = max(0, bisect_left(self._users, user) - MANY_USERS)
                near = self._users[start : start + 2 * MANY_USERS]
                raise InputError(
                    f"The run has no user {user!r}. {suggest(user, near)} --shared takes "
                    "the global model for all samples."
                )
            weights = self._weights_of(user) if user in self._known else self._shared
            is_personal = weights is not self._shared
            kinds[user] = OWN if is_personal else UNTRAINED if user in self._known else SHARED
            with wrap_user_errors(f"The model {self._name} fails", self._name):
                parts[user] = iter(self._engine.outputs(weights, x[names == user]))
        return np.array([next(parts[user]) for user in users]), [kinds[user] for user in users]

    def _make_weights(self, user: str) -> Weights:
        weights = personal_model(self._shared, self._record.personal, self._packed(user))
        config, class_weights = self._record.config, self._record.class_weights
        if not (tuning := FineTuning.of(config, ModelSpec(id=ModelId(name="")), class_weights)):
            return weights
        samples = training_samples(
            encoded(self._dataset, self._engine.encoder), tuning.like, user, class_weights
        )
        if not all_finite(weights := fine_tune(self._engine, weights, tuning, user, samples)):
            raise InputError(
                f"The fine-tuning of {user!r} diverges, so its model predicts nothing. Use "
                "--shared."
            )
        return weights

    def _packed(self, user: str) -> Array | None:
        """Return a user's personal weights, from the run folder or from its node's."""
        if (version := self._state.node_states.get(user)) is None or not self._record.personal:
            return self._store.get(user)
        for root in (self._run / IN_RUN_FOLDER, default_root()):
            if state := NodeFolder(root, self._record.id).read(user, version):
                return state[PERSONAL_WEIGHTS]
        raise InputError(
            f"The personal weights of {user!r} stayed on its node. Predict there, with "
            f"{STATE_VARIABLE} set to the node's --state folder, or take the global model with "
            "--shared."
        )

    @cached_property
    def _shared(self) -> Weights:
        if len(self._state.weights) == (count := self._engine.trainable.count):
            return self._state.weights
        return without_frozen(self._state, self._frozen(self._engine.id), count).weights

    def _frozen(self, engine: EngineId) -> Frozen:
        config = self._record.config
        return KerasModel(BuildOptions(self._name, self._schema, config, engine, True)).frozen

    @cached_property
    def _engine(self) -> Engine:
        record, train = self._record, self._record.config.train
        objective = train.objective if record.config.eval.finetune_epochs else None
        if ModelId.of(self._name) != record.model:
            raise InputError(
                f"The model {self._name} has changed since the run, and is needed here. Put it "
                "back."
            )
        if objective and CUSTOM_OBJECTIVE.digest(objective) != record.objective_sha256:
            raise InputError(
                f"The objective {objective} has changed since the run, and is needed. Put it back."
            )
        load_backend(backend := loaded_backend() or train.engine)
        wanted = EngineId(name=backend)
        file = ObjectiveFile(objective, train.options) if objective else None
        engine = keras_engine(
            self._name, self._schema, wanted, file, 1, record.config.model.options
        )
        if record.frozen_sha256 in (None, engine.frozen_sha256):
            return engine
        frozen = self._frozen(wanted)
        if frozen.sha256 != record.frozen_sha256:
            raise InputError(
                f"The frozen weights of {self._name} are not those of the run. Put them back."
            )
        return engine.with_frozen(frozen.arrays, str(frozen.sha256))

    @cached_property
    def _dataset(self) -> Dataset:
        if self._record.dataset and (self._data is None or Path(self._data).exists()):
            dataset = open_dataset(self._data)
            ours = np.fromiter(map(self._known.__contains__, dataset.users), bool)
            (sizes, digests, _), known = (
                dataset.statistics(np.flatnonzero(ours)),
                self._record.dataset,
            )
            described = dataset.schema, among(dataset.users, ours)
            if known.fingerprint == fingerprint(*described, digests) or (
                not known.fingerprint
                and known.sizes_fingerprint == sizes_fingerprint(*described, sizes)
            ):
                return dataset
        raise InputError(
            "A user's model is fine-tuned on its training data, so that needs the run's dataset. "
            "Give it with --data, or take the global model with --shared."
        )
