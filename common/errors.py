"""The failures that reach a user as a short message instead of a traceback."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

_FRAMES = re.compile(r'\x1b\[\d+m|^.*\(most recent call last\):$|^\s*File ".*(\n {4}.*)*', re.M)


class FedpaceError(Exception):
    """A failure whose message says all that the user needs."""

    exit_code = 1
    """What the command exits with."""


class InputError(FedpaceError):
    """Something that the user gave us is wrong."""

    exit_code = 2


class RunError(FedpaceError):
    """A run started and could not finish."""


class FinalError(RunError):
    """A run has failed, and would fail in the same way if it were resumed."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the known word nearest to a mistyped one."""
    return f"Did you mean {difflib.get_close_matches(word, list(known), n=1, cutoff=0)[0]}?"


def cause_of(error: Mapping[str, Any]) -> str:
    """One of pydantic's errors, as the end of a sentence about the value."""
    cause = str(error["msg"]).removeprefix("Value error, ").removeprefix("Input ")
    return cause if cause.endswith(".") else f"{cause}."


def gist(error: BaseException) -> str:
    """One line of an exception, without the frames that Keras and TensorFlow put around it."""
    text = _FRAMES.sub("", str(error).split("Arguments received by")[0])
    return f"{type(error).__name__}: {' '.join(text.split())[:400]}"
