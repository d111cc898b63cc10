"""Things that users define in files of their own, named as file.py:thing."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import threading
import tokenize
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from fedpace.common.errors import FedpaceError, InputError, gist, suggest
from fedpace.common.plugin_imports import forget_namesakes, imported_modules


@dataclass(frozen=True)
class Plugin:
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
            with wrap_user_errors(f"The {kind} {self} fails when it is imported", str(self)):
                spec.loader.exec_module(module)
                return getattr(module, self.member, None)
        finally:
            sys.path.pop()


def imports_digest(*names: str | None) -> str | None:
    """Of the user's modules that the files of those names import, if there are any."""
    files = (code.file for code in map(Plugin.named, names) if code and code.member)
    modules = {name: path for file in files for name, path in imported_modules(file).items()}
    parts = [
        (name, hashlib.sha256(modules[name].read_bytes()).digest()) for name in sorted(modules)
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None


def short_name(name: str) -> str:
    """Without the file, if there is one."""
    code = Plugin.named(name)
    return code.member or code.file.stem if code else name


@contextmanager
def wrap_user_errors(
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
    code = Plugin.named(name)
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


T = TypeVar("T")


@dataclass(frozen=True)
class PluginType(Generic[T]):
    kind: str
    """Such as "algorithm"."""
    base: type[T]
    hooks: tuple[str, ...]
    options_key: str

    def digest(self, name: str | None) -> str | None:
        code = Plugin.named(name)
        return code.digest(self.kind) if code else None

    def load(self, name: str) -> T:
        code = Plugin.named(name)
        assert code
        found = code.load(self.kind)
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise InputError(
                f"{code.file} has no class {code.member} that derives from "
                f"fedpace.{self.base.__name__}."
            )
        with wrap_user_errors(f"The {self.kind} {code} cannot be made", name):
            made = found()
        if all(getattr(found, hook) is getattr(self.base, hook) for hook in self.hooks):
            refusal = f"{code} defines none of the hooks {', '.join(self.hooks)}."
            raise InputError(" ".join([refusal, *self.uncalled(made, name)]))
        return made

    def check_use(self, made: T, name: str, options: Iterable[str], has_begun: bool) -> list[str]:
        """Refuses a method or an option that would do nothing. It gives warnings instead where the
        run has begun so, and for options where the code may read them under computed names."""
        title, mentioned = Path(name).name, self.names_in(made)
        methods = self.uncalled(made, name)
        unread = [
            f"{self.options_key}.{option} is set, and {title} never mentions {option!r}."
            for option in options
            if option not in mentioned
        ]
        is_certain = all(map(_reads_options_by_name, self._trees(made)))
        if (refusals := methods + unread * is_certain) and not has_begun:
            raise InputError(" ".join(refusals))
        return methods + unread

    def uncalled(self, made: T, name: str) -> list[str]:
        """A sentence for each public method that is no hook and that the code never mentions."""
        mentioned = self.names_in(made)
        methods = dict.fromkeys(
            method
            for kind in self._classes(made)
            for method, value in vars(kind).items()
            if inspect.isroutine(value)
            and not (method.startswith("_") or hasattr(self.base, method))
        )
        return [
            f"{Path(name).name}.{method} is no hook, and nothing calls it. "
            f"{suggest(method.lower(), self.hooks)} A helper's name can start with an underscore."
            for method in methods
            if method not in mentioned
        ]

    def names_in(self, made: T) -> set[str]:
        """Every name and text in the files that define it."""
        return {name for tree in self._trees(made) for name in _mentions(tree)}

    def _trees(self, made: T) -> Iterator[ast.AST]:
        modules = map(inspect.getmodule, self._classes(made))
        for file in {getattr(module, "__file__", None) or "" for module in modules}:
            if file.endswith(".py"):
                with tokenize.open(file) as source:
                    yield ast.parse(source.read())

    def _classes(self, made: T) -> list[type]:
        return [kind for kind in type(made).__mro__ if kind not in self.base.__mro__]


def _reads_options_by_name(tree: ast.AST) -> bool:
    """Whether it does so only as `options["name"]` or `options.get("name")`."""
    others = 0
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr="options"):
                others += 1
            case ast.Subscript(ast.Attribute(attr="options"), ast.Constant()):
                others -= 1
            case ast.Call(
                ast.Attribute(ast.Attribute(attr="options"), "get"), [ast.Constant(), *_]
            ):
                others -= 1
    return not others


def _mentions(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                pass  # A misspelt hook often calls its own misspelling there.
            case ast.Attribute(attr=name) | ast.Name(id=name) | ast.Constant(value=str(name)):
                yield name
