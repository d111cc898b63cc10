"""The errors that reach a user as a short message instead of a traceback, and their wording."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_FRAMES = re.compile(r'\x1b\[\d+m|^.*\(most recent call last\):$|^\s*File ".*(\n {4}.*)*', re.M)


class FedpaceError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1
    """The command's exit code."""


class InputError(FedpaceError):
    """A config, a flag or a file that the user gave is wrong."""

    exit_code = 2


class PolicyError(InputError):
    """A site's policy forbids what the server has asked for."""


class RunError(FedpaceError):
    """A run started and could not finish."""


class FinalError(RunError):
    """A run has failed, and would fail in the same way if it were resumed."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the known word nearest to a mistyped one."""
    return f"Did you mean {difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]}?"


def short_list(items: Sequence[str], limit: int = 12) -> str:
    """Join the first `limit` items with commas, and say how many more there are."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def quoted_list(names: Iterable[str]) -> str:
    """Return a `short_list` of the names, each quoted and cut to a readable length."""
    return short_list([repr(name[:40]) for name in names])


def cause_of(error: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors as the end of a sentence about the value."""
    cause = str(error["msg"]).removeprefix("Value error, ").removeprefix("Input ")
    return cause if cause.endswith((".", "?")) else f"{cause}."


def summarize_error(error: BaseException) -> str:
    """Summarise an exception in one line, without the frames that Keras and TensorFlow add."""
    text = _FRAMES.sub("", str(error).split("Arguments received by")[0])
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"
