"""Running a ledger again in one process, as it was or under another algorithm."""

from dataclasses import dataclass
from pathlib import Path

from common import settings
from common.config import Algorithm, Config
from common.errors import InputError
from common.models import ModelId
from common.settings import Settings
from server import tables
from server.record import RunRecord
from server.run_folder import RunFolder
from server.tables import RoundRow

# The ledger says how many steps these very users took out of these very plans.
FIXED = (
    "seed",
    "train.clients_per_round",
    "train.epochs",
    "train.steps",
    "train.batch_size",
    "eval.validation",
    "stragglers.",
)
# These leave every round's model as it is.
HARMLESS = ("rounds", "data.path", "eval.every", "nodes.", "model.name")


@dataclass(frozen=True)
class Replay:
    original: Path
    run: RunFolder
    changes: list[str]
    """The overrides that change the training. With none, every round should match."""

    def first_difference(self) -> int | None:
        rounds = self.run.record.rounds_done
        then, now = (tables.read(path, RoundRow, rounds) for path in (self.original, self.run.path))
        pairs = zip(then, now, strict=True)
        return next((a.round for a, b in pairs if a.model_sha256 != b.model_sha256), None)


def prepare_replay(original: Path, overrides: Settings, out: Path) -> Replay:
    earlier = RunRecord.read(original)
    if earlier.dataset is None or (earlier.config.rounds and not earlier.rounds_done):
        raise InputError(f"{original} has no finished round to replay.")
    before = settings.flatten(earlier.config.model_dump()) | {"rounds": earlier.rounds_done}
    config = _overridden(before, overrides)
    after = settings.flatten(config.model_dump())
    changed = [key for key in after if after[key] != before[key]]
    for key in changed:
        if key.startswith(FIXED):
            raise InputError(
                f"A replay cannot change {key}: the ledger holds only for the run's own cohorts, "
                "planned steps and stragglers. Start a new run instead."
            )
    if config.rounds > earlier.rounds_done:
        raise InputError(f"The ledger has only {earlier.rounds_done} rounds to replay.")
    if config.data.path and not Path(config.data.path).exists():
        raise InputError(f"The run's data is not at {config.data.path}. Give it with --data.")
    changes = [key for key in changed if not key.startswith(HARMLESS)]
    model = earlier.model
    if "model.name" in changed:
        given = ModelId.of(config.model.name or earlier.dataset.default_model)
        changes += [] if given == model else ["model.name"]
        model = given
    record = RunRecord(
        config=config, replay_of=str(original.resolve()), dataset=earlier.dataset, model=model
    )
    if "model.name" not in changes:
        # So that other arithmetic than the original's is noted.
        record.nodes = earlier.nodes
    return Replay(original, RunFolder(out, record), changes)


def _overridden(before: Settings, overrides: Settings) -> Config:
    if str(overrides.get("algorithm.name", "")).lower() not in ("", before["algorithm.name"]):
        # Another preset brings its own parts, not those resolved for the first one.
        parts = {f"algorithm.{key}" for key in Algorithm.model_fields} - {"algorithm.weighting"}
        before = {key: value for key, value in before.items() if key not in parts}
    return settings.to_config(settings.override(before, overrides))
