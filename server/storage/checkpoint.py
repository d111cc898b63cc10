"""checkpoint.npz: the server's state after a round."""

import json
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from pydantic_core import from_json

from fedpace.common.errors import InputError
from fedpace.common.files import check_format, write_atomically
from fedpace.server.state import EarlyStoppingState, PartState, PendingTrip, Seen, ServerState
from fedpace.server.storage.migrations import first_release_rows, upgrade_checkpoint_facts
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import read_ledger

FORMAT = 5
FILE_NAME = "checkpoint.npz"


def save(state: ServerState, path: Path, is_secret: bool) -> None:
    """Replace the file at that path with a state. Only its owner can read a secret one."""
    write_atomically(path, partial(_write, state, 0o600 if is_secret else 0o666))


def _write(state: ServerState, mode: int, path: Path) -> None:
    facts = {
        "format": FORMAT,
        "round": state.round,
        "faulty_rounds": state.faulty_rounds,
        "ledger_rows": state.ledger_rows,
        "parts": {name: [list(p.arrays), p.user_rounds] for name, p in state.parts.items()},
        "watch": state.stopping._asdict(),
        "clock": state.clock,
        "flights": state.pending,
        "seen": state.seen,
        "node_states": state.node_states,
    }
    arrays = {f"{n}.{k}": v for n, part in state.parts.items() for k, v in part.arrays.items()}
    path.touch(mode)
    with path.open("wb") as file:
        np.savez(file, *state.weights, state=json.dumps(facts), allow_pickle=False, **arrays)


def read(path: Path) -> ServerState:
    """Return the state in a checkpoint of any released format."""
    try:
        with np.load(path, allow_pickle=False) as arrays:
            facts = from_json(str(arrays["state"]))
            check_format(path, facts["format"], FORMAT)
            count = sum(name.startswith("arr_") for name in arrays)
            weights = [arrays[f"arr_{index}"] for index in range(count)]
            parts = {
                name: PartState({key: arrays[f"{name}.{key}"] for key in keys}, user_rounds)
                for name, (keys, user_rounds) in facts.get("parts", {}).items()
            }
        facts = upgrade_checkpoint_facts(facts, partial(_count_rows, path.parent))
        return ServerState(
            round=facts["round"],
            weights=weights,
            parts=parts,
            stopping=EarlyStoppingState(**facts["watch"]),
            faulty_rounds=facts["faulty_rounds"],
            ledger_rows=facts["ledger_rows"],
            clock=facts["clock"],
            pending=tuple(PendingTrip(*trip) for trip in facts["flights"]),
            seen={user: Seen(*seen) for user, seen in facts["seen"].items()},
            node_states=facts["node_states"],
        )
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged. Remove it to run again from the first round."
        ) from error


def _count_rows(folder: Path, last: int) -> int:
    rounds = [row.round for row in read_ledger(folder, last, None)]
    return first_release_rows(RunRecord.read(folder).config, rounds, last)
