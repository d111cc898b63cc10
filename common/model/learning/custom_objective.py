"""A user's `Objective`, tried out on a few random samples and then called from the step."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import numpy as np
from keras import ops

from fedpace.common.data.samples import Samples
from fedpace.common.errors import InputError, RunError
from fedpace.common.model.learning.learner import Learner, ObjectiveInputs, Values
from fedpace.common.model.learning.traits import trial_samples
from fedpace.common.model.weights import Vector
from fedpace.common.objective import CUSTOM_OBJECTIVE, Batch, Objective, ObjectiveFile
from fedpace.common.plugins import wrap_user_errors
from fedpace.common.seeding import stream


class CustomObjective:
    def __init__(self, file: ObjectiveFile, classes: int) -> None:
        self._file, self._subject = file, f"The objective {file.name}"
        self.made = CUSTOM_OBJECTIVE.load(file.name)
        if type(self.made).loss is Objective.loss:
            unused = CUSTOM_OBJECTIVE.uncalled(self.made, file.name)
            raise InputError(" ".join([f"{file.name} defines no `loss`.", *unused]))
        with wrap_user_errors(f"{self._subject} cannot be given its attributes", file.name):
            self.made.options, self.made.classes = MappingProxyType(dict(file.options)), classes
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._is_per_sample = False

    def prepare(self, samples: Samples) -> dict[str, Vector]:
        with wrap_user_errors(f"{self._subject} fails in `prepare`", self._file.name, RunError):
            # Copies, which it may change as it likes.
            given = self.made.prepare(samples.x.copy(), samples.y.copy())
            if not isinstance(given, Mapping):
                raise TypeError(f"it must return a dictionary, not {type(given).__name__}")
            found: dict[str, Vector] = {str(k): np.array(v, np.float32) for k, v in given.items()}
        shapes = {name: value.shape for name, value in found.items()}
        if self._shapes is not None and shapes != self._shapes:
            raise RunError(
                f"{self._subject}: `prepare` must give the same shapes for any data, and gave "
                f"{self._shapes} and then {shapes}."
            )
        self._shapes = shapes
        return found

    def loss(self, batch: Batch) -> Any:
        if batch.sample_weight is None or not self._is_per_sample:
            return ops.mean(ops.cast(self.made.loss(batch), "float32"))
        # It is weighted already, and would be once more as a part of each sample's loss.
        usual = ops.divide_no_nan(batch.usual_loss, ops.mean(batch.sample_weight))
        losses = ops.cast(self.made.loss(replace(batch, usual_loss=usual)), "float32")
        return ops.mean(losses * batch.sample_weight)

    def try_out(self, learner: Learner) -> None:
        """Uncompiled, where an error still names its line."""
        x, y = trial_samples(learner.model, learner.schema)
        samples = Samples(ops.convert_to_numpy(x), ops.convert_to_numpy(y))
        before = self._attributes()
        try:
            self.prepare(Samples(samples.x[:1], samples.y[:1]))
            prepared = self.prepare(samples)
        except RunError as error:
            raise InputError(str(error)) from error
        if self._attributes() != before:
            raise InputError(
                f"{self._subject} changes `self` in `prepare`, and one step serves all users. "
                "Return the values instead, and read them from batch.prepared."
            )
        rng, (live, frozen) = stream(0, "objective"), learner.split_weights()
        trainable, state = learner.arrays(live, rng)
        given = Values(*map(_tensors, (trainable, state, frozen.arrays)))
        lesson = ObjectiveInputs(
            *given[:2], {k: ops.convert_to_tensor(v) for k, v in prepared.items()}
        )
        shaken = [(w + rng.normal(0, 0.05, w.shape)).astype(w.dtype) for w in trainable]
        with wrap_user_errors(f"{self._subject} fails", self._file.name):
            tried = given, given._replace(trainable=_tensors(shaken))
            found = [self.made.loss(learner.batch(v, x, y, True, lesson)[0]) for v in tried]
        if not ops.is_tensor(found[0]) or tuple(found[0].shape) not in ((), (len(samples.y),)):
            raise InputError(
                f"{self._subject} must return a tensor with one number, or one for each sample, "
                f"and gave {type(found[0]).__name__} of shape {getattr(found[0], 'shape', None)} "
                f"for {len(samples.y)} samples."
            )
        self._is_per_sample = len(found[0].shape) == 1
        if np.array_equal(*map(ops.convert_to_numpy, found)):
            raise InputError(f"{self._subject} is the same for any weights, so nothing is learnt.")

    def _attributes(self) -> str:
        return repr(vars(self.made))

    def warnings(self, has_custom_loss: bool) -> Iterator[str]:
        if has_custom_loss and "usual_loss" not in CUSTOM_OBJECTIVE.names_in(self.made):
            yield (
                "The model's own loss only scores it, since the objective does not use "
                "batch.usual_loss."
            )


def _tensors(arrays: list[Any]) -> list[Any]:
    return list(map(ops.convert_to_tensor, arrays))
