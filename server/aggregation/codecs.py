"""The forms in which users upload their work, and how an aggregate of each moves the model."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from typing_extensions import override

from fedpace.common.config import Config
from fedpace.common.model.partition import ModelView
from fedpace.common.model.submodel import Slice
from fedpace.common.model.weights import (
    DeviceUpdate,
    Layout,
    Trainable,
    Vector,
    Weights,
    all_finite,
    layout,
    size_in_bytes,
)
from fedpace.common.parts import Need, Part
from fedpace.common.protocol import compression
from fedpace.common.secure import fixed_point

NOT_FINITE = "the reply has NaN or infinite values"


class InvalidUpdateError(Exception):
    """The reason why a reply is rejected."""


class Codec(Part):
    """Reads one round's uploads. This base takes whole models and leaves them as they are, since
    subtracting the global model would move their low bits."""

    def __init__(self, config: Config, view: ModelView, model: Weights) -> None:
        self._config, self._view, self._model = config, view, model
        self.shared = view.extract(model)
        self.others = view.trainable.others(self.shared)
        """The shared arrays that are not trainable, such as BatchNorm's statistics."""
        self.vector = self._vector()
        """The shared trainable weights, which the algorithm's parts see."""
        self._layout = self._upload_layout()
        self.bytes_down, self.bytes_up = map(size_in_bytes, (layout(self.shared), self._layout))

    def decode(self, arrays: Weights | DeviceUpdate, start: Weights) -> Weights | DeviceUpdate:
        """Return an upload as the aggregator takes it. The user was given the model `start`."""
        if not isinstance(arrays, DeviceUpdate):
            return _finite(self._well_formed(arrays))
        if not arrays.stack.finite[arrays.lane]:
            raise InvalidUpdateError(NOT_FINITE)
        return arrays

    def narrowed(self, part: Slice, start: Weights) -> "Codec":
        """Return the codec of a user who was given that part of the model `start`."""
        arrays, trainable = part.extract(start), self._view.trainable
        shapes = {position: arrays[position].shape for position in trainable.positions}
        return type(self)(self._config, ModelView(Trainable(shapes, len(arrays))), arrays)

    def decode_part(self, arrays: Weights, start: Weights, part: Slice) -> Weights:
        """Return a sub-model's upload as `decode` would, with zeros for what it lacks."""
        narrow = self.narrowed(part, start)
        decoded = narrow.decode(arrays, narrow.shared)
        assert isinstance(decoded, list)
        whole = [np.zeros(array.shape, array.dtype) for array in self.unchanged]
        part.put(self.by_array(whole), narrow.by_array(decoded))
        return whole

    @cached_property
    def unchanged(self) -> Weights:
        """The decoded upload of a user who has changed nothing."""
        return self.shared

    def by_array(self, decoded: Weights) -> Weights:
        """Return views of a decoded upload, one for each of the model's arrays."""
        return decoded

    def apply(self, aggregate: Weights, step: Callable[[Vector], Vector]) -> Weights:
        """Return the next model, given the aggregate and the algorithm's step."""
        with np.errstate(over="ignore"):
            shared = [
                np.asarray(array if old.dtype.kind == "f" else np.rint(array), old.dtype)
                for array, old in zip(aggregate, self.shared, strict=True)
            ]
        return self._view.embed(self._model, shared)

    def vector_of(self, model: Weights) -> Vector:
        """Return the shared trainable weights of this or an earlier model."""
        if model is self._model:
            return self.vector
        return self._view.trainable.vector(self._view.extract(model))

    def _vector(self) -> Vector:
        return np.empty(0, np.float32)

    def _upload_layout(self) -> Layout:
        return layout(self.shared)

    def _well_formed(self, arrays: Weights | DeviceUpdate) -> Weights:
        arrays = arrays.fetch() if isinstance(arrays, DeviceUpdate) else arrays
        if layout(arrays) != self._layout:
            raise InvalidUpdateError("the reply's weights have the wrong shapes or types")
        return arrays


class DeltaCodec(Codec):
    """Takes whole models, and decodes each to its trainable delta followed by its other arrays."""

    @override
    def decode(self, arrays: Weights | DeviceUpdate, start: Weights) -> Weights:
        arrays, trainable = self._well_formed(arrays), self._view.trainable
        return _finite(
            [trainable.vector(arrays) - self.vector_of(start), *trainable.others(arrays)]
        )

    @override
    def apply(self, aggregate: Weights, step: Callable[[Vector], Vector]) -> Weights:
        delta, *others = aggregate
        return super().apply(self._view.trainable.merge(self.vector + step(delta), others), step)

    @cached_property
    @override
    def unchanged(self) -> Weights:
        return [np.zeros_like(self.vector), *self.others]

    @override
    def by_array(self, decoded: Weights) -> Weights:
        return self._view.trainable.merge(decoded[0], decoded[1:])

    @override
    def _vector(self) -> Vector:
        return self._view.trainable.vector(self.shared)


class CompressedCodec(DeltaCodec):
    """Takes a compressed delta followed by the other arrays."""

    needs = frozenset({Need.INDIVIDUAL_UPDATES})

    @override
    def decode(self, arrays: Weights | DeviceUpdate, start: Weights) -> Weights:
        arrays = self._well_formed(arrays)
        count = len(arrays) - len(self.others)
        try:
            delta = compression.decode(arrays[:count], self.vector.size, self._config.compression)
        except IndexError as error:
            raise InvalidUpdateError("the reply names weights that the model lacks") from error
        return _finite([delta, *arrays[count:]])

    @override
    def _upload_layout(self) -> Layout:
        encoded = compression.encoded_layout(self.vector.size, self._config.compression)
        return encoded + layout(self.others)


class MaskedCodec(DeltaCodec):
    """Takes masked integers, which mean nothing until the secure aggregator has summed them."""

    @override
    def decode(self, arrays: Weights | DeviceUpdate, start: Weights) -> Weights:
        return self._well_formed(arrays)

    @override
    def _upload_layout(self) -> Layout:
        size = sum(array.size for array in self.shared) + fixed_point.EXTRAS
        if self._config.algorithm.correction != "none":
            size += self.vector.size + fixed_point.EXTRAS
        return [((size,), np.dtype(np.uint32).str)]


def _finite(arrays: Weights) -> Weights:
    if not all_finite(arrays):
        raise InvalidUpdateError(NOT_FINITE)
    return arrays
