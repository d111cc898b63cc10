"""A last bit of training on a user's own data, before it is scored or predicts."""

from client.batches import TrainingSamples
from client.engines.interface import Engine
from client.training import train
from common.model.weights import Weights
from common.protocol.counting import padded_rows, steps_per_epoch
from common.protocol.models import Padding
from common.protocol.scoring import FineTuning


def fine_tuned(
    engine: Engine, weights: Weights, how: FineTuning, user: str, samples: TrainingSamples
) -> Weights:
    if not (count := len(samples.y)):
        return weights
    batch_size = count if how.batch_size == "full" else min(how.batch_size, count)
    sizes = {"batch_size": batch_size, "steps": how.epochs * steps_per_epoch(count, batch_size)}
    own = {"user": user, "padding": Padding(rows=padded_rows(how.batch_size, count))}
    return train(engine, weights, samples, how.like.model_copy(update=sizes | own))[0]
