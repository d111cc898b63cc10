"""Gathering users into blocks, and choosing the layout that suits their number."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice

from fedpace.common.data.samples import Block
from fedpace.common.data.user_lists import MANY_USERS
from fedpace.data_prep.options import Layout, StartAgain
from fedpace.data_prep.source import User

BLOCK_USERS, BLOCK_BYTES = 4096, 2**22
LOOK_AHEAD_BYTES = 2**24


def in_blocks(users: Iterable[User], sample_bytes: int = 0) -> Iterator[Block]:
    """The first go alone, since the low bits of a dataset's means follow from its blocks.
    `sample_bytes` is for samples that stand for larger ones."""
    users, held, size = iter(users), [], 0
    yield from (Block.of([user]) for user in islice(users, MANY_USERS))
    for user in users:
        held.append(user)
        size += sample_bytes * user.size or user.train.x.nbytes + user.test.x.nbytes
        if len(held) == BLOCK_USERS or size >= BLOCK_BYTES:
            yield Block.of(held)
            held, size = [], 0
    if held:
        yield Block.of(held)


def layout_for(users: int) -> Layout:
    return "packed" if users > MANY_USERS else "users"


def with_layout(blocks: Iterator[Block]) -> tuple[Layout, Iterator[Block]]:
    """A source that streams does not say how many users it has, so this looks ahead a little."""
    seen, users, size = [], 0, 0
    for block in blocks:
        seen.append(block)
        users += len(block.users)
        size += sum(x.nbytes for x, _ in block.splits)
        if users > MANY_USERS or size > LOOK_AHEAD_BYTES:
            break
    everyone = chain(iter(seen), blocks)
    return layout_for(users), everyone if users > MANY_USERS else _while_few(everyone)


def _while_few(blocks: Iterator[Block]) -> Iterator[Block]:
    users = 0
    for block in blocks:
        if (users := users + len(block.users)) > MANY_USERS:
            reason = f"There are over {MANY_USERS:,} users. Starting again, to pack them."
            raise StartAgain({"layout": "packed"}, reason)
        yield block
