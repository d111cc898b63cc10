"""Checking what the nodes brought against the run, and writing it down."""

from common import environment
from common.config import Model
from common.errors import InputError
from server.fleet.owners import slow_users
from server.record import DatasetRecord, NodeRecord
from server.roster import Roster
from server.run_folder import RunFolder
from server.tables import UserRow


class OtherDataError(InputError):
    """The nodes' data is not what the run was trained on."""


def admit(run: RunFolder, roster: Roster) -> None:
    """Changes the record in memory only, so a later refusal leaves the folder as it was."""
    record, facts = run.record, roster.facts.values()
    dataset = DatasetRecord(
        fingerprint=roster.fingerprint(),
        users=len(facts),
        train_samples=sum(user.train for user in facts),
        test_samples=sum(user.test for user in facts),
        classes=roster.schema.classes,
        default_model=roster.schema.default_model,
    )
    if record.dataset and record.dataset.fingerprint != dataset.fingerprint:
        remedy = (
            "Give the run's dataset with --data" if record.replay_of else "Put the old data back"
        )
        raise OtherDataError(
            f"This is not the run's data, or it has changed: {_describe(dataset)} now, and "
            f"{_describe(record.dataset)} in the run. {remedy}."
        )
    _check_settings(run, roster)
    nodes = [
        NodeRecord(
            name=slot.name,
            users=len(slot.survey.users),
            step_rate=slot.hello.step_rate,
            platform=slot.survey.platform,
            arithmetic=slot.survey.arithmetic,
        )
        for slot in roster.slots
    ]
    _note_oddities(run, roster, nodes)
    config = record.config.model_copy(update={"model": Model(name=roster.model_name)})
    found = {"dataset": dataset, "model": roster.model, "nodes": nodes}
    run.record = record.model_copy(update=found | {"config": config})


def user_rows(roster: Roster, accuracy: dict[str, float]) -> list[UserRow]:
    devices = roster.fleet.devices if roster.fleet else {}
    slow = slow_users(devices) if devices else set()
    return [
        UserRow(
            user=user,
            node=roster.slot_of[user].name,
            train_samples=facts.train,
            test_samples=facts.test,
            test_accuracy=accuracy.get(user),
            device=devices[user].name if devices else "",
            slow=user in slow if devices else None,
        )
        for user, facts in roster.facts.items()
    ]


def _check_settings(run: RunFolder, roster: Roster) -> None:
    config = run.record.config
    if config.stop.early and all(roster.sizes[u] == f.train for u, f in roster.facts.items()):
        raise InputError(
            f"eval.validation = {config.eval.validation} holds out no sample of any user, so the "
            "run could not stop early. Raise it."
        )
    if config.fleet.clock == "real" and not (roster.all_devices() or run.record.replay_of):
        raise InputError("fleet.clock = real needs real nodes. Add --on cluster.")


def _describe(dataset: DatasetRecord) -> str:
    return f"{dataset.users} users with fingerprint {dataset.fingerprint[:12]}"


def _note_oddities(run: RunFolder, roster: Roster, nodes: list[NodeRecord]) -> None:
    config, note = run.record.config, run.notes.add
    if not all(slot.survey.repeatable for slot in roster.slots):
        note(
            "The model draws unseeded random numbers, so this run cannot be repeated. "
            "Give its layers a keras.random.SeedGenerator."
        )
    else:
        reference = (run.record.nodes or nodes)[0]
        for node in nodes:
            if node.arithmetic != reference.arithmetic:
                note(
                    f"The arithmetic of the node {node.name} ({node.platform}) differs from that "
                    f"of {reference.name} ({reference.platform}), so replay will not be exact."
                )
    if run.record.versions != environment.versions():
        note(f"The run was continued with other versions: {environment.versions()}.")
    if 0 < len(roster.trainable) < config.train.clients_per_round:
        note(
            f"Only {len(roster.trainable)} users have training data, so each round takes them all."
        )
    if config.privacy.noise == "secret":
        note("The noise and the cohorts are secret, so this run cannot be replayed or repeated.")
    elif config.privacy.noise_multiplier:
        note("The noise is seeded: it protects nobody from those who know the seed.")
    if config.stragglers.share and config.stragglers.unit == "epoch" and config.train.epochs == 1:
        note('With one epoch and stragglers.unit = "epoch", stragglers do no work at all.')
