"""The interface of a pool that trains runs, on this machine or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Self

from fedpace.runs.worker import JobResult, RunJob

Watch = Callable[[list[RunJob]], None]
PROGRESS_SECONDS = 0.5


class Pool(ABC):
    """Workers that do several jobs at a time. Use it in a `with` block."""

    has_data = True
    """Whether its runs train on datasets that this machine has."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @abstractmethod
    def work(
        self, jobs: Iterable[RunJob], watch: Watch = lambda _: None
    ) -> Iterator[tuple[RunJob, JobResult]]:
        """Yield each job with its result as it ends, and pass the running jobs to `watch`."""

    @abstractmethod
    def cancel(self) -> None:
        """Stop the jobs that are running. Their runs can be resumed."""

    def threads_for(self, jobs: int) -> int:
        """Return the threads that each of so many simultaneous jobs should use."""
        return 1
