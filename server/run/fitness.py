"""Settings that these nodes or their data cannot follow."""

from common.errors import InputError
from server.population import Population
from server.storage.run_record import RunRecord
from server.timing.measured import is_measured


def check_settings(record: RunRecord, population: Population) -> None:
    config, tested = record.config, population.census.sizes[:, 1] > 0
    is_new = not (record.rounds_done or record.replay_of)
    if config.eval.validation and is_new and not population.held_out.any():
        raise InputError(
            f"eval.validation = {config.eval.validation} holds out no sample of any user. Raise it."
        )
    if config.has_own_models and tested.any() and not population.trains[tested].any():
        raise InputError(
            "No user has both training and test samples, so no model of a user's own could be "
            "scored. Prepare the data with -t sample."
        )
    if config.privacy.secure_aggregation and len(population.trainable) < 2:
        raise InputError("A sum hides nothing of a single user. Secure aggregation needs more.")
    if config.algorithm.baseline == "central":
        if not population.holder_of_all:
            raise InputError("central needs one node that holds every user, and none here does.")
        return
    if config.fleet.clock == "real" and not (population.on_real_devices or record.replay_of):
        raise InputError("fleet.clock = real needs real nodes. Add --on cluster.")
    if record.replay_of:
        return
    measured = is_measured(config, population)
    if config.stop.fleet_seconds and not (measured or config.fleet.members):
        raise InputError(
            "stop.fleet_seconds needs a clock: a fleet such as fleet.name=phones, or real nodes "
            "with no drawn stragglers."
        )
    if measured and config.algorithm.is_asynchronous and config.algorithm.mu_rule == "adaptive":
        raise InputError(
            "An adaptive mu waits for some users' losses after each step, so quick nodes would "
            "wait for slow ones. Use a fixed mu, or a fleet's virtual clock."
        )
    if measured and config.algorithm.is_asynchronous and config.measure.dissimilarity:
        raise InputError(
            "measure.dissimilarity would hold every node up. Run without it, and then add it to "
            "`fedpace replay`."
        )
