"""The names of classes and categories: which spellings are one name, and their order."""

import unicodedata
from collections.abc import Collection

from fedpace.common.data.cells import read_number
from fedpace.common.data.schema import MOST_CLASSES

# Shorter words can well differ only in case, as `a` and `A` or `Co` and `CO` do.
MIN_RESPELLING = 3


def normalize_spelling(text: str) -> str:
    """Return a form that all spellings of a number share, and those of a word in any case."""
    if (number := read_number(text, ".")) is not None:
        return number_name(number)
    return unicodedata.normalize("NFKC", text).casefold().rstrip(".\0")


def are_one_word(name: str, other: str) -> bool:
    """Return whether two spellings can safely be taken for the same word."""
    if (plain := normalize_spelling(name)) != normalize_spelling(other):
        return False
    return len(plain) >= MIN_RESPELLING or plain == "no" or name.strip(".") == other.strip(".")


def number_name(number: float) -> str:
    """Format a number as the name of a class or a category."""
    return f"{number + 0.0:.15g}"


def in_order(names: Collection[str]) -> list[str]:
    """Sort names by value if all of them are numbers, and otherwise as text."""
    numbers = {name: read_number(name, ".") for name in names}
    by_value = None not in numbers.values()
    return sorted(names, key=lambda name: (numbers[name] if by_value else 0, name))


def class_number(name: str) -> int | None:
    """Return the number that a label spells, if it could be that of a class."""
    is_number = name.isascii() and name.isdecimal() and len(name) < 9 and name == str(int(name))
    return int(name) if is_number and int(name) < MOST_CLASSES else None


def numbered_classes(names: Collection[str]) -> tuple[str, ...] | None:
    """Return the classes if the labels count from 0. They keep their numbers, even with a few
    left out."""
    numbers = [number for name in names if (number := class_number(name)) is not None]
    count = max(numbers, default=0) + 1
    if len(numbers) == len(names) and count <= 2 * len(numbers) and (0 in numbers or count == 2):
        return tuple(map(str, range(count)))
    return None
