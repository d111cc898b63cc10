"""Comparing two models on a site's test samples, with an interval from the jackknife."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedpace.client.data import testing_samples
from fedpace.client.encoding import encoded
from fedpace.client.engines.base import Engine
from fedpace.client.evaluation import score_users
from fedpace.common.data.dataset import Dataset
from fedpace.common.data.samples import Samples
from fedpace.common.model.weights import Weights
from fedpace.common.protocol.evaluation import MetricState, Score
from fedpace.common.protocol.results import FinalModel
from fedpace.common.site_result import SiteScores
from fedpace.common.tasks import metrics
from fedpace.common.tasks.metrics import Metric
from fedpace.common.tasks.registry import task_of

BLOCKS = 20
Block = list[tuple[Score, MetricState]]


class BlockScores:
    """A model's score, and its scores without each block of the test samples."""

    def __init__(
        self,
        engine: Engine,
        dataset: Dataset,
        final: FinalModel,
        weights_of: Callable[[str], Weights],
    ) -> None:
        self._engine, self._task, self._metric = engine, task_of(dataset.schema), final.metric
        task, dataset = final.scoring, encoded(dataset, engine.encoder)
        blocks: list[Block] = [[] for _ in range(BLOCKS)]
        # Many users go into the blocks whole, and each of a few is dealt out over them.
        pieces = 1 if len(task.users) >= BLOCKS else BLOCKS
        for number, user in enumerate(task.users):
            (x, y), weights = testing_samples(dataset, user), weights_of(user)
            for piece in range(min(pieces, len(y))):
                part = Samples(x[piece::pieces], y[piece::pieces])
                (score,), state = score_users(engine, weights, [part], dataset.schema, task)
                blocks[(number + piece) % BLOCKS].append((score, state))
        blocks = list(filter(None, blocks))
        self.samples = sum(score.samples for block in blocks for score, _ in block)
        self.value = self._pooled(blocks)
        self.left_out = [self._pooled(blocks[:n] + blocks[n + 1 :]) for n in range(len(blocks))]

    def _pooled(self, blocks: Sequence[Block]) -> float | None:
        if not blocks:
            return None
        scores, states = zip(*(pair for block in blocks for pair in block), strict=True)
        values = self._task.pool(self._metric, list(scores), state := MetricState.of(states)).values
        if state.counters:
            values |= self._engine.metric_values(metrics.rounded(state.counters))
        value = values.get(self._metric.name)
        return value if value is not None and math.isfinite(value) else None


def compared(metric: Metric, federated: BlockScores, alone: BlockScores) -> SiteScores:
    """Return both scores, and whether the test samples can tell them apart."""
    from scipy.stats import t

    found = SiteScores(
        metric=metric.name, test_samples=alone.samples, federated=federated.value, alone=alone.value
    )
    gaps = np.array(federated.left_out, float) - np.array(alone.left_out, float)
    if federated.value is None or alone.value is None or len(gaps) < 2 or np.isnan(gaps).any():
        return found
    error = math.sqrt((len(gaps) - 1) * gaps.var())
    # A share cannot show less than one sample's worth.
    margin = max(float(t.ppf(0.975, len(gaps) - 1)) * error, metric.is_share / alone.samples)
    gap = federated.value - alone.value
    better = "The federated model" if metric.merit(gap) > 0 else "The site's own model"
    verdict = f"{better} is better here."
    if abs(gap) <= margin:
        verdict = f"{alone.samples:,} test samples cannot tell the two apart."
    return found.model_copy(update={"interval": (gap - margin, gap + margin), "verdict": verdict})
