"""Plugins: functions and classes that users define in files of their own, named as
file.py:thing."""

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
from types import ModuleType
from typing import Any, Generic, Self, TypeVar

from fedpace.common.errors import FedpaceError, InputError, suggest, summarize_error
from fedpace.common.plugin_imports import imported_modules, unload_conflicting_modules

T = TypeVar("T")
# The config key that takes a class, by the name of the class's base.
KEYS = {
    "AlgorithmPart": "algorithm.name",
    "ClientPart": "train.part",
    "Selector": "selection.name",
    "Objective": "train.objective",
    "Planner": "train.planner",
}


@dataclass(frozen=True)
class Plugin:
    """A member of a user's Python file, or a saved Keras model."""

    file: Path
    member: str
    """The function or class. It is empty for a saved Keras model."""

    @classmethod
    def named(cls, name: str | None) -> Self | None:
        """Return the plugin of that name, or None for any other name, such as a built-in one."""
        if name and name.endswith(".keras"):
            return cls(Path(name), "")
        stem, marker, member = (name or "").rpartition(".py:")
        return cls(Path(f"{stem}.py"), member) if marker else None

    def __str__(self) -> str:
        return f"{self.file}:{self.member}" if self.member else str(self.file)

    def digest(self, kind: str) -> str:
        """Return the SHA-256 of the file. `kind` says what it holds, such as "model"."""
        try:
            return hashlib.sha256(self.file.read_bytes()).hexdigest()
        except OSError as error:
            raise InputError(
                f"Cannot read the {kind} file {self.file}: {error.strerror}. Give the path at "
                "which it is now."
            ) from error

    def load(self, kind: str) -> Any:
        """Run the file and return its member, or None if it has none of that name."""
        return getattr(self.module(kind), self.member, None)

    def module(self, kind: str) -> ModuleType:
        """Run the file and return it as a module."""
        if not self.member:
            raise InputError(
                f"{self.file} is a model, and the {kind} must be written file.py:Class."
            )
        self.digest(kind)
        unload_conflicting_modules(self.file)
        spec = importlib.util.spec_from_file_location(
            f"fedpace_{kind.replace(' ', '_')}_{self.file.stem}", self.file
        )
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Last, so that the file finds its neighbours and they shadow nothing.
        sys.path.append(str(self.file.parent))
        try:
            with wrap_user_errors(f"The {kind} {self} fails when it is imported", str(self)):
                spec.loader.exec_module(module)
                return module
        finally:
            sys.path.pop()


