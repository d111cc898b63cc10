"""Users' classes that derive from one of ours, and what in them would go unused."""

import ast
import inspect
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from common.errors import InputError, suggest
from common.own_code import OwnCode, blaming

T = TypeVar("T")


@dataclass(frozen=True)
class OwnClass(Generic[T]):
    kind: str
    """Such as "algorithm"."""
    base: type[T]
    hooks: tuple[str, ...]
    options_key: str

    def digest(self, name: str | None) -> str | None:
        code = OwnCode.named(name)
        return code.digest(self.kind) if code else None

    def load(self, name: str) -> T:
        code = OwnCode.named(name)
        assert code
        found = code.load(self.kind)
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise InputError(
                f"{code.file} has no class {code.member} that derives from "
                f"fedpace.{self.base.__name__}."
            )
        with blaming(f"The {self.kind} {code} cannot be made", name):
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
