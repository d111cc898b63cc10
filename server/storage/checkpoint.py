"""checkpoint.npz: the server's state after a round."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from pydantic_core import from_json

from fedpace.common.errors import InputError
from fedpace.common.files import check_format
from fedpace.server.state import EarlyStoppingState, PartState, PendingTrip, Seen, ServerState

# In format 1 the weights included the frozen ones, as they still do under arithmetic 1.
# Format 2 had no clock, no flights and nothing for a selector.
FORMAT = 3
FILE_NAME = "checkpoint.npz"


def write(state: ServerState, path: Path) -> None:
    facts = {
        "format": FORMAT,
        "round": state.round,
        "faulty_rounds": state.faulty_rounds,
        "ledger_rows": state.ledger_rows,
        "parts": {name: [list(p.arrays), p.user_rounds] for name, p in state.parts.items()},
        "watch": state.watch._asdict(),
        "clock": state.clock,
        "flights": state.flights,
        "seen": state.seen,
    }
    arrays = {f"{n}.{k}": v for n, part in state.parts.items() for k, v in part.arrays.items()}
    with path.open("wb") as file:
        np.savez(file, *state.weights, state=json.dumps(facts), allow_pickle=False, **arrays)


def read(path: Path, count_ledger_rows: Callable[[int], int]) -> ServerState:
    """The first release did not count the ledger's rows, so the function works them out."""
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
        return ServerState(
            round=facts["round"],
            weights=weights,
            parts=parts,
            watch=EarlyStoppingState(**facts.get("watch", {})),
            faulty_rounds=facts["faulty_rounds"],
            ledger_rows=facts["ledger_rows"]
            if "ledger_rows" in facts
            else count_ledger_rows(facts["round"]),
            clock=facts.get("clock", 0),
            flights=tuple(PendingTrip(*flight) for flight in facts.get("flights", [])),
            seen={user: Seen(*seen) for user, seen in facts.get("seen", {}).items()},
        )
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is damaged. Remove it to run again from the first round."
        ) from error
