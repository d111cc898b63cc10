"""A limit on the time that advice takes."""

import math
import time
from collections.abc import Iterable, Iterator

from typing_extensions import override

from fedpace.runs.pool import Pool, Watch
from fedpace.runs.worker import JobResult, RunJob


class OutOfTimeError(Exception):
    """The time limit has passed, and the runs that were under way have been stopped."""


class LimitedPool(Pool):
    """Another pool, which stops working so many seconds from now."""

    def __init__(self, pool: Pool, seconds: float | None) -> None:
        self._pool, self._end = pool, time.monotonic() + (seconds or math.inf)

    @override
    def work(
        self, jobs: Iterable[RunJob], watch: Watch = lambda _: None
    ) -> Iterator[tuple[RunJob, JobResult]]:
        def watch_clock(running: list[RunJob]) -> None:
            if time.monotonic() > self._end:
                self.cancel()
                raise OutOfTimeError
            watch(running)

        return self._pool.work(jobs, watch_clock)

    @override
    def cancel(self) -> None:
        self._pool.cancel()

    @override
    def threads_for(self, jobs: int) -> int:
        return self._pool.threads_for(jobs)
