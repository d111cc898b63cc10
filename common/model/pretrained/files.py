"""Finding a pretrained model's files, and identifying them. Only JSON and safetensors are read."""

import hashlib
import json
import os
import re
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fedpace.common.console import err
from fedpace.common.errors import InputError, summarize_error
from fedpace.common.files import file_sha256
from fedpace.common.model.architectures import ARCHITECTURES
from fedpace.common.plugins import Plugin

SCHEME = "hf://"
HUB_NAME = re.compile(
    r"hf://(?P<repository>\w[\w.-]*/\w[\w.-]*?)(@(?P<revision>[\w./-]+))?/?", re.ASCII
)
CONFIG, WEIGHTS, TOKENIZER = "config.json", "model.safetensors", "tokenizer.json"
SETTINGS = (
    "tokenizer_config.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
    "preprocessor_config.json",
)
FILES = (CONFIG, WEIGHTS, TOKENIZER, *SETTINGS)
_LIBRARIES = "keras_hub", "safetensors", "tokenizers", "huggingface_hub"


def is_pretrained(name: str | None) -> bool:
    """Return whether a value of model.name is a model on the hub, or a folder that holds one."""
    return bool(name) and name not in ARCHITECTURES and not Plugin.named(name)


@dataclass(frozen=True)
class ModelFiles:
    """The files of a pretrained model on this machine."""

    name: str
    folder: Path
    revision: str | None
    """Its commit on the hub, unless it was given as a folder."""

    def settings(self, file: str) -> dict[str, Any]:
        """Return what one of its JSON files holds, or nothing if it has no such file."""
        if not (path := self.folder / file).is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise InputError(f"{path} is damaged ({error}). Download the model again.") from error

    def digest(self) -> str:
        """Return a digest of all the files that are read, wherever they are."""
        paths = {file: path for file in FILES if (path := self.folder / file).is_file()}
        stats = {file: path.stat() for file, path in paths.items()}
        parts = {f: _sha256(paths[f], s.st_size, s.st_ctime_ns) for f, s in stats.items()}
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def copy_to(self, target: Path) -> str | None:
        """Copy the files. A model from the hub makes `target` a cache of the hub, and the name of
        its revision there is returned."""
        parts, folder = HUB_NAME.fullmatch(self.name), target
        if parts:
            folder = target / self.folder.relative_to(self.folder.parents[2])
            _listing(folder).parent.mkdir(parents=True)
            shutil.copyfile(_listing(self.folder), _listing(folder))
        for file in (file for file in FILES if (self.folder / file).is_file()):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.folder / file, folder / file)
        return f"{SCHEME}{parts['repository']}@{self.revision}" if parts else None


def _listing(snapshot: Path) -> Path:
    """Return the file by which the hub's library can tell that its cache lacks no file."""
    return snapshot.parents[1] / "trees" / f"{snapshot.name}.json"


def has_pretrained_layers(file: Path) -> bool:
    """Return whether a file is a saved model with layers of keras-hub."""
    if not zipfile.is_zipfile(file):
        return False
    with zipfile.ZipFile(file) as archive:
        return CONFIG in archive.namelist() and b'"keras_hub.' in archive.read(CONFIG)


@lru_cache(maxsize=64)
def _sha256(path: Path, size: int, changed: int) -> str:
    return file_sha256(path)


def check_installed(subject: str) -> None:
    """Raise InputError unless the extra for pretrained models is installed."""
    if not all(map(find_spec, _LIBRARIES)):
        raise InputError(
            f"{subject} needs fedpace's extra [pretrained], which is not installed. Run: pip "
            "install 'fedpace[pretrained]'"
        )


def locate(name: str) -> ModelFiles:
    """Return a model's files. The hub is asked only if this machine does not have them yet."""
    if not (name.startswith(SCHEME) or Path(name).is_dir()):
        raise InputError(
            f"The model {name} is no built-in model and no folder. Give a pretrained model as "
            "hf://OWNER/NAME or as its folder, and your own as file.py:build or a .keras file."
        )
    check_installed(f"The model {name}")
    folder = _snapshot(name) if name.startswith(SCHEME) else Path(name)
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).is_file():
            raise InputError(
                f"The model {name} has no {file}. fedpace reads weights from that one safetensors "
                "file, and never from a pickle such as pytorch_model.bin. Convert it, or choose "
                "another model."
                if file == WEIGHTS
                else f"The model {name} has no {file}, so it is no model in Hugging Face's format. "
                "To go on from a run, give its folder as model.weights."
            )
    return ModelFiles(name, folder, folder.name if name.startswith(SCHEME) else None)


def _snapshot(name: str) -> Path:
    if not (parts := HUB_NAME.fullmatch(name)):
        raise InputError(
            f"{name} names no model. Write hf://OWNER/NAME, or hf://OWNER/NAME@REVISION."
        )
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    fetch = partial(
        hub.snapshot_download,
        parts["repository"],
        revision=parts["revision"],
        allow_patterns=list(FILES),
    )
    with suppress(FileNotFoundError):
        folder = Path(fetch(local_files_only=True))
        if _listing(folder).is_file():
            return folder
    err.print(f"Fetching {name}. Later runs use this machine's copy.")
    try:
        return Path(fetch())
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        remedy = (
            "The hub has no such model or revision, or it needs a login. Check the name, or set "
            "HF_TOKEN"
            if status in (401, 403, 404)
            else "The hub cannot be reached. Download the model elsewhere, and give its folder"
        )
        raise InputError(
            f"Cannot fetch {name}. {remedy}. {summarize_error(error)[:200]}"
        ) from error
