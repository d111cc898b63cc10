"""Content digests of the models and functions that a script or a notebook defines."""

import dis
import hashlib
import io
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fedpace.common.plugin_imports import is_library


def is_user_code(value: Any) -> bool:
    """Return whether a module, class or function is the user's, which a worker cannot import."""
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return bool(file) and not is_library(module.__name__, [str(file)])


def is_model(value: Any) -> bool:
    """Return whether a value is a Keras model, without importing Keras."""
    return "keras" in sys.modules and isinstance(value, sys.modules["keras"].Model)


def digest_of(value: Any) -> str:
    """Return a digest that stays the same when a cell is run again, unlike that of a saved file."""
    _StablePickler(description := io.BytesIO()).dump(value)
    return hashlib.sha256(description.getvalue()).hexdigest()


class _StablePickler(pickle.Pickler):
    """A pickler that leaves out file names, line numbers and Keras's name counters."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)
        self.fast, self._seen = True, dict[int, Any]()

    def reducer_override(self, value: Any) -> Any:
        if is_model(value):
            import keras

            config = repr(keras.saving.serialize_keras_object(value))
            return str, (
                (
                    re.sub(r"(?<=[a-z])_\d+|'shared_object_id': \d+", "", config),
                    value.get_weights(),
                ),
            )
        if isinstance(value, CodeType):
            constants = [
                sorted(map(repr, c)) if type(c) is frozenset else c for c in value.co_consts
            ]
            return str, ((value.co_code, value.co_names, constants),)
        if isinstance(value, ModuleType):
            source = Path(value.__file__ or "").read_bytes() if _has_source(value) else b""
            return str, ((value.__name__, source),)
        if value is str or not isinstance(value, type | FunctionType):
            return NotImplemented
        if not is_user_code(value):
            return str, (f"{value.__module__}.{value.__qualname__}",)
        if id(value) in self._seen:
            return str, (value.__name__,)
        self._seen[id(value)] = value
        return str, ((value.__name__, _contents(value)),)


def _has_source(module: ModuleType) -> bool:
    return is_user_code(module) and bool(getattr(module, "__file__", None))


def _contents(value: Any) -> Any:
    if isinstance(value, type):
        members = {
            name: getattr(value, "__func__", getattr(value, "fget", value))
            for name, value in vars(value).items()
        }
        public = {n: v for n, v in members.items() if callable(v) or not n.startswith("_")}
        return value.__bases__, public
    used = {
        name: value.__globals__[name]
        for name in _global_names(value.__code__)
        if name in value.__globals__
    }
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used


def _global_names(code: CodeType) -> Iterator[str]:
    """Yield the global names that the code, or any function inside it, reads."""
    yield from (
        op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, CodeType) else ()
