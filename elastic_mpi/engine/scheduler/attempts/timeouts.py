"""Fails an attempt that has run for longer than its limit, and has it ended."""

from __future__ import annotations

import math

from distributed import Scheduler

from elastic_mpi.core.failures.diagnosis import explain_timeout
from elastic_mpi.core.pool.messages import InspectReply
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.annotations import TimeLimit, TimeLimits
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments, fail_attempt
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster

LOOK_AGAIN_AFTER = 1.0


class Timeouts:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        limits: TimeLimits,
        endings: AttemptKiller,
        clock: Clock,
    ) -> None:
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._assignments, self._abandoned, self._limits = assignments, abandoned, limits
        self._endings, self._clock = endings, clock
        self._not_before: dict[Assignment, float] = {}
        self._unseen: set[Assignment] = set()

    def tick(self) -> None:
        now, begun = self._clock(), self._assignments.begun
        self._not_before = {a: at for a, at in self._not_before.items() if a in begun}
        self._unseen = {assignment for assignment in self._unseen if assignment in begun}
        for assignment in begun:
            limit = self._limits.of(assignment.ts, assignment.ws)
            is_over = limit.seconds and self._assignments.age_of(assignment) >= limit.seconds
            if is_over and now >= self._not_before.get(assignment, now):
                self._not_before[assignment] = math.inf
                self._scheduler._ongoing_background_tasks.call_soon(self._check, assignment, limit)
        for attempt in self._abandoned:
            if attempt.timeout and now - attempt.started_at >= attempt.timeout:
                self._endings.end(attempt.id, is_urgent=False)

    async def _check(self, assignment: Assignment, limit: TimeLimit) -> None:
        """Only its rank knows for how long its job was suspended."""
        assert limit.seconds is not None
        entry, sight = self._roster.supervised.get(assignment.ws), None
        seconds = self._assignments.age_of(assignment)
        if entry:
            sight = await self._sections.look(entry.rank, assignment.id)
            seen = {task.run_id: task.seconds for task in sight.running} if sight else {}
            # It has just ended, or runs in an executor's process, where its rank does not see it.
            is_in_doubt = assignment.id not in seen and assignment not in self._unseen
            seconds = 0 if sight is None or is_in_doubt else seen.get(assignment.id, seconds)
            if sight and is_in_doubt:
                self._unseen.add(assignment)
            if seconds < limit.seconds:
                rest = limit.seconds - seconds if assignment.id in seen else LOOK_AGAIN_AFTER
                self._not_before[assignment] = self._clock() + rest
                return
        if self._assignments.is_current(assignment) and not assignment.has_returned:
            self._fail(assignment, limit, seconds, sight)

    def _fail(
        self, assignment: Assignment, limit: TimeLimit, seconds: float, sight: InspectReply | None
    ) -> None:
        ts, ws = assignment.ts, assignment.ws
        place = self._roster.place_of(ws)
        text = explain_timeout(describe_call(ts.run_spec), place, str(limit), sight)
        self._endings.give_up(assignment)  # first, so that a retry waits for its end
        summary = f"it ran for longer than {limit}"
        fail_attempt(self._scheduler, assignment, TimeoutError(text), summary, seconds)
