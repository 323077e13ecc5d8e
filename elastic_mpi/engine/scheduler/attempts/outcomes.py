"""Takes the news that a task has returned or raised, and decides when Dask hears of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed import Scheduler

from elastic_mpi.core.failures.verdicts import HeldOutcome, judge_outcome
from elastic_mpi.core.pool.membership import SETTLE
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.attempts.consistency import Consistency
from elastic_mpi.engine.scheduler.attempts.failures import Failures
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.attempts.progress import Progress
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.placement.queueing import Queueing
from elastic_mpi.engine.scheduler.placement.wide_tasks import WideTasks
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.results.tracker import ResultTracker
from elastic_mpi.engine.scheduler.shuffle.files import FileShuffles
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.abandoned import AbandonedAttempts
from elastic_mpi.engine.scheduler.state.assignments import Assignment, Assignments, fail_attempt
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Roster


@dataclass(slots=True)
class Outcome:
    message: dict[str, Any]  # Dask's `task-finished` or `task-erred`
    notes: wire.TaskReport
    raised: bool
    tell_dask: Callable[[], None]

    @property
    def seconds(self) -> float:
        for span in reversed(self.message["startstops"]):
            if span["action"] == "compute":
                return max(0.0, float(span["stop"] - span["start"]))
        return 0.0


class Outcomes:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        roster: Roster,
        assignments: Assignments,
        abandoned: AbandonedAttempts,
        wide: WideTasks,
        endings: AttemptKiller,
        queueing: Queueing,
        failures: Failures,
        progress: Progress,
        results: ResultTracker,
        checkpoints: Checkpoints,
        shuffles: PoolShuffles,
        file_shuffles: FileShuffles,
        consistency: Consistency,
        taken: TakenItems,
        clock: Clock,
    ) -> None:
        self._scheduler, self._sections, self._roster = scheduler, sections, roster
        self._assignments, self._queueing, self._wide = assignments, queueing, wide
        self._failures, self._progress, self._clock = failures, progress, clock
        self._results, self._checkpoints, self._shuffles = results, checkpoints, shuffles
        self._file_shuffles, self._abandoned, self._endings = file_shuffles, abandoned, endings
        self._consistency, self._taken = consistency, taken
        self._held: dict[Assignment, tuple[HeldOutcome, Outcome]] = {}

    def started(self, key: Key, run_id: int, worker: str) -> None:
        if ws := self._scheduler.workers.get(worker):
            self._roster.supervised[ws].last_begun = run_id
        if assignment := self._assignments.current(key, run_id):
            self._assignments.start(assignment)
            self._results.began(assignment.ts)
            self._roster.supervised[assignment.ws].has_worked = True
        else:
            self._abandoned.began_too_late(key, run_id, worker)

    def receive(self, assignment: Assignment, outcome: Outcome) -> None:
        assignment.has_returned = True
        if "signalled" not in outcome.notes:
            self._accept(assignment, outcome)
        elif "interrupted" in outcome.notes or (
            outcome.raised and self._endings.may_have_hit(assignment.ws, assignment.started_at)
        ):
            place = self._roster.place_of(assignment.ws)
            self._failures.disbelieved(assignment.ts, place, outcome.seconds)
        else:
            self._hold(assignment, outcome)

    def tick(self, now: float) -> None:
        for assignment, (held, outcome) in list(self._held.items()):
            if not self._assignments.is_current(assignment):
                del self._held[assignment]
            elif (believed := judge_outcome(held, now)) is not None:
                del self._held[assignment]
                if believed:
                    self._accept(assignment, outcome)
                else:
                    seconds = held.ended_at - held.started_at
                    self._failures.disbelieved(assignment.ts, held.rank.place, seconds)
            elif now >= held.ended_at + SETTLE:
                for rank in held.unheard():
                    self._sections.probe(rank)

    def _hold(self, assignment: Assignment, outcome: Outcome) -> None:
        """A subprocess ended during the task. Wait to see that no cancellation was the cause."""
        ts, ws, now = assignment.ts, assignment.ws, self._clock()
        rank, signalled = self._roster.supervised[ws].rank, outcome.notes["signalled"]
        if signalled:
            self._sections.subprocess_signalled(rank)
        if team := self._wide.team_of(ws, assignment.id):
            team.is_done = "program_failed" not in outcome.notes
        witnesses = team.ranks if team and not team.is_done else ()
        shielded = outcome.notes.get("shielded", False)
        held = HeldOutcome(rank, assignment.started_at or now, now, signalled, shielded, witnesses)
        self._held[assignment] = held, outcome
        if ts not in ws.long_running:
            ws.add_to_long_running(ts)  # which frees its place
            self._scheduler.check_idle_saturated(ws)
            self._scheduler.stimulus_queue_slots_maybe_opened(stimulus_id="outcome-held")

    def _accept(self, assignment: Assignment, outcome: Outcome) -> None:
        self._taken.are_dealt_with(assignment.ts)
        if outcome.raised:
            self._accept_error(assignment, outcome)
        elif error := self._consistency.check(assignment.ts, outcome.notes.get("checksum")):
            assignment.ts.retries = 0
            fail_attempt(self._scheduler, assignment, error, str(error), outcome.seconds)
        elif self._assignments.is_current(assignment):
            self._accept_result(assignment, outcome)

    def _accept_result(self, assignment: Assignment, outcome: Outcome) -> None:
        ts, ws, seconds = assignment.ts, assignment.ws, outcome.seconds
        place, nbytes = self._roster.place_of(ws), outcome.message["nbytes"]
        threads, is_repeat = self._wide.threads.get(ts.key, 1), self._results.is_repeat(ts)
        self._progress.add(ts, place.section, seconds, threads, repeated=is_repeat)
        self._results.finished(ts, ws, assignment.origin, nbytes, seconds, outcome.notes)
        self._checkpoints.delete(ts)
        outcome.tell_dask()
        self._failures.succeeded(ts, place, seconds)
        self._queueing.prefetch(assignment, seconds)

    def _accept_error(self, assignment: Assignment, outcome: Outcome) -> None:
        error, trace = outcome.message["exception_text"], outcome.message["traceback_text"]
        self._shuffles.restart_if_excused(assignment.ts, error)
        self._file_shuffles.raised(assignment.ts)
        if self._assignments.is_current(assignment):
            place = self._roster.place_of(assignment.ws)
            self._failures.raised(assignment.ts, place, outcome.seconds, error, trace)
            outcome.tell_dask()
