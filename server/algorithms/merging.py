"""From the arrays that users send back to the next global model."""

import numpy as np

from fedpace.common.model.weights import (
    DeviceUpdate,
    Vector,
    Weights,
    all_finite,
    layout,
    size_in_bytes,
)
from fedpace.common.protocol import compression
from fedpace.server.algorithms.aggregates import Mean, TrimmedMean, cast_like
from fedpace.server.algorithms.base import Work
from fedpace.server.algorithms.pipeline import AlgorithmPipeline, ServerAlgorithm
from fedpace.server.state import PartState, ServerState
from fedpace.server.storage.arrays import SpillBuffer

NOT_FINITE = "the reply has NaN or infinite values"


class InvalidUpdateError(Exception):
    """Why a reply is rejected."""


class Merger:
    """One round's. With no part and no compression, models are averaged as they come. Otherwise
    the trainable weights go through the chain as a change, and the others are averaged. Weights
    that are each user's own pass it by."""

    def __init__(self, algorithm: ServerAlgorithm, state: ServerState) -> None:
        self._sharing, self._whole, config = algorithm.sharing, state.weights, algorithm.config
        trainable, weights = self._sharing.trainable, self._sharing.shared(state.weights)
        self._config, self._trainable, self._weights = config, trainable, weights
        self._compressed = config.compression.method != "none"
        self._as_changes = (
            bool(algorithm.parts)
            or self._compressed
            or config.algorithm.is_asynchronous
            or config.privacy.secure_aggregation
        )
        self._start = trainable.vector(weights) if self._as_changes else np.empty(0, np.float32)
        self._chain = AlgorithmPipeline(algorithm, state.parts, state.round + 1, self._start)
        self.mu = self._chain.mu()
        self._layout = layout(weights)
        if self._compressed:
            self._layout = compression.encoded_layout(trainable.size, config.compression)
            self._layout += layout(trainable.others(weights))
        self.bytes_up = size_in_bytes(self._layout)
        self.model_bytes = size_in_bytes(layout(weights))
        is_mean = config.algorithm.aggregate == "mean"
        self.overflow = SpillBuffer(algorithm.user_states.parent)
        self._aggregate = Mean() if is_mean else TrimmedMean(config.algorithm.trim, self.overflow)

    def correction(self, user: str) -> Vector | None:
        return self._chain.correction(user)

    def bytes_down(self, correction: Vector | None) -> int:
        return self.model_bytes + (0 if correction is None else correction.nbytes)

    def read(self, arrays: Weights | DeviceUpdate, start: Weights) -> Weights | DeviceUpdate:
        """`start` is the model that the user was given."""
        if isinstance(arrays, DeviceUpdate):
            if self._as_changes or not isinstance(self._aggregate, Mean):
                return self.read(arrays.fetch(), start)
            if not arrays.stack.finite[arrays.lane]:
                raise InvalidUpdateError(NOT_FINITE)
            return arrays
        arrays = self._well_formed(arrays)
        trainable, method = self._trainable, self._config.compression
        if self._compressed:
            encoded = len(arrays) - len(trainable.others(self._weights))
            try:
                change = compression.decode(arrays[:encoded], trainable.size, method)
            except IndexError as error:
                raise InvalidUpdateError("the reply names weights that the model lacks") from error
            arrays = [change, *arrays[encoded:]]
        elif self._as_changes:
            arrays = [trainable.vector(arrays) - self._vector(start), *trainable.others(arrays)]
        if not all_finite(arrays):
            raise InvalidUpdateError(NOT_FINITE)
        return arrays

    def _well_formed(self, arrays: Weights | DeviceUpdate) -> Weights:
        if isinstance(arrays, DeviceUpdate) or layout(arrays) != self._layout:
            raise InvalidUpdateError("the reply's weights have the wrong shapes or types")
        return arrays

    def add(self, work: Work, arrays: Weights | DeviceUpdate, start: Weights) -> None:
        """Takes what `read` gave, in summing order."""
        if isinstance(arrays, DeviceUpdate):
            assert isinstance(self._aggregate, Mean)
            return self._aggregate.add_resident(arrays, work.weight)
        if self._as_changes:
            arrays = [self._chain.contribution(work, arrays[0]), *arrays[1:]]
        self._aggregate.add(arrays, work.weight)

    def finish(self) -> tuple[Weights, dict[str, PartState]]:
        """The next model, the very same list if nothing moved it, and the parts' states."""
        merged = self._merged()
        if self._config.privacy.clip:
            # Noise comes even if nobody replied, and no user moves what the noise does not cover.
            merged = [merged[0] if merged else np.zeros(self._trainable.size)]
            merged += self._trainable.others(self._weights)
        if merged and self._as_changes:
            merged = self._trainable.merge(self._start + self._chain.step(merged[0]), merged[1:])
        if not merged:
            return self._whole, self._chain.snapshot()
        shared = cast_like(merged, self._weights)
        return self._sharing.with_shared(self._whole, shared), self._chain.snapshot()

    def _vector(self, model: Weights) -> Vector:
        is_current = model is self._whole
        return self._start if is_current else self._trainable.vector(self._sharing.shared(model))

    def _merged(self) -> Weights:
        return self._aggregate.result()
