"""The counting of steps and samples, on which server and clients must agree."""

import math

# BatchNorm divides by a batch's spread, which fewer samples than this do not show.
FEWEST_FOR_BATCHNORM = 4


def steps_per_epoch(samples: int, batch_size: int) -> int:
    return -(-samples // batch_size)


def examples_seen(steps: int, samples: int, batch_size: int) -> int:
    epochs, further_steps = divmod(steps, steps_per_epoch(samples, batch_size))
    return epochs * samples + further_steps * batch_size


def weight_of(weighting: str, steps: int, samples: int, batch_size: int) -> int:
    if weighting == "work":
        return examples_seen(steps, samples, batch_size)
    return samples if weighting == "samples" else 1


def steps_within(seconds: float, step_rate: float) -> int:
    # Nudged, since 0.29 * 100 is a little under 29.
    return math.floor(step_rate * seconds * (1 + 1e-12))


def padded_rows(batch_size: int | str, samples: int) -> int:
    """The config's batch size, or for a much smaller user the next power of two from 32."""
    enough = max(32, 1 << (samples - 1).bit_length())
    return enough if isinstance(batch_size, str) else min(batch_size, enough)
