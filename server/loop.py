"""A run from its last checkpoint, or its start, to its end."""

import math
import time
from pathlib import Path

from flwr.app import ConfigRecord
from flwr.serverapp import Grid

from common.console import err
from common.environment import load_tensorflow
from common.errors import InputError, RunError
from common.messages import to_record, to_weights
from common.models import ModelId
from common.weights import layout, sha256
from server.admission import admit, user_rows
from server.algorithms import own, privacy
from server.checkpoint import Checkpoint
from server.merging import NOT_FINITE
from server.progress import progress
from server.recording import Recording
from server.run_folder import RunFolder
from server.strategy import FederatedStrategy
from server.tables import LedgerRow, RoundRow, UserRow

# A test loss this many times that of guessing is worth a warning.
SUSPECT_LOSS = 100


class RoundLoop:
    def __init__(self, grid: Grid, run: RunFolder) -> None:
        self._grid, self._run = grid, run
        record = run.record
        config = self._config = record.config
        if record.model and config.model.name and ModelId.of(config.model.name) != record.model:
            raise InputError(f"The model {config.model.name} has changed since the run began.")
        source = own.digest(config.algorithm)
        if record.algorithm_sha256 not in (None, source):
            raise InputError(
                f"The algorithm {config.algorithm.name} has changed since the run began."
            )
        record.algorithm_sha256 = source
        self._recording = None
        if record.replay_of:
            self._recording = Recording(Path(record.replay_of), config.rounds)
        self._strategy = FederatedStrategy(config, record.runtime.nodes, run.notes, self._recording)
        load_tensorflow()
        self._courier, self._roster = self._strategy.connect(grid)
        admit(run, self._roster)

    def finish(self) -> None:
        run, config = self._run, self._config
        model = self._strategy.build_model(self._grid)
        state = run.rewind() or Checkpoint(0, model.get_weights())
        if layout(state.weights) != layout(model.get_weights()):
            raise InputError(f"The checkpoint in {run.path} does not fit the run's model.")
        if not state.round:
            run.write_table(UserRow, user_rows(self._roster, {}))
        name, users = Path(self._roster.model_name).name, len(self._roster.facts)
        err.print(f"{config.algorithm}: {name}, {users} users, {len(self._roster.slots)} node(s)")
        self._restore(state)
        divergence = None
        with progress(state.round + 1, config.rounds) as show:
            while state.round < config.rounds and not (divergence or state.watch.stopped):
                ledger, row, after = self._play(state)
                if not self._roster.anyone_connected():
                    # A round that lost everyone says nothing about the run, so it gets another go.
                    self._restore(state)
                    ledger, row, after = self._play(state)
                state = after
                divergence = self._diagnose(state, row)
                if state.round == config.rounds or divergence or state.watch.stopped:
                    accuracy = self._strategy.evaluation.user_accuracy
                    run.write_table(UserRow, user_rows(self._roster, accuracy))
                # A resumed run must meet the divergence again, so that round is no checkpoint.
                run.commit(ledger, row, None if divergence else state)
                show(row, ledger)
        run.save_checkpoint()
        model.set_weights(state.weights)
        run.save_model(model)
        run.save_record(
            status="diverged" if divergence else "complete",
            rounds_done=state.round,
            stopped=state.watch.stopped,
            privacy=privacy.spent(config, len(self._roster.trainable), state.round),
            model_sha256=sha256(state.weights),
            error=divergence,
        )
        if divergence:
            raise RunError(divergence)

    def _restore(self, state: Checkpoint) -> None:
        self._arrays = to_record(state.weights)
        self._chain = self._strategy.restore(self._grid, self._run.user_states, state.parts)

    def _play(self, state: Checkpoint) -> tuple[list[LedgerRow], RoundRow, Checkpoint]:
        strategy, config, number = self._strategy, self._config, state.round + 1
        self._roster.refresh()
        start = time.monotonic()
        tasks = strategy.configure_train(number, self._arrays, ConfigRecord(), self._grid)
        replies = self._courier.exchange(tasks, strategy.patience, self._roster.windows())
        self._arrays = strategy.aggregate_train(number, replies)[0] or self._arrays
        seconds, outcome = time.monotonic() - start, strategy.outcome

        start = time.monotonic()
        tasks = strategy.configure_evaluate(number, self._arrays, ConfigRecord(), self._grid)
        replies = self._courier.exchange(tasks, config.nodes.timeout, self._roster.windows())
        evaluated = strategy.aggregate_evaluate(number, replies) is not None
        eval_seconds = time.monotonic() - start

        weights = to_weights(self._arrays)
        row = RoundRow.model_validate(
            {
                "round": number,
                "seconds": round(seconds, 6),
                "eval_seconds": round(eval_seconds, 6) if evaluated else None,
                "model_sha256": sha256(weights),
                **outcome.metrics,
                **strategy.evaluation.metrics,
            }
        )
        faulty_rounds = state.faulty_rounds + bool(outcome.faults) if row.train_loss is None else 0
        watch = state.watch.after(row.validation_accuracy, config.stop)
        after = Checkpoint(number, weights, faulty_rounds, self._chain.snapshot(), watch)
        return outcome.ledger, row, after

    def _diagnose(self, state: Checkpoint, row: RoundRow) -> str | None:
        """Why the run has diverged, if it has. Raises if its nodes do nothing but fail."""
        advice = "Try a lower train.lr."
        if row.test_loss is not None:
            if not math.isfinite(row.test_loss):
                return f"The run diverged: round {row.round} has no finite test loss. {advice}"
            guessing = math.log(max(2, self._roster.schema.classes))
            if row.test_loss > SUSPECT_LOSS * guessing:
                self._run.notes.add(
                    f"The run may have diverged: its test loss passed {SUSPECT_LOSS} times that "
                    f"of guessing. {advice}"
                )
        # Enough replies that one bad node among good ones is unlikely to explain them all.
        outcome = self._strategy.outcome
        limit = min(self._config.rounds, max(3, math.ceil(10 / len(outcome.ledger))))
        if state.faulty_rounds < limit or not outcome.faults:
            return None
        if NOT_FINITE in outcome.faults:
            return f"The run diverged: by round {row.round} users send only NaN or inf. {advice}"
        raise RunError(f"No reply was usable for {limit} rounds: {outcome.faults[0].rstrip('.')}.")
