"""What a site allows: the code that its node runs, and the responses that leave it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fedpace.client.rules import Rules
from fedpace.client.sample_cache import stored_samples
from fedpace.common.data.dataset import Dataset
from fedpace.common.errors import InputError
from fedpace.common.files import file_sha256
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.model.identity import PRETRAINED, ModelId
from fedpace.common.objective import ObjectiveFile
from fedpace.common.plugins import Plugin, imported_files, imports_digest
from fedpace.common.protocol.handshake import LabelStats, SetupResponse
from fedpace.common.protocol.messages import ModelSpec, PluginId, Request, Response, RpcFailure
from fedpace.common.protocol.training import TrainRequest, TrainResult, examples_seen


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
    rules: Rules | None = None
    """Those of its policy file, if it has one."""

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
        self.check_digests(model, objective, part)
        options = dict(spec.objective.options) if spec.objective else {}
        return AllowedCode(model, ObjectiveFile(objective, options) if objective else None, part)

    def check_digests(self, *names: str | None) -> None:
        """Refuse code whose file, or any of the user's modules that it imports, is not listed."""
        if not self.rules or self.rules.allowed_code is None:
            return
        files = [code.file for code in map(Plugin.named, names) if code]
        for file in [*files, *map(Path, imported_files(*names))]:
            if (digest := file_sha256(file)) not in self.rules.allowed_code:
                cause = f"{file.name} has the digest {digest}, which is not listed."
                raise self.rules.broken("allowed_code", cause)

    def filter_response(self, request: Request, response: Response, dataset: Dataset) -> Response:
        """Return what may leave of an answer, for the rules that depend on how it turned out."""
        if not (rules := self.rules):
            return response
        match response.content, request.content:
            case SetupResponse() as setup, _:
                if rules.needs_dp_sgd and setup.keeps_statistics:
                    rule = "require_dp_sgd" if rules.require_dp_sgd else "epsilon"
                    raise rules.broken(rule, "the model keeps statistics that get no noise.")
                if min(setup.targets.counts.values(), default=rules.min_rows) < rules.min_rows:
                    return replace(
                        response, content=setup.model_copy(update={"targets": LabelStats()})
                    )
            case TrainResult() as result, TrainRequest(dp_sgd=None, pool=None) as task:
                rows = len(stored_samples(dataset, task.user, "train").y)
                if 0 < examples_seen(result.steps, rows, task.batch_size) < rules.min_rows:
                    # Its deadline came first, so it counts as a straggler that did no work.
                    return Response(TrainResult(steps=0, loss=0, seconds=result.seconds))
        return response

    def told_of(self, error: Exception) -> str:
        """Return what the server may learn of an error. One from the model may quote a sample."""
        if self.rules and not isinstance(error, InputError):
            return "The node failed. Its own output and its audit log have the cause."
        return RpcFailure.because_of(error).reason

    def _model(self, wanted: ModelId) -> str:
        if wanted.source_sha256 is None and wanted.name in ARCHITECTURES:
            return wanted.name
        if wanted.name == PRETRAINED:
            return self._pretrained(wanted)
        if self.model is None:
            form = f"FILE.py:{wanted.name}" if wanted.name else "FILE.keras"
            raise _not_named("model", f"--model {form}")
        if ModelId.of(self.model) != wanted:
            raise _differs("model", self.model)
        return self.model

    def _pretrained(self, wanted: ModelId) -> str:
        if self.model is None:
            raise InputError(
                "The server uses a pretrained model, and a node loads only one that its operator "
                "names. Start the client with --model hf://OWNER/NAME, or with the model's folder."
            )
        if (own := ModelId.of(self.model)) != wanted:
            raise InputError(
                f"The node's model {self.model} has other weights or files than the server's: "
                f"their digests start with {str(own.source_sha256)[:12]} and "
                f"{str(wanted.source_sha256)[:12]}. Give both the same hf://OWNER/NAME@REVISION, "
                "or copies of one folder."
            )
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
