"""The graphs of a pretrained text encoder, which take each batch in micro-batches."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from typing_extensions import override

from fedpace.client.engines.local_step import backward
from fedpace.client.engines.tensorflow.graphs import Graphs, differentiate_sparsely
from fedpace.common.model.learning.learner import Minibatch, ObjectiveInputs, Values
from fedpace.common.protocol.messages import StepSpec

# The most tokens in a micro-batch, padding included, unless one text has more.
TOKENS = 256


class TextGraphs(Graphs):
    """Graphs whose memory does not grow with the batch, and that compute little padding. Such a
    model has no randomness and no statistics, so its samples do not affect each other."""

    @override
    def _backward(
        self,
        values: Values,
        batch: Minibatch,
        spec: StepSpec | None,
        objective: ObjectiveInputs | None,
    ) -> Any:
        # An objective may compare a batch's samples.
        if objective:
            return super()._backward(values, batch, spec, objective)

        def part(rows: Any) -> Any:
            x, y, weights = (None if each is None else tf.gather(each, rows) for each in batch[:3])
            share = tf.ones_like(rows, tf.float32) * tf.cast(tf.size(rows), tf.float32)
            share /= tf.cast(tf.shape(batch.x)[0], tf.float32)
            scaled = Minibatch(x, y, share if weights is None else share * weights)
            gradients, _, loss = backward(
                self.learner, differentiate_sparsely, values, scaled, spec, None
            )
            return gradients, loss

        # Not a constant, or the graph would keep several copies of all these zeros.
        zero = tf.cast(tf.minimum(0, tf.size(batch.y)), tf.float32)
        zeros = [tf.fill(value.shape, zero) for value in values.trainable], zero
        gradients, loss = self._summed(batch.x, part, zeros)
        return gradients, values.state, loss

    @override
    def _logits(self, values: Values, x: Any) -> Any:
        whole, shape = super()._logits, (tf.shape(x)[0], self.learner.schema.classes)

        def part(rows: Any) -> Any:
            return tf.scatter_nd(rows[:, None], whole(values, tf.gather(x, rows)), shape)

        return self._summed(x, part, tf.zeros(shape))

    @override
    def _sums(self, values: Values, x: Any, y: Any) -> Any:
        whole = super()._sums

        def part(rows: Any) -> Any:
            return whole(values, tf.gather(x, rows), tf.gather(y, rows))

        return self._summed(x, part, tf.zeros(2, tf.float64))

    def _summed(self, x: Any, function: Callable[[Any], Any], zeros: Any) -> Any:
        """Return the sum of a function of row indices over micro-batches of like lengths."""
        texts = [x[:, span] for column, span in self.learner.schema.spans if column.is_text]
        lengths = tf.math.count_nonzero(tf.concat(texts, axis=1) >= 0, axis=1, dtype=tf.int32)
        order = tf.argsort(lengths, direction="DESCENDING", stable=True)

        def add(start: Any, total: Any) -> Any:
            end = start + tf.maximum(1, TOKENS // tf.maximum(1, lengths[order[start]]))
            return end, tf.nest.map_structure(_added, total, function(order[start:end]))

        def has_more(start: Any, _: Any) -> Any:
            return start < tf.size(order)

        return tf.while_loop(has_more, add, (0, zeros), parallel_iterations=1)[1]


def _added(total: Any, part: Any) -> Any:
    if isinstance(part, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(total, part.indices[:, None], part.values)
    return tf.ensure_shape(total + part, total.shape)
