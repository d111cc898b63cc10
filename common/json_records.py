"""The JSON files that describe a folder, each with the version of its format."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from common.atomic_files import write_atomically
from common.errors import InputError

R = TypeVar("R", bound=BaseModel)


def read_record(path: Path, kind: type[R], newest_format: int, subject: str) -> R:
    """`subject` is what the folder should hold, such as "run"."""
    try:
        # Unlike Python's parser, this one has a limit on nesting.
        fields = from_json(path.read_text(encoding="utf-8-sig"))
        check_format(path, fields["format"], newest_format)
        return kind.model_validate(fields)
    except OSError as error:
        raise InputError(f"{path.parent} holds no {subject}: {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged: {' '.join(str(error).split())[:200]}") from error


def write_record(path: Path, record: BaseModel) -> None:
    write_atomically(path, f"{record.model_dump_json(indent=2)}\n".encode())


def check_format(source: object, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{source} is in a newer format. Upgrade fedpace to read it.")
