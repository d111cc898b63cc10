"""Output to the terminal. Users' names and paths print as text, never as markup or control
codes."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from rich.console import Console
from rich.text import Text
from typing_extensions import override

# Controls but for tab and newline, the marks that reverse text, and bytes that were not UTF-8.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Return the text with control characters spelt out, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _Terminal(Console):
    @override
    def render_str(self, text: str, **options: Any) -> Text:
        """Rich passes every string through here, table cells included."""
        return super().render_str(inert(text), **options)


out = _Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = _Terminal(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def warn(text: str) -> None:
    """Print a warning."""
    err.print(f"warning: {text}", style="yellow")


def note(text: str) -> None:
    """Print how something was understood. Unlike a warning, it needs no action."""
    err.print(f"note: {text}")


def one_line(text: str) -> str:
    """Return another process's text, short and safe enough for a table cell."""
    return "".join(filter(str.isprintable, " ".join(text.split())))[:600]


# The limit is for each kind, so that many of one kind never hide a different warning.
LIMIT = 100


class WarningLog:
    """A run's warnings. Each is printed once and kept for run.json."""

    def __init__(self, earlier: Iterable[str] = ()) -> None:
        self.texts = list(earlier)
        self._known, self._kinds = set(self.texts), Counter(map(_kind, self.texts))

    def add(self, *texts: str) -> None:
        """Print and keep the warnings that are new."""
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
    """Return the part of a warning before its cause, which may differ each time."""
    return text.partition(": ")[0]
