"""The reference page of the commands."""

import inspect
from collections.abc import Iterator
from typing import Any

import typer

from fedpace.cli import app
from manual.markdown import code, page_of, table

OPENING = """`fedpace COMMAND --help` prints the same text. The exit code is 0 on success, 2 for
bad input, 1 for a failed or diverged run and 130 after Ctrl-C."""


def page() -> str:
    """Return the page as Markdown."""
    group: Any = typer.main.get_command(app)
    blocks = (block for pair in group.commands.items() for block in _command(*pair))
    return page_of("Commands", [OPENING, *blocks])


def _command(name: str, command: Any) -> Iterator[str]:
    context = typer.Context(command)
    usage = " ".join(["fedpace", name, *command.collect_usage_pieces(context)])
    yield from (f"## {name}", f"```\n{usage}\n```", inspect.cleandoc(command.help))
    rows = (_row(each, context) for each in command.params if not each.hidden)
    yield table(("argument", "default", "meaning"), rows)


def _row(parameter: Any, context: typer.Context) -> tuple[str, str, str]:
    value = parameter.make_metavar(context).removesuffix(" RANGE")
    if parameter.param_type_name == "option":
        value = ", ".join(sorted(parameter.opts, key=len)) + (
            "" if parameter.is_flag else f" {value}"
        )
    default = "required" if parameter.required else code(parameter.default or None)
    return code(value.replace("|", " | ")), default, parameter.help or ""
