"""Acts on an outcome that is believed, and passes it on to Dask."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.consistency import Consistency
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.progress import Progress
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.shuffle import Shuffles
from elastic_mpi.engine.scheduler.state.errors import fail_attempt
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment


@dataclass(slots=True)
class Outcome:
    message: dict[str, Any]  # This is Dask's `task-finished` or `task-erred`.
    report: wire.TaskReport
    raised: bool
    tell_dask: Callable[[], None]

    @property
    def seconds(self) -> float:
        for span in reversed(self.message["startstops"]):
            if span["action"] == "compute":
                return max(0.0, float(span["stop"] - span["start"]))
        return 0.0


class Acceptance:
    def __init__(
        self,
        state: PoolState,
        results: Results,
        shuffles: Shuffles,
        placement: Placement,
        consistency: Consistency,
        failures: Failures,
        progress: Progress,
    ) -> None:
        self._state = state
        self._results = results
        self._shuffles = shuffles
        self._queueing = placement.queueing
        self._consistency = consistency
        self._failures = failures
        self._progress = progress

    def accept(self, assignment: Assignment, outcome: Outcome) -> None:
        if outcome.raised:
            self._accept_error(assignment, outcome)
        elif error := self._consistency.check(assignment.task, outcome.report.get("checksum")):
            assignment.task.ts.retries = 0
            fail_attempt(self._state, assignment, error, str(error), outcome.seconds)
        elif assignment.is_current:
            self._accept_result(assignment, outcome)

    def _accept_result(self, assignment: Assignment, outcome: Outcome) -> None:
        seconds = outcome.seconds
        tracker = self._results.tracker
        self._progress.add(assignment, seconds, is_repeat=tracker.is_repeat(assignment.task))
        tracker.on_task_finished(assignment, outcome.message["nbytes"], seconds, outcome.report)
        self._results.checkpoints.delete(assignment.task)
        self._pass_on(assignment, outcome)
        self._failures.on_succeeded(assignment, seconds)
        self._queueing.prefetch(assignment, seconds)

    def _accept_error(self, assignment: Assignment, outcome: Outcome) -> None:
        error = outcome.message["exception_text"]
        self._shuffles.on_task_raised(assignment, error)
        if assignment.is_current:
            trace = outcome.message["traceback_text"]
            self._failures.on_raised(assignment, outcome.seconds, error, trace)
            self._pass_on(assignment, outcome)

    def _pass_on(self, assignment: Assignment, outcome: Outcome) -> None:
        self._state.assignments.mark_settled(assignment)
        outcome.tell_dask()
