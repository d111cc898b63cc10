"""What a site allows: the code that its node runs, and the responses that leave it."""

from dataclasses import dataclass
from typing import NamedTuple

from fedpace.common.errors import InputError
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.identity import ModelId
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import imported_files, imports_digest
from fedpace.common.protocol.messages import ModelSpec, PluginId, Request, Response


class AllowedCode(NamedTuple):
    """The code of a run, by its names on this machine."""

    model: str
    objective: ObjectiveFile | None
    part: str | None


@dataclass(frozen=True)
class SitePolicy:
    """A site's rules. A node runs only the custom code that its operator names here."""

    model: str | None = None
    objective: str | None = None
    part: str | None = None

    def allow_code(self, spec: ModelSpec) -> AllowedCode:
        """Return the node's copies of a run's code. Refuse any that it lacks or that differ."""
        model = self._model(spec.id)
        objective = _allowed(self.objective, spec.objective, "objective", "--objective")
        part = _allowed(self.part, spec.part, "client part", "--part")
        if imports_digest(model, objective, part) != spec.imports_sha256:
            found = ", ".join(imported_files(model, objective, part)) or "none found"
            raise InputError(
                f"The modules that the node's custom code imports ({found}) differ from the "
                "server's. Give both the same files."
            )
        options = dict(spec.objective.options) if spec.objective else {}
        return AllowedCode(model, ObjectiveFile(objective, options) if objective else None, part)

    def filter_response(self, request: Request, response: Response) -> Response:
        """Return what may leave the site. Every response passes here, and by default all of it
        may leave."""
        return response

    def _model(self, wanted: ModelId) -> str:
        if wanted.source_sha256 is None and wanted.name in ARCHITECTURES:
            return wanted.name
        if self.model is None:
            form = f"FILE.py:{wanted.name}" if wanted.name else "FILE.keras"
            raise _not_named("model", f"--model {form}")
        if ModelId.of(self.model) != wanted:
            raise _differs("model", self.model)
        return self.model


def _allowed(name: str | None, wanted: PluginId | None, kind: str, flag: str) -> str | None:
    if wanted is None:
        return None
    if name is None:
        raise _not_named(kind, f"{flag} FILE.py:{wanted.name}")
    if PluginId.of(name, dict(wanted.options), kind) != wanted:
        raise _differs(kind, name)
    return name


def _not_named(kind: str, flag: str) -> InputError:
    return InputError(
        f"The server uses a custom {kind}, and a node loads only code that its operator names. "
        f"Start the client with {flag}."
    )


def _differs(kind: str, name: str) -> InputError:
    return InputError(
        f"The node's {kind} {name} differs from the server's. Give both the same file."
    )
