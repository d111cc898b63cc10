"""Numbered runs in one folder, for a container that is started with the same command each time."""

import re
from pathlib import Path

from common.console import err
from common.errors import InputError
from common.models import ModelId
from fedpace.launch import open_grid, play
from server.admission import OtherDataError
from server.algorithms import own
from server.record import RunRecord
from server.run_folder import RunFolder


def resume_or_start(parent: Path, wanted: RunRecord) -> RunFolder:
    """Finish the newest unfinished run of the same experiment, or else start the next number."""
    numbered = {
        int(match[1]): path
        for path in parent.glob("run-*")
        if (match := re.fullmatch(r"run-(\d+)", path.name))
    }
    with open_grid(wanted.config, wanted.runtime) as grid:
        for _, path in sorted(numbered.items(), reverse=True):
            if not _continues(path, wanted):
                continue
            try:
                # Only the nodes can tell whether the data is the same.
                with RunFolder(path) as run:
                    err.print(f"Resuming {path} after round {run.record.rounds_done}.")
                    run.record.runtime = wanted.runtime
                    play(run, grid)
                return run
            except OtherDataError:
                err.print(f"{path} was trained on other data, and stays as it is.")
        with RunFolder(parent / f"run-{max(numbered, default=0) + 1:03d}", wanted) as run:
            play(run, grid)
        return run


def _continues(path: Path, wanted: RunRecord) -> bool:
    try:
        earlier = RunRecord.read(path)
    except InputError:
        return False
    name = wanted.config.model.name or (earlier.dataset.default_model if earlier.dataset else None)
    same_source = not (name and earlier.model) or earlier.model == ModelId.of(str(name))
    same_source &= earlier.algorithm_sha256 in (None, own.digest(wanted.config.algorithm))
    same_model = name == earlier.config.model.name and same_source
    ours, theirs = (r.config.model_dump(exclude={"model", "nodes"}) for r in (wanted, earlier))
    same_fleet = earlier.runtime.nodes == wanted.runtime.nodes
    return not earlier.finished and same_model and same_fleet and ours == theirs
