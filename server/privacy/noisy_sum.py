"""Clipping users' updates, and adding noise to their sum."""

import math
from dataclasses import replace
from typing import ClassVar, Protocol

import numpy as np
from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.model.weights import Vector, Weights
from fedpace.common.parts import Need
from fedpace.common.privacy.noise import CipherStream, RandomSource
from fedpace.common.seeding import stream
from fedpace.server.aggregation.base import Aggregator, Wrapper
from fedpace.server.ledger import LedgerBuilder
from fedpace.server.privacy import blt
from fedpace.server.privacy.guarantees import Guarantee
from fedpace.server.rounds.round import Round
from fedpace.server.state import PartState, ServerState
from fedpace.server.trips import Update

PART_NAME = "noise"
# Adaptive clipping, with the defaults of Andrew et al. 2021, arXiv:1905.03871.
FIRST_CLIP, CLIP_RATE, USERS_PER_VOTE_NOISE = 0.1, 0.2, 20
# The clip doubles, or halves, for as long as every round so far has been this far on one side.
FAR_FROM_MEDIAN = 0.25
# Without any signal, the clip would wander to 0 or to infinity.
LEAST_CLIP, MOST_CLIP = 1e-8, 1e8


def clip_after(config: Config, state: ServerState) -> float:
    """Return the clip of the round that follows a state."""
    if config.privacy.clip != "auto":
        return config.privacy.clip or 0
    return float(state.parts[PART_NAME].arrays["clip"]) if PART_NAME in state.parts else FIRST_CLIP


def without_buffers(state: ServerState) -> ServerState:
    """Return a state without the secret memory of its noise."""
    if not (part := state.parts.get(PART_NAME)):
        return state
    arrays = {key: array for key, array in part.arrays.items() if key != "buffers"}
    return replace(state, parts=state.parts | {PART_NAME: PartState(arrays, {})})


def random_source(config: Config, purpose: str, round_number: int) -> RandomSource:
    """Return secret random numbers, unless the config asks for seeded ones."""
    is_secret = config.privacy.noise == "secret"
    return CipherStream() if is_secret else stream(config.seed, purpose, round_number)


class Voters(Protocol):
    """Whatever clips a round's updates."""

    votes: float
    """The sum of a half for each update within the clip, and minus a half for each beyond it."""


class Clipping(Wrapper):
    """Scales each delta down to a largest norm."""

    def __init__(self, inner: Aggregator, clip: float) -> None:
        super().__init__(inner)
        self._clip, self.votes = clip, 0.0

    @override
    def add(self, update: Update) -> None:
        delta = update.on_host[0].astype(np.float64)
        norm = math.sqrt(np.square(delta).sum())
        delta *= self._clip / max(self._clip, norm)
        self.votes += 0.5 if norm <= self._clip else -0.5
        self._inner.add(replace(update, arrays=[delta, *update.on_host[1:]]))


class NoisySum(Wrapper):
    """Adds noise to a sum of clipped deltas. Under an adaptive clip, the users' votes are one more
    coordinate of the same release, so the guarantee covers both."""

    withholds: ClassVar = {Need.CLIENT_STATE: "that would carry a user's data into later rounds"}

    def __init__(
        self, inner: Aggregator, voters: Voters, guarantee: Guarantee, round_: Round
    ) -> None:
        super().__init__(inner)
        self._voters, self._guarantee, self._count = voters, guarantee, 0
        self._config, self._codec, self._round = round_.config, round_.codec, round_.number
        self._clip = clip_after(round_.config, round_.state)
        self._state = dict(round_.state.parts.get(PART_NAME, PartState({}, {})).arrays)

    @override
    def add(self, update: Update) -> None:
        self._inner.add(update)
        self._count += 1

    @override
    def end(self, ledger: LedgerBuilder, clock: float) -> float:
        ledger.totals["clip"] = self._clip if self._config.privacy.clip == "auto" else None
        return self._inner.end(ledger, clock)

    @override
    def result(self) -> Weights:
        size, cohort = self._codec.vector.size, self._guarantee.cohort
        # Noise is added even if nobody replied.
        mean, *_ = self._inner.result() or [np.zeros(size)]
        noise, multiplier = self._draw(size + 1), self._guarantee.calibration.noise_multiplier
        if self._config.privacy.clip == "auto":
            multiplier = self._adapt_clip(multiplier, noise[-1])
        # Dividing by those who replied would tell how many did. No user moves the other arrays.
        total = mean * self._count + multiplier * self._clip * noise[:-1]
        return [total / cohort, *self._codec.others]

    @override
    def snapshot(self) -> dict[str, PartState]:
        return {PART_NAME: PartState(self._state, {})} if self._state else {}

    def _draw(self, size: int) -> Vector:
        fresh = random_source(self._config, "noise", self._round).standard_normal(size)
        if not (buffers := self._guarantee.calibration.buffers):
            return fresh
        memory = self._state.get("buffers", np.zeros((len(buffers.decays), size)))
        noise, self._state["buffers"] = blt.correlate(buffers, memory, fresh)
        return noise

    def _adapt_clip(self, multiplier: float, noise: float) -> float:
        """Move the next clip towards the median norm, and return the deltas' multiplier with which
        both together spend what `multiplier` would."""
        cohort = self._guarantee.cohort
        # In a small cohort the usual noise on the votes would leave none of the budget for deltas.
        deviation = max(cohort / USERS_PER_VOTE_NOISE, 2 * multiplier) if multiplier else 0
        excess = np.clip((self._voters.votes + deviation * noise) / cohort, -0.5, 0.5)
        # The paper's rate would spend dozens of rounds on finding the scale of the updates.
        direction = -np.sign(excess) * (abs(excess) > FAR_FROM_MEDIAN)
        direction *= direction == self._state.get("direction", direction)
        self._state["direction"] = np.array(direction)
        clip = self._clip * (2**direction if direction else math.exp(-CLIP_RATE * excess))
        self._state["clip"] = np.array(min(max(clip, LEAST_CLIP), MOST_CLIP))
        return multiplier and float((multiplier**-2 - (2 * deviation) ** -2) ** -0.5)
