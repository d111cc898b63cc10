"""The size limits above which input is refused, before it can exhaust the memory."""

from fedpace.common.data.schema import MOST_CLASSES
from fedpace.common.errors import InputError

GB = 10**9
SHARD_BYTES = 8 * GB
"""The limit on one LEAF JSON file, which is streamed, and on all that an archive unpacks to."""
RECORD_BYTES = 1 * GB
"""The limit on one user's JSON, which is parsed whole."""
TABLE_BYTES = 2 * GB
"""The limit on data that is held whole: tables, arrays, generated data and one user's images."""
WORKBOOK_BYTES = GB // 2
"""The limit on a workbook's XML, which is far slower to read than a CSV file."""
IMAGE_PIXELS = 64_000_000
IMAGE_SIDE = 65_535
CLASSES = MOST_CLASSES
LABEL_LENGTH = 200
COLUMNS = 200_000
USERS = 1_000_000
TABLE_ADVICE = "Prepare a part of it, or write it as LEAF JSON shards."


def check_size(what: object, size: int, limit: int, advice: str) -> None:
    """Refuse `what` if its size in bytes is over the limit, with `advice` as the remedy."""
    if size > limit:
        raise InputError(f"{what} is over the limit of {limit / GB:g} GB. {advice}")


def check_table(what: object, size: int) -> None:
    """Refuse data that is too large to hold in memory whole."""
    check_size(what, size, TABLE_BYTES, TABLE_ADVICE)


def check_cells(what: object, rows: int, columns: int) -> None:
    """Refuse a table that has too many columns or cells."""
    if columns > COLUMNS:
        raise InputError(f"{what} is over the limit of {COLUMNS:,} columns. Remove some.")
    check_table(f"{what}, at 4 bytes a cell,", 4 * rows * columns)
