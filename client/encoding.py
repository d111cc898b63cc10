"""Reading a dataset as an engine computes on it: text as tokens, and past any frozen prefix."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples, Split
from fedpace.common.data.schema import Schema
from fedpace.common.data.user_lists import Indices
from fedpace.common.model.text import TextEncoder, Texts

TRIAL_TOKENS = 4


@dataclass(frozen=True, eq=False)
class Encoder:
    """What turns a model's inputs into the samples that its engine takes."""

    schema: Schema
    """The schema of those samples."""
    text: TextEncoder | None
    prefix: Callable[[NDArray[Any]], NDArray[np.float32]] | None

    def __call__(self, x: NDArray[Any], texts: Texts) -> NDArray[Any]:
        """Return the samples. Their bytes may depend on the others that they come with."""
        x = self.text(x, texts) if self.text else x
        return self.prefix(x) if self.prefix else x


class EncodedDataset(Dataset):
    """A dataset whose samples are encoded as they are read. A user's split is always encoded whole,
    so a sample has the same bytes whatever it is read for."""

    def __init__(self, base: Dataset, encoder: Encoder) -> None:
        vars(self).update(vars(base))
        self._plain, self._encoder = base, encoder
        self.schema, self.users = encoder.schema, base.users

    @override
    def stored(self, user: str, split: Split) -> Samples:
        x, y = self._plain.read(user, split)
        texts = self._plain.texts(user, split) if self._encoder.text else {}
        return Samples(self._encoder(x, texts), y)

    @override
    def annotation(
        self, name: str, indices: Indices, split: Split = "train"
    ) -> NDArray[Any] | None:
        return self._plain.annotation(name, indices, split)


# The cache of samples goes by the dataset, so each request must get the same one.
_encoded = lru_cache(maxsize=32)(EncodedDataset)


def encoded(dataset: Dataset, encoder: Encoder | None) -> Dataset:
    """Return a dataset as an engine with that encoder takes it."""
    return _encoded(dataset, encoder) if encoder else dataset


def short_texts(x: NDArray[Any], encoder: Encoder | None) -> NDArray[Any]:
    """Pad all but the first tokens of synthetic samples, so that a trial step on them is quick."""
    if encoder and encoder.text:
        for span in (span for column, span in encoder.schema.spans if column.is_text):
            x[:, span][:, TRIAL_TOKENS:] = encoder.text.tokenizer.padding
    return x
