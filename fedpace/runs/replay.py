"""Running a ledger again in one process, as it was or under another algorithm."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedpace.common.config import Config, key_rules, settings
from fedpace.common.config.algorithm import SUBMODEL_RULES
from fedpace.common.config.experiment import FEDSGD
from fedpace.common.config.key_rules import rule_of
from fedpace.common.config.settings import CODE_KEYS, Settings
from fedpace.common.errors import InputError
from fedpace.common.model.identity import ModelId
from fedpace.common.plugins import short_name
from fedpace.common.protocol.messages import EngineId, PluginId
from fedpace.server.local_training import follows_model
from fedpace.server.storage import tables
from fedpace.server.storage.run_folder import RunFolder
from fedpace.server.storage.run_record import RunRecord, Runtime
from fedpace.server.storage.tables import RoundRow

# Another choice brings its own values for these, not those resolved for the first one.
FOLLOWERS = {
    "algorithm.name": ("algorithm.",),
    "algorithm.server": ("algorithm.server_lr", "algorithm.beta", "algorithm.tau"),
    "algorithm.aggregate": ("algorithm.trim", "algorithm.krum_keep", "algorithm.weighting"),
    "faults.kind": ("faults.factor",),
    "algorithm.staleness": ("algorithm.staleness_",),
    "algorithm.personal": ("algorithm.personal_layers", "algorithm.ditto_lambda"),
    "algorithm.schedule": ("algorithm.staleness", "algorithm.max_staleness", "algorithm.alpha"),
    "selection.name": ("selection.",),
    "train.lr_schedule": ("train.lr_decay",),
    "train.optimizer": ("train.momentum",),
    "train.engine": ("train.lanes",),
    "compression.method": ("compression.",),
    "privacy.clip": ("algorithm.weighting",),
}


@dataclass(frozen=True)
class Replay:
    """A replay that is ready to run."""

    original: Path
    run: RunFolder
    changes: list[str]
    """The overrides that change the training. With none, every round should match."""
    began_earlier: bool
    """Whether the run had an earlier release's rules or numerics, so that it need not match."""

    def first_difference(self) -> int | None:
        """Return the first round whose model differs from the original's, if any."""
        rounds = self.run.record.rounds_done
        then, now = (tables.read_rounds(path, rounds) for path in (self.original, self.run.path))
        pairs = zip(then, now, strict=True)
        tuned = [RunRecord.read(path).config.eval for path in (self.original, self.run.path)]
        alike = len({(each.finetune_epochs, each.finetune_lr, each.users) for each in tuned}) == 1
        return next((a.round for a, b in pairs if _differ(a, b, alike)), None)


def _differ(then: RoundRow, now: RoundRow, scored_alike: bool) -> bool:
    """Compare two rounds. Personal models have no digest, so their loss stands for them."""
    losses = [getattr(row, "personal_loss", None) for row in (then, now)]
    is_comparable = scored_alike and None not in losses and then.test_samples == now.test_samples
    return then.model_sha256 != now.model_sha256 or (
        is_comparable and len(set(map(repr, losses))) > 1
    )


