"""Accounts for the attempts that a change of coordinator has cut short, and records its cost."""

from __future__ import annotations

from collections.abc import Iterable

from elastic_mpi.core.failover.handover import Underway
from elastic_mpi.core.pool.attempts import FailedAttempt, Verdict
from elastic_mpi.engine.scheduler.attempts import Attempts
from elastic_mpi.engine.scheduler.failover.predecessor_notes import PredecessorNotes
from elastic_mpi.engine.scheduler.failover.reconciler import Reconciler
from elastic_mpi.engine.scheduler.failover.recovered import RecoveredWork
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Hold, Orphan, TaskRecord


class Interruptions:
    def __init__(
        self,
        state: PoolState,
        attempts: Attempts,
        earlier: PredecessorNotes,
        recovered: RecoveredWork,
        reconciler: Reconciler,
    ) -> None:
        self._state = state
        self._failures = attempts.failures
        self._killer = attempts.killer
        self._earlier = earlier
        self._recovered = recovered
        self._reconciler = reconciler
        self._count = 0
        self._lost_seconds = 0.0
        self._resumed_at: float | None = None
        self._recorded: object = None

    @property
    def has_recovered_work(self) -> bool:
        return self._recovered.has_any

    def inherit_pasts(self, tasks: Iterable[TaskRecord]) -> None:
        """Charge replayed tasks with the attempts that counted against them before."""
        for task, attempts in self._earlier.take_pasts(tasks):
            self._failures.inherit(task, attempts)

    def charge(self, tasks: Iterable[TaskRecord]) -> None:
        """Charge those replayed tasks that were running and have to begin again."""
        for task, underway in self._earlier.take_underway(tasks):
            if task.is_unfinished and not (task.orphan or Hold.ITS_WORKER in task.holds):
                self._failures.note_saved(task, underway.place, underway.saved)
                self._failures.charge(task, self._cut_short(underway))

    def release_displaced(self) -> None:
        """Release attempts whose keys have a new meaning, so that no task waits behind one."""
        for orphan in self._recovered.orphans():
            task = self._state.tasks.get(orphan.key)
            if task and Hold.REPLAY not in task.holds and not task.fits(orphan.graph_id):
                self._release(orphan)

    def release_unclaimed(self) -> None:
        """Release the recovered work that no client has claimed."""
        for orphan in self._recovered.orphans():
            if orphan.claimed_by is None:
                self._release(orphan)
        self._recovered.release_values()

    def record_unheard(self, attempts: Iterable[Underway]) -> None:
        """Record attempts of which neither the worker nor the client has been heard again."""
        for underway in attempts:
            if not self._earlier.has_returned(underway.graph_id):
                attempt = self._cut_short(underway)
                self._failures.record_attempt(underway.label, attempt, underway.saved)

    def note_resumed(self) -> None:
        self._resumed_at = self._resumed_at or self._state.journal.now()

    def record(self) -> None:
        if self._state.predecessor is None:
            return
        cost = {
            "resumed_at": self._resumed_at,
            "ran_on": self._recovered.ran_on,
            "results": self._reconciler.carried_results,
            "interrupted": self._count,
            "lost": self._lost_seconds,
        }
        if cost != self._recorded:
            self._recorded = cost
            self._state.journal.record("takeover", **cost)

    def _release(self, orphan: Orphan) -> None:
        self._recovered.release(orphan.key, orphan.worker)
        if self._earlier.has_returned(orphan.graph_id):
            return  # Its client has given the task up itself.
        seconds = self._state.clock() - orphan.started_at
        cause = "its client did not come back after a change of coordinator"
        attempt = FailedAttempt(orphan.worker.place, seconds, Verdict.CANCELLED, cause)
        self._add(attempt)
        self._failures.record_attempt(str(orphan.key), attempt)
        is_alone = not self._state.assignments.running_on(orphan.worker)
        if is_alone and not orphan.has_ended:
            self._killer.end(orphan.run_id, is_urgent=False)

    def _cut_short(self, underway: Underway) -> FailedAttempt:
        predecessor = self._state.predecessor
        assert predecessor is not None
        seconds = max(0.0, predecessor.seen_at - underway.started_at)
        verdict = Verdict.CANCELLED if predecessor.was_warned else Verdict.LOST
        attempt = FailedAttempt(underway.place, seconds, verdict, "it went with the coordinator")
        self._add(attempt, underway.saved)
        return attempt

    def _add(self, attempt: FailedAttempt, saved: float = 0.0) -> None:
        self._count += 1
        self._lost_seconds += max(0.0, attempt.seconds - saved)
