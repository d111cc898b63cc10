"""The terminal. Markup is off, so that users' names and paths print as they are."""

from rich.console import Console

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def warn(text: str) -> None:
    err.print(f"warning: {text}", style="yellow")
