"""The generated pages, each with the function that returns its text."""

from pathlib import Path

from manual import api, commands, keys

FOLDER = Path(__file__).parent.parent / "docs/reference"
PAGES = {"commands.md": commands.page, "keys.md": keys.page, "api.md": api.page}
