"""Helpers that write Markdown."""

import re
from collections.abc import Iterable, Sequence

NOTICE = "<!-- `make docs` writes this page from the code. Make changes there. -->"


def page_of(title: str, blocks: Iterable[str]) -> str:
    """Join a title and the non-empty blocks into a page that is marked as generated."""
    return "\n\n".join([NOTICE, f"# {title}", *filter(None, blocks)]) + "\n"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table, or an empty string if there are no rows."""
    lines = [f"| {' | '.join(map(_cell, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


def code(value: object) -> str:
    """Format a value as inline code, or return an empty string for an empty value."""
    if value is None or value in ("", [], {}, ()):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _cell(text: str) -> str:
    # GitHub and MkDocs disagree on how a bar is escaped in code, so none may be left there.
    return re.sub(r"\s+", " ", text).replace("|", "or")
