"""What a node checks and prepares when a run is set up."""

from functools import reduce
from itertools import product

from fedpace.client.encoding import Encoder, encoded
from fedpace.client.engines.base import Engine
from fedpace.client.sample_cache import stored_samples
from fedpace.common.data import user_lists
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import SPLITS
from fedpace.common.errors import InputError
from fedpace.common.model.backends import cuda_errors, engine_spec
from fedpace.common.model.text import Cuts
from fedpace.common.protocol.handshake import SetupRequest


def check_device(engine: Engine, setup: SetupRequest) -> None:
    """Raise InputError unless the engine is on the kind of device that the run asks for."""
    if setup.gpu and not engine.on_gpu:
        spec = engine_spec(setup.model.engine.name)
        raise InputError(
            f"train.device is gpu, and {spec.title} sees none. It needs {spec.gpu_package}, "
            "and either --on local, --on cluster or a client started with --gpu."
            + (f" {spec.title} said: {said}" if (said := cuda_errors()) else "")
        )
    if engine.on_gpu and not setup.gpu:
        raise InputError("This node trains on a GPU. Set train.device=gpu, or restart it.")


def read_ahead(
    dataset: Dataset, encoder: Encoder | None, setup: SetupRequest, is_device: bool
) -> Cuts | None:
    """Apply any frozen prefix now, since in a round that would count against the server's wait.
    Return how much text is cut, if the model reads text."""
    if not encoder:
        return None
    everyone = dataset.users
    users = user_lists.among(everyone, user_lists.from_bits(setup.users, len(everyone)))
    for user, split in product(users, SPLITS) if is_device and encoder.prefix else ():
        stored_samples(encoded(dataset, encoder), user, split)
    if not (text := encoder.text):
        return None
    parts = (text.cuts(dataset.texts(*each)) for each in product(users, SPLITS))
    return reduce(Cuts.plus, parts, Cuts())
