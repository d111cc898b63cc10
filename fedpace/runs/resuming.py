"""Whether a run may go on under a config that was given anew."""

from operator import attrgetter

from common.config import Config, Model
from common.config.key_rules import Resume, rule_of
from common.config.settings import CODE_KEYS, differences
from common.errors import InputError
from common.own_code import OwnCode
from server.storage.run_record import RunRecord


def other_settings(earlier: RunRecord, wanted: Config) -> list[str]:
    """The keys that make it another experiment, paths included."""
    if wanted.model.name is None and earlier.dataset:
        wanted = wanted.model_copy(update={"model": Model(name=earlier.dataset.default_model)})
    changed = differences(earlier.config, wanted)
    return [key for key in changed if rule_of(key).resume is not Resume.FREE]


def adopt(record: RunRecord, wanted: Config) -> None:
    """Files may have moved, since the run checks their content when it starts."""
    for key in other_settings(record, wanted):
        if rule_of(key).resume is Resume.FIXED or not _may_have_moved(key, record.config, wanted):
            raise InputError(f"A resumed run cannot change {key}. Start a new run instead.")
    record.config = wanted


def _may_have_moved(key: str, before: Config, after: Config) -> bool:
    if key not in CODE_KEYS:
        return True
    old, new = (OwnCode.named(attrgetter(key)(config)) for config in (before, after))
    return bool(old and new and old.member == new.member)
