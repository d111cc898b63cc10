"""Things that users define in files of their own, named as file.py:thing."""

import hashlib
import importlib.util
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from common.errors import FedpaceError, InputError, gist
from common.own_modules import forget_namesakes, imported_modules


@dataclass(frozen=True)
class OwnCode:
    file: Path
    member: str
    """Empty for a saved Keras model."""

    @classmethod
    def named(cls, name: str | None) -> Self | None:
        """None for any other name, such as that of something built in."""
        if name and name.endswith(".keras"):
            return cls(Path(name), "")
        stem, marker, member = (name or "").rpartition(".py:")
        return cls(Path(f"{stem}.py"), member) if marker else None

    def __str__(self) -> str:
        return f"{self.file}:{self.member}" if self.member else str(self.file)

    def digest(self, kind: str) -> str:
        """`kind` says what the file holds, such as "model"."""
        try:
            return hashlib.sha256(self.file.read_bytes()).hexdigest()
        except OSError as error:
            raise InputError(
                f"Cannot read the {kind} file {self.file}: {error.strerror}."
            ) from error

    def load(self, kind: str) -> Any:
        """Run the file and give its member, or None if it has none of that name."""
        if not self.member:
            raise InputError(
                f"{self.file} is a model, and the {kind} must be written file.py:Class."
            )
        self.digest(kind)
        forget_namesakes(self.file)
        spec = importlib.util.spec_from_file_location(f"fedpace_{kind}_{self.file.stem}", self.file)
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Last, so that the file finds its neighbours and they shadow nothing.
        sys.path.append(str(self.file.parent))
        try:
            with blaming(f"The {kind} {self} fails when it is imported", str(self)):
                spec.loader.exec_module(module)
                return getattr(module, self.member, None)
        finally:
            sys.path.pop()


def imports_digest(*names: str | None) -> str | None:
    """Of the user's modules that the files of those names import, if there are any."""
    files = (code.file for code in map(OwnCode.named, names) if code and code.member)
    modules = {name: path for file in files for name, path in imported_modules(file).items()}
    parts = [
        (name, hashlib.sha256(modules[name].read_bytes()).digest()) for name in sorted(modules)
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None


def short_name(name: str) -> str:
    """Without the file, if there is one."""
    code = OwnCode.named(name)
    return code.member or code.file.stem if code else name


@contextmanager
def blaming(
    failure: str,
    name: str,
    error_type: type[FedpaceError] = InputError,
    sparing: tuple[type[Exception], ...] = (),
) -> Iterator[None]:
    """Turn whatever the code called `name` raises, sys.exit included, into an error that starts
    with `failure`. Those in `sparing` are not its fault, and pass."""
    try:
        yield
    except sparing:
        raise
    except BaseException as error:
        # Ctrl-C reaches no other thread.
        on_main = threading.current_thread() is threading.main_thread()
        if isinstance(error, KeyboardInterrupt) and on_main:
            raise
        raise error_type(f"{failure}{_line(error, name)}: {_describe(error)}") from error


def _line(error: BaseException, name: str) -> str:
    code = OwnCode.named(name)
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if code and Path(frame.f_code.co_filename) == code.file]
    return f", at line {lines[-1]}" if lines else ""


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return (
            f"it calls sys.exit({error.code!r}). Put code that exits or parses arguments under "
            '`if __name__ == "__main__":`.'
        )
    return f"{gist(error).rstrip('. ')}."
