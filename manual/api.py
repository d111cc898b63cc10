"""The page of all that `import fedpace` gives."""

import inspect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import fedpace
from fedpace.server.flower.presets import Preset
from manual.docstrings import of_attributes
from manual.markdown import code, page_of, table

OPENING = "These are all the public names. [From Python](../how-to/python.md) has examples."
APPS = """`fedpace.server_app` and `fedpace.client_app` are the apps for
[Flower's runtimes](../how-to/flower.md)."""


def page() -> str:
    public = {name: getattr(fedpace, name) for name in fedpace.__all__}
    functions = [each for each in public.values() if inspect.isfunction(each)]
    classes = [each for each in public.values() if inspect.isclass(each)]
    presets = [each for each in classes if issubclass(each, Preset)]
    blocks = [OPENING]
    for function in functions:
        call = f"```python\nfedpace.{_call(function)}\n```"
        blocks += f"## {function.__name__}()", call, _text(function)
    for kind in (each for each in classes if each not in presets):
        members = table(("member", "meaning"), dict(_members(kind)).items())
        blocks += f"## {kind.__name__}", _text(kind), members
    strategies = table(("strategy", "is"), ((code(each.__name__), _text(each)) for each in presets))
    return page_of(
        "The Python API", [*blocks, "## Flower", APPS, _text(Preset.__init__), strategies]
    )


def _members(kind: type) -> Iterator[tuple[str, str]]:
    """A base class comes last, so its words stand for a member that both have."""
    for base in (each for each in kind.__mro__ if each.__module__ != "builtins"):
        yield from ((code(name), text) for name, text in of_attributes(base).items())
        for name, member in vars(base).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                yield code(_call(member)), _text(member)
            elif isinstance(member, property | cached_property) and not name.startswith("_"):
                yield code(name), _text(member)


def _call(function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return f"{function.__name__}{inspect.Signature(bare)}"


def _text(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")
