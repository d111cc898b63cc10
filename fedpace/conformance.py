"""The checks that every part must pass: its runs repeat, resume and replay to the same bytes."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.config.settings import Settings, anchor_paths, check_nesting, flatten, to_config
from fedpace.common.config.settings import override as overridden
from fedpace.common.console import err
from fedpace.common.errors import InputError, RunError
from fedpace.common.plugins import KEYS, Plugin, plugin_base
from fedpace.runs import launch
from fedpace.runs.replay import prepare_replay
from fedpace.server import assembly
from fedpace.server.state import ServerState
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord
from fedpace.server.storage.tables import LedgerRow, RoundRow, read_rounds

ROUNDS, INTERRUPTED_AFTER = 6, 3
# Cohorts are large enough that users of the built-in data come back, and meet their state.
BASE = {"rounds": ROUNDS, "train.clients_per_round": 8, "train.steps": 3, "train.lr": 0.01}
_FLEET = [{"step_rate": 2, "jitter": 0.5}, {"step_rate": 10, "dropout": 0.1}]
SCENARIOS: dict[str, Settings] = {
    "synchronous, partial work": {
        "stragglers.share": 0.5,
        "algorithm.partial_work": "keep",
    },
    "asynchronous, on a fleet": {"algorithm.schedule": "fedbuff", "fleet.devices": _FLEET},
    "secure aggregation": {"privacy.secure_aggregation": True},
}
Finish = Callable[[RunFolder], object]


def check_part(part: str, settings: Mapping[str, Any] | None = None) -> list[str]:
    """Check a custom algorithm, client part, selector, planner or objective, given as
    `file.py:Class`.

    It trains small runs on the built-in data, with any `settings`, in each scenario that the
    part's needs allow. Each run must repeat, resume and replay to the same bytes, or RunError says
    which did not. It returns a line for each scenario.
    """
    check_nesting(settings)
    if not (plugin := isinstance(part, str) and Plugin.named(part)):
        raise InputError(f"{part} names no class in a file. Give the text file.py:Class.")
    if not (base := plugin_base(plugin.load("part"))):
        bases = ", ".join(f"fedpace.{name}" for name in KEYS)
        raise InputError(
            f"{plugin.file} has no class {plugin.member} that derives from one of {bases}."
        )
    given = anchor_paths(flatten(settings or {}) | {KEYS[base]: part}, Path.cwd())
    return list(check_settings(given, launch.finish))


def check_settings(settings: Settings, finish: Finish) -> Iterator[str]:
    """Check the parts that some settings choose. `finish` takes a run folder to its end."""
    refusals = []
    for scenario, keys in SCENARIOS.items():
        # A deadline takes the place of drawn stragglers, and repeats only on a virtual clock.
        timed = {"stragglers.share": 0, "fleet.devices": _FLEET}
        base = BASE | keys | (timed if settings.get("stragglers.deadline") else {})
        try:
            assembly.load(config := to_config(overridden(base, settings)))
        except InputError as refusal:
            refusals.append(refusal)
            if len(refusals) == len(SCENARIOS):
                raise refusals[0] from None
            yield f"Refused ({scenario}): {refusal}"
            continue
        with tempfile.TemporaryDirectory(prefix="fedpace-") as scratch, _quietly():
            failure = _first_failure(config, Path(scratch), finish)
        if failure:
            raise RunError(f"Failed ({scenario}): {failure}")
        yield f"Passed ({scenario}): it repeats, resumes and replays."


class _InterruptedError(Exception):
    pass


class _ScratchRun(RunFolder):
    @override
    def _stop(self, error: BaseException) -> None:
        """Let the error pass with no advice to resume, since the folder is about to be deleted."""


class _InterruptedRun(RunFolder):
    @override
    def commit(self, ledger: list[LedgerRow], row: RoundRow, state: ServerState | None) -> None:
        super().commit(ledger, row, state)
        if row.round == INTERRUPTED_AFTER:
            raise _InterruptedError


def _first_failure(config: Config, folder: Path, finish: Finish) -> str | None:
    first, second, resumed = (folder / name for name in ("first", "second", "resumed"))
    for path in (first, second):
        finish(_ScratchRun(path, RunRecord(config=config)))
    if number := _first_difference(first, second):
        return (
            f"two runs of one seed differ from round {number} on. Draw random numbers only from "
            "the part's `rng` or the config's seed, and remember things only in its state."
        )
    with suppress(_InterruptedError):
        finish(_InterruptedRun(resumed, RunRecord(config=config)))
    finish(RunFolder(resumed))
    if number := _first_difference(first, resumed):
        return (
            f"a run that resumes after round {INTERRUPTED_AFTER} differs from round {number} on. "
            "Remember things only in the part's state, and not in its attributes or in globals."
        )
    replay = prepare_replay(first, {}, folder / "replay")
    finish(replay.run)
    if number := replay.first_difference():
        return (
            f"the replay differs from round {number} on. The part must not depend on times, or on "
            "the order in which a round's trips start."
        )
    return None


def _first_difference(one: Path, other: Path) -> int | None:
    rounds = RunRecord.read(one).rounds_done
    pairs = zip(read_rounds(one, rounds), read_rounds(other, rounds), strict=True)
    # Personal models have no digest, so their loss stands for them.
    fields = {"model_sha256", "personal_loss"}
    return next(
        (a.round for a, b in pairs if a.model_dump(include=fields) != b.model_dump(include=fields)),
        None,
    )


@contextmanager
def _quietly() -> Iterator[None]:
    before, err.quiet = err.quiet, True
    try:
        yield
    finally:
        err.quiet = before
