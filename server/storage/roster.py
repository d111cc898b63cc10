"""roster.npz: what each node told when it joined, so that its run can go on without it."""

import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from pydantic_core import from_json

from fedpace.common.data import user_lists
from fedpace.common.data.schema import Schema
from fedpace.common.data.views import View
from fedpace.common.errors import InputError
from fedpace.common.files import check_format, write_atomically
from fedpace.common.protocol.handshake import LabelStats, NodeInfo, SetupResponse, UserStats
from fedpace.common.protocol.messages import EngineId
from fedpace.server.population import Shard

FILE_NAME, FORMAT = "roster.npz", 1


class Roster(NamedTuple):
    """A run's shards, with its schema and its training labels."""

    shards: Sequence[Shard]
    data_schema: Schema
    labels: list[LabelStats]

    @property
    def is_plain(self) -> bool:
        """Whether its nodes read their data as it is stored, all from the first round."""
        return not any(shard.view or shard.first_round > 1 for shard in self.shards)


class _Entry(BaseModel):
    name: str
    info: NodeInfo
    setup: SetupResponse
    holdings: int
    """The number of its list of users, which nodes with one dataset share."""
    has_agreed: bool
    prefix: str
    first_round: int


class _Facts(BaseModel):
    format: int = FORMAT
    data_schema: Schema
    labels: list[LabelStats]
    shards: list[_Entry]


def write(run: Path, roster: Roster) -> None:
    """Replace a run's roster."""
    numbers, entries, arrays = dict[int, int](), [], dict[str, Any]()
    for index, shard in enumerate(roster.shards):
        if (number := numbers.setdefault(id(shard.held), index)) == index:
            arrays[f"{index}.users"] = user_lists.as_array(shard.held)
        columns = shard.stats._asdict() | {"assigned": shard.assigned}
        arrays |= {f"{index}.{name}": array for name, array in columns.items()}
        view = shard.view or View()
        entries.append(
            _Entry(
                name=shard.name,
                info=shard.info,
                setup=shard.setup,
                holdings=number,
                has_agreed=bool(view.agreed),
                prefix=view.prefix,
                first_round=shard.first_round,
            )
        )
    facts = _Facts(data_schema=roster.data_schema, labels=roster.labels, shards=entries)
    arrays["facts"] = np.frombuffer(facts.model_dump_json().encode(), np.uint8)
    write_atomically(run / FILE_NAME, partial(np.savez_compressed, allow_pickle=False, **arrays))


def read(run: Path) -> Roster | None:
    """Return a run's roster, if it has one."""
    if not (path := run / FILE_NAME).exists():
        return None
    try:
        with np.load(path, allow_pickle=False) as arrays:
            check_format(path, from_json(text := arrays["facts"].tobytes())["format"], FORMAT)
            facts = _Facts.model_validate_json(text)
            numbers = {entry.holdings for entry in facts.shards}
            lists = {number: user_lists.from_array(arrays[f"{number}.users"]) for number in numbers}
            shards = [
                Shard(
                    entry.name,
                    entry.info,
                    _under_todays_numerics(entry.setup),
                    lists[entry.holdings],
                    arrays[f"{index}.assigned"],
                    UserStats._make(arrays[f"{index}.{name}"] for name in UserStats._fields),
                    View.of(facts.data_schema if entry.has_agreed else None, entry.prefix),
                    entry.first_round,
                )
                for index, entry in enumerate(facts.shards)
            ]
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged. Put the original back.") from error
    return Roster(shards, facts.data_schema, facts.labels)


def _under_todays_numerics(setup: SetupResponse) -> SetupResponse:
    return setup.model_copy(update={"engine": EngineId(name=setup.engine.name)})
