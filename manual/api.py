"""The reference page of the Python API."""

import inspect
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from types import FunctionType
from typing import Any

import griffe

import fedpace
from fedpace.server.flower.presets import Preset
from manual.markdown import code, page_of, table

OPENING = "These are all the public names. [From Python](../how-to/python.md) has examples."
APPS = """`fedpace.server_app` and `fedpace.client_app` are the apps for
[Flower's runtimes](../how-to/flower.md)."""


def page() -> str:
    """Return the page as Markdown."""
    public = {name: getattr(fedpace, name) for name in dir(fedpace)}
    functions = [each for each in public.values() if inspect.isfunction(each)]
    classes = [each for each in public.values() if inspect.isclass(each)]
    presets = [each for each in classes if issubclass(each, Preset)]
    blocks = [OPENING]
    for function in functions:
        call = f"```python\nfedpace.{_call(function)}\n```"
        blocks += f"## {function.__name__}()", call, _text(function)
    for kind in (each for each in classes if each not in presets):
        members: dict[str, str] = {}
        for name, text in _members(kind):
            # An override needs no docstring, and then has that of its base class.
            members[name] = members.get(name) or text
        blocks += f"## {kind.__name__}", _text(kind), table(("member", "meaning"), members.items())
    strategies = table(("strategy", "is"), ((code(each.__name__), _text(each)) for each in presets))
    return page_of(
        "The Python API", [*blocks, "## Flower", APPS, _text(Preset.__init__), strategies]
    )


def attribute_docs(kind: type) -> dict[str, str]:
    """Return the docstring of each public attribute that a class or its `__init__` sets."""
    members = _parse(kind.__module__, inspect.getfile(kind))[kind.__qualname__].members
    return {
        name: " ".join(member.docstring.value.split()) if member.docstring else ""
        for name, member in members.items()
        if member.is_attribute and "property" not in member.labels and not name.startswith("_")
    }


@cache
def _parse(module: str, file: str) -> griffe.Module:
    return griffe.visit(module, Path(file), Path(file).read_text(encoding="utf-8"))


def _members(kind: type) -> Iterator[tuple[str, str]]:
    """Yield each public member and its description, with those of fedpace's base classes last."""
    for base in (each for each in kind.__mro__ if each.__module__.startswith("fedpace.")):
        yield from ((code(name), text) for name, text in attribute_docs(base).items())
        for name, member in vars(base).items():
            if name.startswith("_"):
                continue
            if isinstance(member, property | cached_property):
                yield code(name), _text(member)
            elif isinstance(member, FunctionType | classmethod | staticmethod):
                yield code(_call(getattr(base, name))), _text(member)


def _call(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{function.__name__}{inspect.Signature(bare)}"


def _text(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")
