"""The failures that reach a user as a short message instead of a traceback."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any


class FedpaceError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1


class InputError(FedpaceError):
    """Something that the user gave us is wrong."""

    exit_code = 2


class RunError(FedpaceError):
    """A run started and could not finish."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to a mistyped one."""
    return f"Did you mean {difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]}?"


def cause_of(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as the end of a sentence about the value."""
    cause = str(error["msg"]).removeprefix("Value error, ").removeprefix("Input ")
    return cause if cause.endswith(".") else f"{cause}."