def imports_digest(*names: str | None) -> str | None:
    """Return a digest of the user's modules that the named files import, if there are any."""
    modules = _modules(names)
    parts = [
        (name, hashlib.sha256(modules[name].read_bytes()).digest()) for name in sorted(modules)
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None


def imported_files(*names: str | None) -> list[str]:
    """Return the paths of the user's modules that the named files import."""
    return sorted(map(str, _modules(names).values()))


def _modules(names: Iterable[str | None]) -> dict[str, Path]:
    files = (code.file for code in map(Plugin.named, names) if code and code.member)
    return {name: path for file in files for name, path in imported_modules(file).items()}


def plugin_base(member: object) -> str | None:
    """Return the name of the base in `KEYS` from which a class derives, if there is one."""
    bases = member.__mro__ if isinstance(member, type) else ()
    ours = {base.__name__ for base in bases if base.__module__.startswith("fedpace.")}
    return next((name for name in KEYS if name in ours), None)


def short_name(name: str) -> str:
    """Return a name without its file, if it has one."""
    code = Plugin.named(name)
    return code.member or code.file.stem if code else name


@contextmanager
def wrap_user_errors(
    failure: str,
    name: str,
    error_type: type[FedpaceError] = InputError,
    sparing: tuple[type[BaseException], ...] = (),
) -> Iterator[None]:
    """Turn whatever the plugin `name` raises, sys.exit included, into an error that starts with
    `failure`. Exceptions in `sparing` are not the plugin's fault, and pass."""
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
    return f"{summarize_error(error).rstrip('. ')}."


@dataclass(frozen=True)
class PluginType(Generic[T]):
    """A base class that users may derive from, with checks that their code is all used."""

    kind: str
    """What messages call it, such as "algorithm"."""
    base: type[T]
    hooks: tuple[str, ...]
    options_key: str

    def digest(self, name: str | None) -> str | None:
        """Return the SHA-256 of the named plugin's file, or None for a built-in name."""
        code = Plugin.named(name)
        return code.digest(self.kind) if code else None

    def load(self, name: str) -> T:
        """Return an instance of the named class, which must override a hook."""
        code = Plugin.named(name)
        assert code
        found = getattr(module := code.module(self.kind), code.member, None)
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise InputError(
                f"{code.file} has no class {code.member} that derives from "
                f"fedpace.{self.base.__name__}. {self._remedy(code, module)}"
            )
        with wrap_user_errors(f"The {self.kind} {code} cannot be made", name):
            instance = found()
        if all(getattr(found, hook) is getattr(self.base, hook) for hook in self.hooks):
            refusal = f"{code} defines none of the hooks {', '.join(self.hooks)}."
            raise InputError(" ".join([refusal, *self.uncalled(instance, name)]))
        return instance

    def check_use(
        self, instance: T, name: str, options: Iterable[str], has_begun: bool
    ) -> list[str]:
        """Refuse a method or an option that would do nothing. Return warnings instead if the run
        has already started, and for options that the code may read under computed names."""
        title, mentioned = Path(name).name, self.names_in(instance)
        methods = self.uncalled(instance, name)
        unread = [
            f"{self.options_key}.{option} is set, and {title} never mentions {option!r}. "
            "Remove it, or correct its name."
            for option in options
            if option not in mentioned
        ]
        is_certain = all(map(_reads_options_by_name, self._trees(instance)))
        if (refusals := methods + unread * is_certain) and not has_begun:
            raise InputError(" ".join(refusals))
        return methods + unread

    def uncalled(self, instance: T, name: str) -> list[str]:
        """Return a sentence for each public method that is no hook and that the code never
        mentions."""
        mentioned = self.names_in(instance)
        methods = dict.fromkeys(
            method
            for kind in self._classes(instance)
            for method, value in vars(kind).items()
            if inspect.isroutine(value)
            and not (method.startswith("_") or hasattr(self.base, method))
        )
        return [
            f"{Path(name).name}.{method} is no hook, and nothing calls it. "
            f"{suggest(method.lower(), self.hooks)} The hooks are {', '.join(self.hooks)}. A "
            "helper's name can start with an underscore."
            for method in methods
            if method not in mentioned
        ]

    def names_in(self, instance: T) -> set[str]:
        """Return every name and string in the files that define the instance's class."""
        return {name for tree in self._trees(instance) for name in _mentions(tree)}

    def _remedy(self, code: Plugin, module: ModuleType) -> str:
        classes = {name: each for name, each in vars(module).items() if isinstance(each, type)}
        if base := plugin_base(classes.get(code.member)):
            return f"It derives from fedpace.{base}, so set {KEYS[base]} to it."
        fitting = [n for n, c in classes.items() if issubclass(c, self.base) and c is not self.base]
        return suggest(code.member, fitting) if fitting else "Define one."

    def _trees(self, instance: T) -> Iterator[ast.AST]:
        modules = map(inspect.getmodule, self._classes(instance))
        for file in {getattr(module, "__file__", None) or "" for module in modules}:
            if file.endswith(".py"):
                with tokenize.open(file) as source:
                    yield ast.parse(source.read())

    def _classes(self, instance: T) -> list[type]:
        return [kind for kind in type(instance).__mro__ if kind not in self.base.__mro__]


def _reads_options_by_name(tree: ast.AST) -> bool:
    """Return whether the code reads options only as `options["name"]` or `options.get("name")`."""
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
