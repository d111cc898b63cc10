"""The sizes past which input is refused, before it can exhaust the memory."""

from common.data.schema import MOST_CLASSES
from common.errors import InputError

GB = 10**9

SHARD_BYTES = 8 * GB
"""One LEAF JSON file, which is read a user at a time."""
RECORD_BYTES = 1 * GB
"""One user's JSON, which is parsed whole."""
TABLE_BYTES = 2 * GB
"""What is read or made whole: a CSV, .npz or idx file, generated data, one user's images."""
IMAGE_PIXELS = 64_000_000
CLASSES = MOST_CLASSES
USERS = 1_000_000


def check_size(what: object, size: int, limit: int, advice: str) -> None:
    if size > limit:
        raise InputError(f"{what} is over the limit of {limit / GB:g} GB. {advice}")
