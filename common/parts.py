"""What all parts of an algorithm declare, and the interface of a part that runs on a node."""

import re
from collections.abc import Mapping, Set
from enum import Enum
from typing import Any, ClassVar, Generic, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import TypeVar

from fedpace.common.model.weights import Vector
from fedpace.common.plugins import PluginType

# Keeps the names of a custom part's arrays apart from those of the built-in parts.
STATE_PREFIX = "client_"


class Need(Enum):
    """Something that a part requires and that another part may withhold."""

    INDIVIDUAL_UPDATES = "each user's own update"
    """The server sees each user's update, and not only the sum."""
    INDIVIDUAL_LOSSES = "each user's own loss"
    """The server sees each user's training loss."""
    SYNCHRONOUS_ROUNDS = "a server that waits while users train"
    """The server's state does not change between sending a model and receiving its update."""
    DELTAS = "updates that are added to the model as deltas"
    """The server adds users' deltas, and does not mix their whole models."""
    PLAIN_SGD = "updates that are sums of gradients"
    """Users train with SGD."""
    CLIENT_STATE = "state that users carry from one trip to the next"
    """Each user's state is stored between its trips."""
    WHOLE_MODEL = "the whole model on every device"
    """No user is given a sub-model."""


class Part:
    """A piece of an algorithm, which declares what it needs and what it withholds from others."""

    needs: Set[Need] = frozenset()
    """What the part requires. A run in which another part withholds one of these is refused."""
    withholds: ClassVar[Mapping[Need, str]] = {}
    """What the part takes away from other parts, each with the reason for the refusal."""


class LocalTrip(Protocol):
    """One user's trip, as a client part sees it. Vectors hold the shared trainable weights."""

    user: str
    """The user's id."""
    round: int
    """The round in which the trip started, counting from 1."""
    lr: float
    """The learning rate of the trip."""
    samples: int
    """The number of the user's training samples."""
    steps: int
    """The steps that the user has taken, which is 0 before training."""
    correction: Vector | None
    """What is added to each gradient, or None. Set it in `before_training`."""
    delta: Vector
    """The trained weights less `weights`. Read or replace it in `after_training`."""

    @property
    def weights(self) -> Vector:
        """The global model that the user was given. It is read-only."""

    @property
    def rng(self) -> np.random.Generator:
        """Random numbers that follow from the seed, the round and the user."""


TripT = TypeVar("TripT", bound=LocalTrip, default=LocalTrip)
UserState = dict[str, NDArray[Any]]


class ClientPart(Part, Generic[TripT]):
    """A part of an algorithm that runs on the node, around each user's training.

    Override any of the hooks. One object serves many users at once, so keep everything that must
    outlast a hook in `state`, and draw random numbers only from `trip.rng`.
    """

    options: Mapping[str, Any]
    """The numbers and texts under train.part_options."""

    def init_state(self, size: int) -> Mapping[str, ArrayLike]:
        """Return a new user's state, given the length of a weight vector. Its arrays keep these
        names, shapes and types. It is stored only after a trip whose update is accepted."""
        return {}

    def before_training(self, trip: TripT, state: UserState) -> None:
        """Prepare the trip, for example by setting `trip.correction`."""

    def after_training(self, trip: TripT, state: UserState) -> None:
        """Change `trip.delta` and `state`, before any compression or masking. It is not called
        for partial work that the server would drop."""


CUSTOM_CLIENT_PART: PluginType[ClientPart] = PluginType(
    "client part",
    ClientPart,
    ("init_state", "before_training", "after_training"),
    "train.part_options",
)


def initial_state(part: ClientPart, size: int) -> UserState:
    """Return copies of a custom part's first arrays, under the names by which they are stored."""
    state = {}
    for key, value in part.init_state(size).items():
        array = np.array(value)
        if not re.fullmatch(r"[a-z_0-9]{1,64}", key) or array.dtype.kind not in "biuf":
            raise ValueError(
                f"init_state returns {key!r}. Use names of lower-case letters, digits and "
                "underscores, and arrays of numbers"
            )
        state[STATE_PREFIX + key] = array
    return state
