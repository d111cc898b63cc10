"""The sizes past which input is refused, before it can exhaust the memory."""

from fedpace.common.data.schema import MOST_CLASSES
from fedpace.common.errors import InputError

GB = 10**9
SHARD_BYTES = 8 * GB
"""One LEAF JSON file, which is read a user at a time, and all that an archive unpacks to."""
RECORD_BYTES = 1 * GB
"""One user's JSON, which is parsed whole."""
TABLE_BYTES = 2 * GB
"""What is read or made whole: tables, .npz or idx files, generated data, one user's images."""
WORKBOOK_BYTES = GB // 2
"""A workbook's XML, which is far slower to read than a CSV file."""
IMAGE_PIXELS = 64_000_000
IMAGE_SIDE = 65_535
CLASSES = MOST_CLASSES
LABEL_LENGTH = 200
COLUMNS = 200_000
USERS = 1_000_000
TABLE_ADVICE = "Prepare a part of it, or write it as LEAF JSON shards."


def check_size(what: object, size: int, limit: int, advice: str) -> None:
    if size > limit:
        raise InputError(f"{what} is over the limit of {limit / GB:g} GB. {advice}")


def check_table(what: object, size: int) -> None:
    check_size(what, size, TABLE_BYTES, TABLE_ADVICE)


def check_cells(what: object, rows: int, columns: int) -> None:
    if columns > COLUMNS:
        raise InputError(f"{what} is over the limit of {COLUMNS:,} columns.")
    check_table(f"{what}, at 4 bytes a cell,", 4 * rows * columns)
