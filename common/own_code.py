"""Things that users define in files of their own, named as file.py:thing."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from common.errors import InputError


def source_digest(path: Path, kind: str) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read the {kind} file {path}: {error.strerror}.") from error


def load_module(path: Path, kind: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"fedpace_{kind}_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # Last, so that the file finds its neighbours and they shadow nothing.
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.pop()
    return module
