"""From the arrays that users send back to the next global model."""

import numpy as np

from common import compression
from common.weights import Vector, Weights, all_finite, layout, size_in_bytes
from server.aggregation import Mean, TrimmedMean, cast_like
from server.algorithms.chain import Chain
from server.algorithms.part import Work

NOT_FINITE = "the reply has NaN or infinite values"


class FlawError(Exception):
    """Why a reply is rejected."""


class Merger:
    """One round's. With no part and no compression, models are averaged as they come. Otherwise
    the trainable weights go through the chain as a change, and the others are averaged."""

    def __init__(self, chain: Chain, number: int, weights: Weights) -> None:
        config, trainable = chain.config, chain.trainable
        self._chain, self._weights, self._compression = chain, weights, config.compression
        self._compressed = config.compression.method != "none"
        self._start: Vector | None = None
        self.mu = config.algorithm.mu
        if chain.parts or self._compressed:
            self._start = trainable.vector(weights)
            self.mu = chain.begin(number, self._start)
        self._layout = layout(weights)
        if self._compressed:
            self._layout = compression.encoded_layout(trainable.size, config.compression)
            self._layout += layout(trainable.others(weights))
        self.reply_bytes = size_in_bytes(self._layout)
        is_mean = config.algorithm.aggregate == "mean"
        self._aggregate = Mean() if is_mean else TrimmedMean(config.algorithm.trim)

    def read(self, arrays: Weights) -> Weights:
        if layout(arrays) != self._layout:
            raise FlawError("the reply's weights have the wrong shapes or types")
        trainable = self._chain.trainable
        if self._compressed:
            encoded = len(arrays) - len(trainable.others(self._weights))
            try:
                change = compression.decode(arrays[:encoded], trainable.size, self._compression)
            except IndexError as error:
                raise FlawError("the reply names weights that the model lacks") from error
            arrays = [change, *arrays[encoded:]]
        elif self._start is not None:
            arrays = [trainable.vector(arrays) - self._start, *trainable.others(arrays)]
        if not all_finite(arrays):
            raise FlawError(NOT_FINITE)
        return arrays

    def result(self) -> Weights | None:
        """None if the model stays as it was."""
        merged, trainable = self._aggregate.result(), self._chain.trainable
        if self._start is None:
            return cast_like(merged, self._weights) if merged else None
        if self._chain.config.privacy.clip:
            # Noise comes even if nobody replied, and no user moves what the noise does not cover.
            merged = [merged[0] if merged else np.zeros(trainable.size)]
            merged += trainable.others(self._weights)
        if not merged:
            return None
        moved = self._start + self._chain.step(merged[0])
        return cast_like(trainable.merge(moved, merged[1:]), self._weights)

    def add(self, item: tuple[Work, Weights]) -> None:
        """Takes what `read` gave, in summing order."""
        work, arrays = item
        if self._start is not None:
            arrays = [self._chain.contribution(work, arrays[0]), *arrays[1:]]
        self._aggregate.add(arrays, work.weight)
