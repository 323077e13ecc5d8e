"""Counts finished work, and writes it to the journal in batches."""

from __future__ import annotations

from typing import Any

from elastic_mpi.core.pool.sections import PoolSection
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.forecasts import Forecasts
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment

REPEATS = "repeats"  # This is the topic of a warning.


class Progress:
    def __init__(
        self, state: PoolState, results: Results, forecasts: Forecasts, failures: Failures
    ) -> None:
        self._state = state
        self._results = results
        self._forecasts = forecasts
        self._failures = failures
        self._finished = 0
        self._repeated = 0
        self._recorded_totals: dict[str, Any] = {}
        self._begin_batch()

    def _begin_batch(self) -> None:
        self._since = self._state.journal.now()
        # For each section, these have a count of tasks and their thread-seconds.
        self._work: dict[str, list[float]] = {}
        self._repeats: dict[str, list[float]] = {}
        self._most_threads: dict[str, int] = {}

    @property
    def outcomes(self) -> int:
        return self._finished + self._repeated + self._failures.failed_tasks

    def add(self, assignment: Assignment, seconds: float, *, is_repeat: bool) -> None:
        section = assignment.worker.place.section
        threads = assignment.task.threads or 1
        self._forecasts.add(assignment.task, seconds)
        self._finished += not is_repeat
        self._repeated += is_repeat
        work = (self._repeats if is_repeat else self._work).setdefault(section, [0, 0.0])
        work[0] += 1
        work[1] += seconds * threads
        if threads > 1:
            self._most_threads[section] = max(threads, self._most_threads.get(section, 1))

    def is_busy(self, section: PoolSection) -> bool:
        """Return whether a section has a task, or has finished one since the last `record`."""
        if section.id in self._work or section.id in self._repeats:
            return True
        return any(worker.ws.processing for worker in self._state.workers.of_section(section))

    def waiting(self) -> int:
        prefixes = self._state.scheduler.task_prefixes.values()
        return self._state.ready_tasks + sum(prefix.states["waiting"] for prefix in prefixes)

    def record(self) -> None:
        journal = self._state.journal
        if self._work or self._repeats:
            rare = {"repeated": self._repeats, "threads": self._most_threads}
            present = {name: by_section for name, by_section in rare.items() if by_section}
            journal.record("work", since=self._since, sections=self._work, **present)
        advice = self._results.tracker.advice()
        if advice is None:
            self._state.log.cleared(REPEATS)
        elif self._repeats:
            text = f"The run keeps computing again what lost sections had finished. {advice}"
            self._state.log.warn(REPEATS, text)
        self._begin_batch()
        totals = self._totals()
        if totals != self._recorded_totals:
            self._recorded_totals = totals
            journal.record("totals", **totals)

    def _totals(self) -> dict[str, Any]:
        state = self._state
        return {
            "tasks": {
                "waiting": self.waiting(),
                "running": len(state.assignments.begun) + len(state.abandoned),
                "finished": self._finished,
                "repeated": self._repeated,
                "failed": self._failures.failed_tasks,
            },
            "kept": {
                "results": self._results.keeper.count,
                "bytes": state.store.used,
                "limit": state.store.limit.bytes,
                "mirrored": self._results.keeper.ledger.mirrored,
                "reused": self._results.adoption.reused,
            },
        }
