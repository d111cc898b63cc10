"""The words that stand for a missing value, such as NA."""

from collections.abc import Collection

MISSING_MARKERS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"})
_INFINITE = frozenset(sign + word for sign in ("", "+", "-") for word in ("inf", "infinity", "∞"))
_NOT_CODES = {"TRUE", "FALSE", "YES", "NO"}


def real_words(words: Collection[str], is_label: bool) -> list[str]:
    """Return those of a column's words that do not stand for a missing value."""
    others = [w for w in words if w.lower() not in MISSING_MARKERS and w.lower() not in _INFINITE]
    # Among numbers a dash is a missing value. Beside + it is a word.
    others = [] if others == ["-"] else others
    return others + [w for w in words if w.lower() == "na" and _is_real_code(w, others, is_label)]


def _is_real_code(spelling: str, others: list[str], strictly: bool) -> bool:
    """Return whether NA is one more code among these, as North America, Namibia and sodium are."""
    if not others or _NOT_CODES.intersection(word.upper() for word in others if word != "NO"):
        return False
    case = str.isupper if spelling.isupper() else str.islower if spelling.islower() else str.istitle
    alike = [word for word in others if word.isalpha() and case(word)]
    if 2 * sum(len(word) == 2 for word in alike) >= len(others):
        return True
    is_loose = spelling.isupper() and not strictly
    return is_loose and len(alike) == len(others) and min(map(len, others)) > 1
