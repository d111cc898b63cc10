"""Numbered runs in one folder, for a container that is started with the same command each time."""

import re
from pathlib import Path

from fedpace.common.console import err
from fedpace.common.errors import InputError
from fedpace.runs.launch import connect, train
from fedpace.runtimes.protection import check_no_weaker
from fedpace.server.nodes.restoring import OtherDataError
from fedpace.server.run.checks import OtherStartError, pin_custom_code
from fedpace.server.run.resuming import adopt, other_settings
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord


def resume_or_start(parent: Path, wanted: RunRecord) -> RunFolder:
    """Finish the newest unfinished run of the same experiment, or else start the next `run-N`."""
    numbered = {
        int(match[1]): path
        for path in parent.glob("run-*")
        if (match := re.fullmatch(r"run-(\d+)", path.name))
    }
    unfinished = [
        path for _, path in sorted(numbered.items(), reverse=True) if _is_resumable(path, wanted)
    ]
    for path in unfinished:
        before = RunRecord.read(path).runtime
        check_no_weaker(before, wanted.runtime, wanted.runtime.insecure and not before.insecure)
    with connect(wanted, parent) as transport:
        for path in unfinished:
            try:
                # Only the nodes can tell whether the data is the same.
                with RunFolder(path) as run:
                    err.print(f"Resuming {path} after round {run.record.rounds_done}.")
                    adopt(run.record, wanted.config)
                    run.record.runtime = wanted.runtime
                    train(run, transport)
                return run
            except OtherDataError:
                err.print(f"{path} was trained on other data, so it is not resumed.")
            except OtherStartError:
                err.print(f"{path} began from other weights, so it is not resumed.")
        with RunFolder(parent / f"run-{max(numbered, default=0) + 1:03d}", wanted) as run:
            train(run, transport)
        return run


def _is_resumable(path: Path, wanted: RunRecord) -> bool:
    try:
        earlier = RunRecord.read(path)
        if earlier.finished or other_settings(earlier, wanted.config):
            return False
        pin_custom_code(earlier)
    except InputError:
        return False
    return earlier.runtime.nodes == wanted.runtime.nodes
