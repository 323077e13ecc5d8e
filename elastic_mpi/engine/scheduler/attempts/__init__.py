"""Sends a task to its worker, and judges what comes of it.

`dispatch.py` makes the message that starts an attempt. `outcomes.py` hears that it has begun and
how it has ended, and doubts an outcome that a cancellation may have caused. `failures.py` charges a
failed attempt to the task, its host or its job, by the rules of `core/failures/blame.py`.
`checkpoint_calls.py` serves an attempt's checkpoints, and `scratch_folders.py` cleans up after it.

A task never has two attempts at once: `killer.py` ends one that the pool has given up, as after a
timeout (`timeouts.py`), and holds the task until then. `fresh_inputs.py` replaces what that attempt
may have changed, and `consistency.py` sees that all users of a result have the same value.
`progress.py` and `forecasts.py` count and time what has finished.
"""

from __future__ import annotations

from dask.typing import Key

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.acceptance import Acceptance, Outcome
from elastic_mpi.engine.scheduler.attempts.checkpoint_calls import CheckpointCalls
from elastic_mpi.engine.scheduler.attempts.consistency import Consistency
from elastic_mpi.engine.scheduler.attempts.dispatch import Dispatch
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.forecasts import Forecasts
from elastic_mpi.engine.scheduler.attempts.fresh_inputs import FreshInputs
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.attempts.outcomes import Outcomes
from elastic_mpi.engine.scheduler.attempts.progress import Progress
from elastic_mpi.engine.scheduler.attempts.scratch_folders import ScratchFolders
from elastic_mpi.engine.scheduler.attempts.timeouts import Timeouts
from elastic_mpi.engine.scheduler.clients import Clients
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.resume import Resume
from elastic_mpi.engine.scheduler.shuffle import Shuffles
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import TaskRecord
from elastic_mpi.engine.scheduler.workers import Workers


class Attempts:
    def __init__(
        self,
        state: PoolState,
        resume: Resume,
        results: Results,
        shuffles: Shuffles,
        clients: Clients,
        placement: Placement,
        workers: Workers,
    ) -> None:
        self._state = state
        self.dispatch = Dispatch(state, resume.origins, results, placement, clients.snapshots)
        self.killer = AttemptKiller(state, workers.replacements)
        self.consistency = Consistency(state, results, shuffles.p2p, self.killer)
        self.failures = Failures(state, results, placement, self.killer, shuffles.p2p)
        self.fresh_inputs = FreshInputs(state, results, self.consistency)
        self.forecasts = Forecasts(state)
        self.progress = Progress(state, results, self.forecasts, self.failures)
        self.scratch_folders = ScratchFolders(state)
        acceptance = Acceptance(
            state, results, shuffles, placement, self.consistency, self.failures, self.progress
        )
        self.outcomes = Outcomes(
            state, results, placement, clients.taken_items, self.killer, self.failures, acceptance
        )
        timeouts = Timeouts(state, self.killer)
        checkpoint_calls = CheckpointCalls(
            state, resume.origins, results, clients.taken_items, self.consistency, self.failures
        )

        state.scheduler.handlers.update(
            reserve_checkpoint=checkpoint_calls.reserve,
            put_checkpoint=checkpoint_calls.put,
            get_checkpoint=checkpoint_calls.get,
        )
        self._reschedule = state.scheduler.stream_handlers["reschedule"]
        state.scheduler.stream_handlers.update(
            {
                wire.STARTED: self._on_started,
                wire.ATTEMPT_ENDED: self._on_ended,
                "reschedule": self._on_reschedule,
            }
        )
        state.jobs.add(self.failures.tick)
        state.jobs.add(self.outcomes.tick)
        state.jobs.add(self.killer.tick)
        state.jobs.add(self.fresh_inputs.tick)
        state.slow_jobs.add(self.outcomes.read_stock_heartbeats)
        state.slow_jobs.add(timeouts.tick)
        state.slow_jobs.add(self.forecasts.tick)
        state.slow_jobs.add(self.progress.record)

    def on_report(self, key: Key, outcome: Outcome) -> None:
        """Take a worker's news that a task has returned or raised."""
        assignment = self._state.assignments.current(key, outcome.message["run_id"])
        if assignment is None or assignment.worker.address != outcome.message["worker"]:
            outcome.tell_dask()  # It knows what to do with stale news.
            return
        if folder := outcome.report.get("scratch"):
            self.scratch_folders.add(assignment.task, folder)
        self.outcomes.receive(assignment, outcome)

    def on_left_worker(self, task: TaskRecord) -> None:
        """End a task's assignment, just before Dask takes the task off its worker."""
        if assignment := task.assignment:
            self._state.assignments.remove(assignment)
            self._state.abandoned.abandon(assignment)
            self.fresh_inputs.on_left_worker(assignment)

    def _on_started(self, key: Key, run_id: int, worker: str) -> None:
        self.outcomes.on_started(key, run_id, worker)
        self.fresh_inputs.on_started(run_id)

    def _on_ended(self, run_id: int, **_: object) -> None:
        self._state.abandoned.on_ended(run_id)
        self.fresh_inputs.on_ended(run_id)

    def _on_reschedule(self, key: Key, worker: str, **news: object) -> None:
        task = self._state.tasks.get(key)
        if task and task.assignment and task.assignment.worker.address == worker:
            self._state.assignments.mark_settled(task.assignment)
        self._reschedule(key=key, worker=worker, **news)
