"""The terminal. Users' names and paths print as text, never as markup or as control codes."""

import re
from typing import Any

from rich.console import Console
from rich.text import Text

# Controls but for tab and newline, the marks that reverse text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """With whatever a terminal would obey spelt out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _Terminal(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Rich passes every string through here, table cells included."""
        return super().render_str(inert(text), **options)


out = _Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def warn(text: str) -> None:
    err.print(f"warning: {text}", style="yellow")


def note(text: str) -> None:
    """Say how something was understood. Unlike a warning, it asks for no attention."""
    err.print(f"note: {text}")


def one_line(text: str) -> str:
    """Another process's words, short and safe enough for a table's cell."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:600]
