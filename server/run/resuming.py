"""Whether a run may go on under a config that was given anew."""

from operator import attrgetter

from fedpace.common.config import Config
from fedpace.common.config.key_rules import OnResume, rule_of
from fedpace.common.config.sections import ROUND_LIMIT
from fedpace.common.config.settings import (
    CODE_KEYS,
    Settings,
    differences,
    flatten,
    override,
    to_config,
)
from fedpace.common.errors import InputError
from fedpace.common.model.pretrained.files import is_pretrained
from fedpace.common.plugins import Plugin
from fedpace.server.algorithms.base import CUSTOM_ALGORITHM
from fedpace.server.local_training import with_optimizer
from fedpace.server.storage.run_record import RunRecord


def other_settings(earlier: RunRecord, wanted: Config) -> list[str]:
    """Return the keys that would make it another experiment, paths included."""
    if wanted.model.name is None and earlier.dataset:
        wanted = wanted.with_values(model={"name": earlier.dataset.default_model})
    wanted = with_optimizer(wanted, earlier.optimizer_keys if earlier.dataset else {})
    changed = differences(earlier.config, wanted)
    return [key for key in changed if rule_of(key).resume is not OnResume.FREE]


def with_changes(record: RunRecord, changes: Settings) -> Config:
    """Return the run's config as `resume` is asked to change it."""
    before = flatten(record.config.model_dump())
    wanted, train = to_config(override(before, changes)), record.config.train
    follows_rounds = train.lr_decay_rounds == max(1, record.config.rounds)
    if follows_rounds and "train.lr_decay_rounds" not in changes:
        # It was most likely the default, which a run with more rounds would not have had.
        return to_config(override(before, changes | {"train.lr_decay_rounds": None}))
    return wanted


def adopt(record: RunRecord, wanted: Config) -> None:
    """Give the record the wanted config, or refuse it. Files may have moved, since the run checks
    their content when it starts."""
    changed = other_settings(record, wanted)
    if "rounds" in changed and (cause := why_not_further(record, wanted)):
        raise InputError(f"The run cannot go on to {wanted.rounds} rounds: {cause}")
    if fixed := ", ".join(sorted(k for k in changed if not _may_change(k, record.config, wanted))):
        raise InputError(f"A resumed run cannot change {fixed}. Start a new run instead.")
    record.config = with_optimizer(wanted, record.optimizer_keys if record.dataset else {})
    if "rounds" in changed and record.finished:
        record.status = "interrupted"


def why_not_further(record: RunRecord, wanted: Config) -> str | None:
    """Return why its rounds so far are not those of a run that had the wanted rounds from the
    start."""
    before = record.config
    if record.stopped == "time" or before.rounds == ROUND_LIMIT:
        return "it ends when stop.fleet_seconds is spent, and that cannot be raised."
    if wanted.rounds <= record.rounds_done:
        return f"it has done {record.rounds_done} already. Give more, or use `fedpace replay`."
    if before.privacy.epsilon:
        return f"its noise is just enough for privacy.epsilon over {before.rounds} rounds."
    if before.privacy.method == "blt":
        return f"its correlated noise was chosen for {before.rounds} rounds."
    if record.status == "diverged":
        return "it has diverged."
    if (span := before.train.lr_decay_rounds) and span != wanted.train.lr_decay_rounds:
        return (
            f"its learning rate has decayed over {span} rounds, and that of a longer run decays "
            f"more slowly. Add train.lr_decay_rounds={span} to keep the schedule as it is."
        )
    name = wanted.algorithm.name
    if before.algorithm.is_custom and "rounds" in CUSTOM_ALGORITHM.names_in(
        CUSTOM_ALGORITHM.load(name)
    ):
        return f"{before.algorithm.title} may read `rounds`, and so have trained otherwise."
    return None


def _may_change(key: str, before: Config, after: Config) -> bool:
    if rule_of(key).resume is OnResume.FIXED:
        return False
    if key == "model.weights":
        return bool(before.model.weights and after.model.weights)
    if key == "fleet.trace":
        return bool(before.fleet.trace_file and after.fleet.trace_file)
    if key not in CODE_KEYS:
        return True
    if key == "model.name" and is_pretrained(before.model.name):
        return is_pretrained(after.model.name)
    old, new = (Plugin.named(attrgetter(key)(config)) for config in (before, after))
    return bool(old and new and old.member == new.member)
