"""The counting of steps and samples, on which server and clients must agree."""


def validation_size(samples: int, share: float) -> int:
    return int(share * samples)


def steps_per_epoch(samples: int, batch_size: int) -> int:
    return -(-samples // batch_size)


def examples_seen(steps: int, samples: int, batch_size: int) -> int:
    epochs, further_steps = divmod(steps, steps_per_epoch(samples, batch_size))
    return epochs * samples + further_steps * batch_size
