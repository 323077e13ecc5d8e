"""Fails an attempt that has run for longer than its limit, and has it ended."""

from __future__ import annotations

import math

from elastic_mpi.core.failures.diagnosis import explain_timeout
from elastic_mpi.core.pool.messages import InspectReply
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.state.annotations import TimeLimit
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.errors import fail_attempt
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, Stage

CHECK_AGAIN_AFTER = 1.0


class Timeouts:
    def __init__(self, state: PoolState, killer: AttemptKiller) -> None:
        self._state = state
        self._killer = killer

    def tick(self) -> None:
        state = self._state
        now = state.clock()
        for assignment in state.assignments.begun:
            limit = state.limits.of(assignment.task, assignment.worker)
            is_over = limit.seconds and state.assignments.age_of(assignment) >= limit.seconds
            if is_over and now >= assignment.timeout_check_at:
                assignment.timeout_check_at = math.inf
                state.run_in_background(self._check, assignment, limit)
        for attempt in state.abandoned:
            if attempt.timeout and now - attempt.started_at >= attempt.timeout:
                self._killer.end(attempt.run_id, is_urgent=False)

    async def _check(self, assignment: Assignment, limit: TimeLimit) -> None:
        """Ask the attempt's rank, which alone knows for how long its job was suspended."""
        assert limit.seconds is not None
        seconds = self._state.assignments.age_of(assignment)
        reply = None
        if rank := assignment.worker.supervisor:
            reply = await self._state.sections.inspect(rank, assignment.run_id)
            seen = {task.run_id: task.seconds for task in reply.running} if reply else {}
            if assignment.run_id in seen:
                seconds = seen[assignment.run_id]
                wait = limit.seconds - seconds
            else:
                # It has just ended, or runs in an executor's process, where its rank cannot see.
                wait = 0 if reply and assignment.was_unseen else CHECK_AGAIN_AFTER
                assignment.was_unseen |= reply is not None
            if wait > 0:
                assignment.timeout_check_at = self._state.clock() + wait
                return
        if assignment.is_current and assignment.stage is Stage.RUNNING:
            self._fail(assignment, limit, seconds, reply)

    def _fail(
        self, assignment: Assignment, limit: TimeLimit, seconds: float, reply: InspectReply | None
    ) -> None:
        call = describe_call(assignment.task.ts.run_spec)
        text = explain_timeout(call, assignment.worker.place, str(limit), reply)
        self._killer.give_up(assignment)  # This comes first, so that a retry waits for its end.
        summary = f"it ran for longer than {limit}"
        fail_attempt(self._state, assignment, TimeoutError(text), summary, seconds)
