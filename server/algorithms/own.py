"""A part from a user's file."""

from pathlib import Path

from common.config import Algorithm
from common.errors import InputError
from common.models import gist
from common.own_code import load_module, source_digest
from server.algorithms.part import AlgorithmPart

HOOKS = ("mu", "correction", "contribution", "step")


def digest(algorithm: Algorithm) -> str | None:
    file = Path(algorithm.name.rpartition(":")[0])
    return source_digest(file, "algorithm") if algorithm.is_own else None


def load(algorithm: Algorithm) -> AlgorithmPart:
    digest(algorithm)
    file, _, name = algorithm.name.rpartition(":")
    try:
        kind = getattr(load_module(Path(file), "algorithm"), name, None)
        part = kind() if isinstance(kind, type) and issubclass(kind, AlgorithmPart) else None
    except Exception as error:
        raise InputError(f"The algorithm {algorithm.name} fails: {gist(error)}") from error
    if part is None:
        raise InputError(f"{file} has no class {name} that derives from fedpace.AlgorithmPart.")
    if not any(overrides(part, hook) for hook in HOOKS):
        raise InputError(f"{algorithm.name} defines none of the hooks {', '.join(HOOKS)}.")
    return part


def overrides(part: AlgorithmPart, hook: str) -> bool:
    return getattr(type(part), hook) is not getattr(AlgorithmPart, hook)
