"""A site's own privacy accounts: the steps of DP-SGD in one run, and the epsilon of all runs."""

import fcntl
import math
from pathlib import Path

from pydantic import BaseModel

from fedpace.common.errors import RunError
from fedpace.common.files import read_record, write_record
from fedpace.common.privacy.accounting import poisson_epsilon
from fedpace.common.protocol.training import TrainRequest

FILE_NAME, RUNS_FILE, FORMAT = "account.json", "privacy-budget.json", 1


class Terms(BaseModel):
    """All that the site's epsilon depends on, but for its steps."""

    noise_multiplier: float
    rate: float
    epsilon: float | None
    delta: float
    step_limit: int | None


class Account(BaseModel):
    """The content of account.json."""

    format: int = FORMAT
    user: str
    terms: Terms
    steps: int = 0


class Budget:
    """The steps that one trip may take. Without a file, the count is the server's."""

    def __init__(self, task: TrainRequest, samples: int, file: Path | None) -> None:
        assert task.dp_sgd
        self._task, self._file = task, file
        terms = Terms.model_validate(dict(task.dp_sgd) | {"rate": task.batch_size / samples})
        if file and file.exists():
            self._account = read_record(file, Account, FORMAT, "privacy account")
            if self._account.terms != terms:
                raise RunError("The server has changed the terms of the site's privacy account.")
        else:
            self._account = Account(user=task.user, terms=terms)
            if file:
                _verify(terms)
        self.spent = max(self._account.steps, task.dp_sgd.steps_before)

    @property
    def allowed(self) -> int:
        """The steps to take, which are none if the server would drop so few."""
        limit, wanted = self._account.terms.step_limit, self._task.steps
        left = wanted if limit is None else max(0, limit - self.spent)
        return wanted if left >= wanted else left * self._task.send_partial

    def spend(self, steps: int) -> None:
        """Count steps for good, which must come before their result leaves."""
        self.spent += steps
        if self._file:
            write_record(self._file, self._account.model_copy(update={"steps": self.spent}))


class Charges(BaseModel):
    """The content of privacy-budget.json."""

    format: int = FORMAT
    runs: dict[str, float] = {}
    """The epsilon of each run that has trained here under a budget, by its id."""


class RunBudgets:
    """What runs have spent of a site's budget. Their epsilons add up."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / RUNS_FILE

    def shortfall(self, run: str, epsilon: float, limit: float, charges: bool) -> float | None:
        """Return what is left for a run if that is too little. Otherwise, if it `charges`, enter
        the run's whole epsilon for good."""
        self._file.parent.mkdir(0o700, parents=True, exist_ok=True)
        # Nodes that share the folder must not both take the last of it.
        with self._file.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            found = Charges()
            if self._file.exists():
                found = read_record(self._file, Charges, FORMAT, "privacy budget")
            left = limit - math.fsum(spent for other, spent in found.runs.items() if other != run)
            if not 0 < epsilon <= left + 1e-9:
                return max(0, round(left, 9))
            if charges and epsilon > found.runs.get(run, 0):
                write_record(self._file, Charges(runs=found.runs | {run: epsilon}))
        return None


def _verify(terms: Terms) -> None:
    """Refuse terms that spend more than they claim. The site takes no arithmetic on trust."""
    if terms.epsilon is None:
        return
    noise, limit = terms.noise_multiplier, terms.step_limit
    # Another version of the accountant may differ in the last digits.
    if (
        not (noise and limit)
        or poisson_epsilon(noise, terms.rate, limit, terms.delta) > terms.epsilon * 1.001
    ):
        raise RunError(f"The server's noise is too little for an epsilon of {terms.epsilon:g}.")
