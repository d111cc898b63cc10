"""A part from a user's file."""

import ast
import inspect
import tokenize
from collections.abc import Iterator

from common.config import Algorithm
from common.errors import InputError, suggest
from common.own_code import OwnCode, blaming
from server.algorithms.part import AlgorithmPart

PART_NAME = "own"
HOOKS = ("mu", "correction", "contribution", "step")


def digest(algorithm: Algorithm) -> str | None:
    code = OwnCode.named(algorithm.name)
    return code.digest("algorithm") if code else None


def load(algorithm: Algorithm) -> AlgorithmPart:
    code = OwnCode.named(algorithm.name)
    assert code
    kind = code.load("algorithm")
    if not (isinstance(kind, type) and issubclass(kind, AlgorithmPart)):
        raise InputError(
            f"{code.file} has no class {code.member} that derives from fedpace.AlgorithmPart."
        )
    with blaming(f"The algorithm {code} cannot be made", algorithm.name):
        part = kind()
    if all(getattr(kind, hook) is getattr(AlgorithmPart, hook) for hook in HOOKS):
        refusal = f"{code} defines none of the hooks {', '.join(HOOKS)}."
        raise InputError(" ".join([refusal, *unused(part, algorithm)]))
    return part


def unused(part: AlgorithmPart, algorithm: Algorithm) -> list[str]:
    """A warning for each method that is no hook, and each option, that the code never mentions."""
    classes, mentioned = _classes(part), names_in(part)
    methods = dict.fromkeys(
        name
        for kind in classes
        for name, value in vars(kind).items()
        if inspect.isroutine(value) and not (name.endswith("__") or hasattr(AlgorithmPart, name))
    )
    return [
        f"{algorithm.title}.{name} is no hook, and nothing calls it. {suggest(name.lower(), HOOKS)}"
        for name in methods
        if name not in mentioned
    ] + [
        f"algorithm.options.{name} is set, and {algorithm.title} never mentions {name!r}."
        for name in algorithm.options
        if name not in mentioned
    ]


def names_in(part: AlgorithmPart) -> set[str]:
    """Every name and text in the files that define it."""
    files = {getattr(inspect.getmodule(kind), "__file__", None) or "" for kind in _classes(part)}
    return {name for file in files if file.endswith(".py") for name in _mentions(file)}


def _classes(part: AlgorithmPart) -> list[type]:
    return [kind for kind in type(part).__mro__ if kind not in AlgorithmPart.__mro__]


def _mentions(file: str) -> Iterator[str]:
    with tokenize.open(file) as source:
        tree = ast.parse(source.read())
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))):
                pass  # A misspelt hook often calls its own misspelling there.
            case ast.Attribute(attr=name) | ast.Name(id=name) | ast.Constant(value=str(name)):
                yield name