def prepare_replay(
    original: Path, overrides: Settings, out: Path, datasets: Sequence[tuple[str, str]] = ()
) -> Replay:
    """Check the overrides, and make the folder in which a run is to be replayed. `datasets` are the
    names and paths of its sites' data."""
    earlier = RunRecord.read(original)
    if earlier.dataset is None or (earlier.config.rounds and not earlier.rounds_done):
        raise InputError(f"{original} has no finished round to replay. Resume it first.")
    if earlier.config.privacy.noise == "secret":
        raise InputError(
            f"{original} drew secret noise, so it cannot be replayed. Only a run with "
            "privacy.noise=seeded can."
        )
    before = settings.flatten(earlier.config.model_dump()) | {"rounds": earlier.rounds_done}
    if overrides.get("privacy.clip"):
        # The ledger's cohorts follow from the seed, so secret noise could not give a guarantee.
        before["privacy.noise"] = "seeded"
        is_chosen = overrides.keys() & {"privacy.unit", "privacy.mechanism"}
        if not (earlier.config.privacy.clip or is_chosen):
            before["privacy.sampling"] = "fixed"
    if _is_another_model(earlier, overrides) and follows_model(
        earlier.config, earlier.optimizer_keys
    ):
        before |= {f"train.{key}": None for key in earlier.optimizer_keys}
    config = _overridden(before, overrides)
    changed = settings.differences(earlier.config, config)
    if config.privacy.noise != "secret" and "privacy.noise" in changed:
        changed.remove("privacy.noise")
    if (
        bool(config.privacy.clip) != bool(earlier.config.privacy.clip)
        and config.privacy.sampling != "poisson"
    ):
        changed = [key for key in changed if key != "privacy.sampling"]
    for key in changed:
        if rule_of(key).replay is key_rules.OnReplay.FIXED:
            raise InputError(
                f"A replay cannot change {key}: the ledger holds only for the run's own cohorts, "
                "planned steps and stragglers. Start a new run instead."
            )
    if config.algorithm.is_asynchronous and "algorithm.partial_work" in changed:
        raise InputError(
            "A replay of an asynchronous run cannot change algorithm.partial_work: other updates "
            "would fill the buffer, and the server would step at other times. Start a new run."
        )
    if config.submodel.is_on != earlier.config.submodel.is_on:
        raise InputError(
            "A replay cannot add or remove sub-models, since the ledger's steps and times hold "
            "only for its own widths. Give the run's submodel.rule too, or start a new run."
        )
    if config.algorithm.passes != earlier.config.algorithm.passes and _is_timed(original, earlier):
        raise InputError(
            "Ditto trains two models in each step, so the ledger's steps and times would not hold "
            "for both runs. Start a new run instead."
        )
    if config.rounds > earlier.rounds_done:
        raise InputError(
            f"The ledger has only {earlier.rounds_done} rounds to replay. Lower rounds."
        )
    if config.data.path and not Path(config.data.path).exists():
        raise InputError(f"The run's data is not at {config.data.path}. Give it with --data.")
    changes = [key for key in changed if rule_of(key).replay is key_rules.OnReplay.RETRAINS]
    model = earlier.model
    if "model.name" in changed:
        model = ModelId.of(config.model.name or earlier.dataset.default_model)
        if model == earlier.model:
            changes.remove("model.name")
    record = RunRecord(
        config=config,
        replay_of=str(original.resolve()),
        dataset=earlier.dataset,
        model=model,
        engine=EngineId(
            name=config.train.engine if "train.engine" in changes else earlier.engine.name
        ),
        privacy_unverified=earlier.privacy_unverified,
        widths=earlier.widths,
        planner_sha256=earlier.planner_sha256,
    )
    if len(datasets) > 1:
        record.runtime = Runtime(nodes=len(datasets), data=list(datasets))
    if config.rounds == earlier.rounds_done:
        record.statistics_users = earlier.statistics_users
    if not {"privacy.epsilon", "privacy.noise_multiplier"} & set(changed):
        record.calibration = earlier.calibration
    is_same_build = config.model.options == earlier.config.model.options
    if is_same_build and not {"model.name", "train.engine", "train.device", "train.lanes"} & set(
        changes
    ):
        record.lanes = earlier.lanes
    if is_same_build and not {"model.name", "model.weights", "train.engine"} & set(changes):
        record.initial_sha256, record.frozen_sha256 = earlier.initial_sha256, earlier.frozen_sha256
    if not set(CODE_KEYS) & set(changed):
        record.imports_sha256 = earlier.imports_sha256
    if "algorithm.name" not in changed:
        record.algorithm_sha256 = earlier.algorithm_sha256
    for key, field in (("objective", "objective_sha256"), ("part", "part_sha256")):
        old, new = getattr(earlier.config.train, key), getattr(config.train, key)
        if f"train.{key}" in changed and old and new:
            moved = PluginId.of(new, {}, key)
            if (moved.name, moved.source_sha256) == (short_name(old), getattr(earlier, field)):
                changes.remove(f"train.{key}")
        if f"train.{key}" not in changes:
            setattr(record, field, getattr(earlier, field))
    if is_same_build and not any(
        key.startswith(("model.name", "train.objective", "train.options")) for key in changes
    ):
        # So that other numerics than the original's are noted.
        record.nodes = earlier.nodes
    return Replay(original, RunFolder(out, record), changes, earlier.began_earlier)


def _is_another_model(earlier: RunRecord, overrides: Settings) -> bool:
    if "model.name" not in overrides or earlier.dataset is None:
        return False
    return ModelId.of(overrides["model.name"] or earlier.dataset.default_model) != earlier.model


def _is_timed(run: Path, record: RunRecord) -> bool:
    return any(row.fleet_seconds for row in tables.read_rounds(run, record.rounds_done))


def _overridden(before: Settings, overrides: Settings) -> Config:
    stale: tuple[str, ...] = ()
    for switch, keys in FOLLOWERS.items():
        if str(overrides.get(switch, before[switch])).lower() != str(before[switch]).lower():
            stale += keys
    for key, options in (
        ("train.objective", "train.options."),
        ("train.part", "train.part_options."),
    ):
        if len({short_name(given.get(key) or "") for given in (before, before | overrides)}) > 1:
            stale += (options,)
    names = {str(given["algorithm.name"]).lower() for given in (before, before | overrides)}
    if len(names) > 1 and names & SUBMODEL_RULES.keys():
        stale += ("submodel.rule",)
    kept = {key: value for key, value in before.items() if not key.startswith(stale)}
    if str(overrides.get("algorithm.name")).lower() == "fedsgd":
        # It brings its own steps, which the ledger then has to fit.
        kept = {k: v for k, v in kept.items() if k.removeprefix("train.") not in FEDSGD}
    if "privacy.clip" in overrides and not overrides["privacy.clip"]:
        kept |= {f"privacy.{key}": None for key in ("noise", "delta", "sampling")}
    if "train.momentum" in stale:
        # Another optimiser's rate is of another size. Its schedule holds.
        kept.pop("train.lr", None)
    if before["algorithm.aggregate"] == "mean" and "algorithm.weighting" not in stale:
        # No preset chooses a weighting, so the run's own holds.
        kept.setdefault("algorithm.weighting", before["algorithm.weighting"])
    wanted = settings.override(kept, overrides)
    switches = {key: wanted.get(key) for key in ("algorithm.name", "algorithm.schedule")}
    if not settings.to_config(switches).algorithm.is_asynchronous:
        # So that what is refused is the change of schedule.
        wanted["train.concurrency"] = overrides.get("train.concurrency")
    return settings.to_config(wanted)
