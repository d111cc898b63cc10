"""The terminal. Users' names and paths print as text, never as markup or as control codes."""

import re
from collections import Counter
from collections.abc import Iterable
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


# Of one kind, so that many of those never crowd out a different warning.
LIMIT = 100


class WarningLog:
    def __init__(self, earlier: Iterable[str] = ()) -> None:
        self.texts = list(earlier)
        self._known, self._kinds = set(self.texts), Counter(map(_kind, self.texts))

    def add(self, *texts: str) -> None:
        for text in texts:
            if text in self._known or self._kinds[kind := _kind(text)] > LIMIT:
                continue
            if self._kinds[kind] == LIMIT:
                text = f"{kind}: there were more of these, which are not shown."
            self._kinds[kind] += 1
            self._known.add(text)
            self.texts.append(text)
            warn(text)


def _kind(text: str) -> str:
    """What stands before a cause that may differ each time."""
    return text.partition(": ")[0]
