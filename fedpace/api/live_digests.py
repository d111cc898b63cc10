"""Telling whether a model or a function in the caller's process is the same as an earlier one."""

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


def is_own(thing: Any) -> bool:
    """Whether the process that trains might not be able to import it."""
    module = thing if isinstance(thing, ModuleType) else sys.modules.get(thing.__module__)
    if module is None or module.__name__ == "__main__":
        return True
    file = getattr(module, "__file__", None)
    return bool(file) and not is_library(module.__name__, [str(file)])


def is_model(given: Any) -> bool:
    return "keras" in sys.modules and isinstance(given, sys.modules["keras"].Model)


def digest_of(given: Any) -> str:
    """The same when a cell is run again, which a pickle or a saved model would not be."""
    _Describer(description := io.BytesIO()).dump(given)
    return hashlib.sha256(description.getvalue()).hexdigest()


class _Describer(pickle.Pickler):
    """Pickles what code does, without the file names, lines and counters that differ each time."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, 4)
        self.fast, self._seen = True, dict[int, Any]()

    def reducer_override(self, thing: Any) -> Any:
        if is_model(thing):
            import keras

            config = repr(keras.saving.serialize_keras_object(thing))
            return str, (
                (
                    re.sub(r"(?<=[a-z])_\d+|'shared_object_id': \d+", "", config),
                    thing.get_weights(),
                ),
            )
        if isinstance(thing, CodeType):
            constants = [
                sorted(map(repr, c)) if type(c) is frozenset else c for c in thing.co_consts
            ]
            return str, ((thing.co_code, thing.co_names, constants),)
        if isinstance(thing, ModuleType):
            source = Path(thing.__file__ or "").read_bytes() if _has_source(thing) else b""
            return str, ((thing.__name__, source),)
        if thing is str or not isinstance(thing, type | FunctionType):
            return NotImplemented
        if not is_own(thing):
            return str, (f"{thing.__module__}.{thing.__qualname__}",)
        if id(thing) in self._seen:
            return str, (thing.__name__,)
        self._seen[id(thing)] = thing
        return str, ((thing.__name__, _contents(thing)),)


def _has_source(module: ModuleType) -> bool:
    return is_own(module) and bool(getattr(module, "__file__", None))


def _contents(thing: Any) -> Any:
    if isinstance(thing, type):
        members = {
            name: getattr(value, "__func__", getattr(value, "fget", value))
            for name, value in vars(thing).items()
        }
        own = {n: v for n, v in members.items() if callable(v) or not n.startswith("_")}
        return thing.__bases__, own
    used = {
        name: thing.__globals__[name]
        for name in _names(thing.__code__)
        if name in thing.__globals__
    }
    cells = [cell.cell_contents for cell in thing.__closure__ or ()]
    return thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, used


def _names(code: CodeType) -> Iterator[str]:
    """The global ones that it or any function inside it reads."""
    yield from (
        op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    )
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()
