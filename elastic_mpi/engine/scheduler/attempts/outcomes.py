"""Hears that an attempt has begun or ended, and decides whether to believe its outcome.

A cancellation's signal reaches a task's subprocesses too, and the task may then fail, or return a
partial result. So an outcome that follows the end of a subprocess waits until its ranks have said
that no such signal came.
"""

from __future__ import annotations

from dask.typing import Key

from elastic_mpi.core.failures.verdicts import HeldOutcome, judge_outcome
from elastic_mpi.core.pool.membership import SETTLE
from elastic_mpi.engine.scheduler.attempts.acceptance import Acceptance, Outcome
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment


class Outcomes:
    def __init__(
        self,
        state: PoolState,
        results: Results,
        placement: Placement,
        taken_items: TakenItems,
        killer: AttemptKiller,
        failures: Failures,
        acceptance: Acceptance,
    ) -> None:
        self._state = state
        self._results = results
        self._placement = placement
        self._taken_items = taken_items
        self._killer = killer
        self._failures = failures
        self._acceptance = acceptance
        self._doubted: dict[Assignment, tuple[HeldOutcome, Outcome]] = {}

    def on_started(self, key: Key, run_id: int, worker: str) -> None:
        state = self._state
        record = state.workers.get(worker)
        if record is None:
            return
        record.last_begun = run_id
        if assignment := state.assignments.current(key, run_id):
            state.assignments.mark_running(assignment)
            self._results.on_task_begun(assignment)
        else:  # This news has crossed that of the task's release.
            state.abandoned.add(key, state.tasks.get(key), record, run_id, state.clock())

    def read_stock_heartbeats(self) -> None:
        """Learn what stock workers have begun, of which only their heartbeats tell."""
        for worker in self._state.workers:
            if worker.supervisor:
                continue
            for ts, seconds in worker.ws.executing.items():
                assignment = self._state.tasks[ts].assignment
                if assignment and assignment.worker is worker:
                    self._state.assignments.mark_running(assignment, seconds)
            self._placement.choice.on_load_changed(worker)

    def receive(self, assignment: Assignment, outcome: Outcome) -> None:
        self._state.assignments.mark_returned(assignment)
        self._placement.rebalancing.mark_tried(assignment.worker)
        was_hit = outcome.raised and self._killer.may_have_hit(assignment)
        if "signalled" not in outcome.report:
            self._believe(assignment, outcome)
        elif "interrupted" in outcome.report or was_hit:
            self._failures.disbelieve(assignment, outcome.seconds)
        else:
            self._doubt(assignment, outcome)

    def tick(self) -> None:
        now = self._state.clock()
        for assignment, (held, outcome) in list(self._doubted.items()):
            if not assignment.is_current:
                del self._doubted[assignment]
                continue
            is_believed = judge_outcome(held, now)
            if is_believed is None:
                for rank in held.silent_ranks() if now >= held.ended_at + SETTLE else ():
                    self._state.sections.probe(rank)
                continue
            del self._doubted[assignment]
            if is_believed:
                self._believe(assignment, outcome)
            else:
                self._failures.disbelieve(assignment, held.ended_at - held.started_at)

    def _believe(self, assignment: Assignment, outcome: Outcome) -> None:
        self._taken_items.settle(assignment.task)
        self._acceptance.accept(assignment, outcome)

    def _doubt(self, assignment: Assignment, outcome: Outcome) -> None:
        now = self._state.clock()
        report = outcome.report
        rank = assignment.worker.rank
        assert rank is not None
        if report["signalled"]:
            self._state.sections.subprocess_signalled(rank)
        group = self._placement.reservations.group_running(assignment)
        if group and "program_failed" not in report:
            self._placement.reservations.finish(group)
        witnesses = group.ranks if group and not group.is_done else ()
        shielded = report.get("shielded", False)
        started_at = assignment.started_at or now
        held = HeldOutcome(rank, started_at, now, report["signalled"], shielded, witnesses)
        self._doubted[assignment] = held, outcome
        if not assignment.has_seceded:
            assignment.worker.ws.add_to_long_running(assignment.task.ts)  # This frees its thread.
            self._state.scheduler.check_idle_saturated(assignment.worker.ws)
            self._state.place_waiting_tasks("outcome-held")
