"""The Python API. It trains in worker processes, so the caller's imports do not affect a run."""
