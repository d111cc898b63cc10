"""A node runs only code that its own operator names, and only if the server has the same."""

from typing import NamedTuple

from fedpace.common.errors import InputError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.identity import ModelId
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import imports_digest
from fedpace.common.protocol.messages import ModelSpec, ObjectiveId


class Permissions(NamedTuple):
    custom_model: str | None
    custom_objective: str | None

    def grant(self, use: ModelSpec) -> tuple[str, ObjectiveFile | None]:
        """The model and the objective, by their names on this machine."""
        model = self._model(use.id)
        objective = self._objective(use.objective) if use.objective else None
        if imports_digest(model, objective.name if objective else None) != use.imports_sha256:
            raise InputError(
                "The modules that the node's model or objective imports differ from the server's. "
                "Give both the same files."
            )
        return model, objective

    def _model(self, model: ModelId) -> str:
        if model.source_sha256 is None and model.name in ARCHITECTURES:
            return model.name
        if self.custom_model is None:
            form = f"FILE.py:{model.name}" if model.name else "FILE.keras"
            raise InputError(
                "The server trains a model from a file, and a node loads only code that its "
                f"operator names. Start the client with --model {form}."
            )
        if ModelId.of(self.custom_model) != model:
            raise InputError(f"The node's model {self.custom_model} differs from the server's.")
        return self.custom_model

    def _objective(self, wanted: ObjectiveId) -> ObjectiveFile:
        if self.custom_objective is None:
            raise InputError(
                "The server trains by an objective from a file, and a node loads only code that "
                f"its operator names. Start the client with --objective FILE.py:{wanted.name}."
            )
        if ObjectiveId.of(self.custom_objective, options := dict(wanted.options)) != wanted:
            raise InputError(
                f"The node's objective {self.custom_objective} differs from the server's."
            )
        return ObjectiveFile(self.custom_objective, options)
