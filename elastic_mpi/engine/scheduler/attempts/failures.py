"""Puts the scheduler's events to `core/failures/blame.py`, and carries out its verdicts."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, cast

import cloudpickle
from dask.typing import Key
from distributed.scheduler import KilledWorker, TaskState

from elastic_mpi.core.failures import blame
from elastic_mpi.core.failures.bad_hosts import BadHosts
from elastic_mpi.core.failures.blame import FREE
from elastic_mpi.core.failures.diagnosis import explain_crashes, explain_losses
from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.sections import PoolSection, Rank
from elastic_mpi.engine.scheduler.attempts.killer import AttemptKiller
from elastic_mpi.engine.scheduler.placement import Placement
from elastic_mpi.engine.scheduler.results import Results
from elastic_mpi.engine.scheduler.shuffle.p2p import PoolShuffles
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment, Hold, TaskRecord, WorkerRecord


class Failures:
    def __init__(
        self,
        state: PoolState,
        results: Results,
        placement: Placement,
        killer: AttemptKiller,
        p2p: PoolShuffles,
    ) -> None:
        self._state = state
        self._scheduler = state.scheduler
        self._clock = state.clock
        self._results = results
        self._placement = placement
        self._killer = killer
        self._p2p = p2p
        settings = state.settings
        self._blame = blame.Blame(
            state.scheduler.allowed_failures, settings.max_losses, BadHosts(settings.ban_time)
        )
        # These successes are recorded after the verdicts on their tasks' earlier attempts.
        self._unrecorded: dict[Hashable, tuple[Assignment, float]] = {}
        self.failed_tasks = 0
        self.checkpoint_count = 0
        self.strike_count = 0  # It goes up whenever `pasts` may have changed.
        state.events.task_will_run.subscribe(self._on_task_will_run)
        state.events.task_forgotten.subscribe(lambda task: self._blame.forget(task.key))
        state.events.worker_leaving.subscribe(self._on_worker_leaving)

    # Attempts end

    def on_succeeded(self, assignment: Assignment, seconds: float) -> None:
        task = assignment.task
        place = assignment.worker.place
        assignment.worker.last_raised = None
        assignment.worker.is_suspect = False
        self._carry_out(self._blame.succeeded(task.key, place, self._clock()))
        self._reset(task)
        if self._blame.awaits_verdict(task.key):
            self._unrecorded[task.key] = assignment, seconds
        elif self._state.journal.history.has_story(str(task.key)):
            self._record("task-finished", task.key, place, seconds=seconds)

    def on_raised(self, assignment: Assignment, seconds: float, error: str, trace: str) -> None:
        task = assignment.task
        worker = task.last_worker = assignment.worker
        worker.is_suspect |= worker.last_raised not in (None, task.key)
        worker.last_raised = task.key
        attempt = FailedAttempt(worker.place, seconds, Verdict.RAISED, error)
        self._carry_out(self._blame.raised(task.key, attempt, task.ts.retries, self._clock()))
        if task.ts.retries <= 0:
            self._record_failure(task, error, f"{trace}{error}")
            self._reset(task)

    def disbelieve(self, assignment: Assignment, seconds: float) -> None:
        cause = "a cancellation's signal may have reached its subprocess"
        attempt = FailedAttempt(assignment.worker.place, seconds, Verdict.CANCELLED, cause)
        self.charge(assignment.task, attempt)
        self._p2p.requeue(assignment.task.ts, "disbelieved")

    def charge(
        self, task: TaskRecord, attempt: FailedAttempt, section: PoolSection | None = None
    ) -> None:
        """Count an attempt that was interrupted, perhaps by a loss in this section."""
        self._carry_out(self._blame.interrupted(task.key, attempt, self._clock(), section))

    def on_cancelled_by_hand(self, assignment: Assignment) -> None:
        task = assignment.task
        self._record(
            "task-cancelled",
            task.key,
            assignment.worker.place,
            seconds=self._state.assignments.age_of(assignment),
            call=describe_call(task.ts.run_spec),
        )

    def on_checkpoint(self, assignment: Assignment) -> None:
        seconds = self._clock() - (assignment.started_at or assignment.sent_at)
        self.note_saved(assignment.task, assignment.worker.place, seconds)
        self.checkpoint_count += 1

    def note_saved(self, task: TaskRecord, place: Place, seconds: float) -> None:
        """Note that so many seconds of the attempt in that place are in a checkpoint."""
        task.saved_seconds = {**(task.saved_seconds or {}), place: seconds}

    # Workers end

    def on_worker_ended(self, rank: Rank, report: WorkerEnded) -> None:
        self._carry_out(self._blame.worker_ended(rank, report, self._clock()))

    def _on_worker_leaving(self, worker: WorkerRecord, was_expected: bool) -> None:
        now = self._clock()
        rank = worker.rank
        if rank and worker.identity:
            self._requeue_wide_task(worker, rank)
            unfinished = self._unfinished(worker, {})
            # Tasks whose attempts it was to end also wait until it is known to be dead.
            unfinished += [blame.Unfinished(key, -1, None) for key in self._killer.keys_on(worker)]
            self._carry_out(self._blame.worker_left(rank, worker.serial, unfinished, now))
        else:
            # Only its heartbeats have said what a stock worker had begun.
            unfinished = self._unfinished(worker, worker.ws.executing)
            was_expected |= rank is not None and rank.section.warned
            todo = self._blame.stock_worker_left(worker.place, unfinished, was_expected, now)
            self._carry_out(todo)

    def _requeue_wide_task(self, worker: WorkerRecord, lost: Rank) -> None:
        """Requeue a wide task that has lost a rank other than its first."""
        group = self._placement.reservations.group_of(lost)
        if group is None or group.leader is worker:
            return
        assignment = self._state.assignments.current(group.key, group.attempt_id)
        if assignment is None:
            return
        self._killer.give_up(assignment)
        if assignment.started_at is not None:
            verdict = Verdict.CANCELLED if lost.section.warned else Verdict.LOST
            cause = f"its rank {lost.hello.rank}, on {lost.hello.host}, was lost"
            seconds = self._state.assignments.age_of(assignment)
            attempt = FailedAttempt(group.leader.place, seconds, verdict, cause)
            self.charge(assignment.task, attempt, lost.section)
        self._p2p.requeue(assignment.task.ts, "lost-a-rank")

    def _unfinished(
        self, worker: WorkerRecord, reported: Mapping[TaskState, float]
    ) -> list[blame.Unfinished]:
        unfinished = []
        for assignment in self._state.assignments.on(worker):
            task = assignment.task
            task.last_worker = worker
            has_begun = assignment.started_at is not None
            age = self._state.assignments.age_of(assignment) if has_begun else None
            awaits_inputs = not worker.ws.needs_what.keys().isdisjoint(task.ts.dependencies)
            seconds = reported.get(task.ts, age)
            unfinished.append(blame.Unfinished(task.key, assignment.run_id, seconds, awaits_inputs))
        return unfinished

    # Questions and commands

    def attempts_of(self, task: TaskRecord) -> int:
        """Count a task's attempts that have ended without a result."""
        return self._blame.attempts_of(task.key)

    def bans(self) -> dict[str, float]:
        """Return the seconds that are left of each host's ban."""
        return {host: until - self._clock() for host, until in self._blame.hosts.banned.items()}

    def lift_ban(self, host: str) -> None:
        self._carry_out(self._blame.lift_ban(host))

    # A change of coordinator

    def pasts(self) -> Iterable[tuple[Any, list[FailedAttempt]]]:
        return self._blame.pasts()

    def inherit(self, task: TaskRecord, attempts: list[FailedAttempt]) -> None:
        raised = sum(attempt.verdict is Verdict.RAISED for attempt in attempts)
        task.ts.retries = max(0, task.ts.retries - raised)
        self._carry_out(self._blame.inherit(task.key, attempts, self._clock()))

    def record_attempt(
        self, key: object, attempt: FailedAttempt, saved: float = 0.0, threads: int | None = None
    ) -> None:
        details = {**vars(attempt), "job": attempt.place.job, "log": attempt.place.log}
        if saved:
            details["saved"] = min(saved, attempt.seconds)
        if threads:
            details["threads"] = threads
        self._record("attempt", key, details.pop("place"), **details)

    # Verdicts

    def tick(self) -> None:
        self._carry_out(self._blame.tick(self._clock()))
        for task in self._state.tasks.held(Hold.FAILING):
            if task.ts.state in ("processing", "queued"):
                self._p2p.requeue(task.ts, "killed-worker")
            # It may be waiting for inputs that were lost with its worker, and then fails later.
            if task.ts.state == "no-worker":
                self._fail(task)

    def _on_task_will_run(self, task: TaskRecord) -> None:
        # An attempt with its key, from before it was submitted, may still await its verdict.
        steering = self._blame.steering_of(task.key)
        if steering is not FREE:
            self._placement.choice.steer(task, steering)

    def _carry_out(self, instructions: Iterable[blame.Instruction]) -> None:
        sections = self._state.sections
        for instruction in instructions:
            match instruction:
                case blame.Steer(key, steering) if task := self._task_of(key):
                    self._placement.choice.steer(task, steering)
                case blame.Fail(key) if task := self._task_of(key):
                    task.fatal_verdict = instruction
                    self._state.tasks.hold(task, Hold.FAILING)
                case blame.RecordAttempt(key, attempt):
                    self._record_judged(key, attempt)
                case blame.RecordSuccess(key):
                    assignment, seconds = self._unrecorded.pop(key)
                    self._record("task-finished", key, assignment.worker.place, seconds=seconds)
                case blame.WarnOfLosses(key, losses):
                    self._warn_of_losses(key, losses)
                case blame.Probe(rank):
                    sections.probe(rank)
                case blame.EndWorker(rank, serial):
                    sections.end_worker(rank, serial)
                case blame.BanHost(host):
                    sections.ban(host)
                case blame.LiftBan(host):
                    sections.lift_ban(host)

    def _task_of(self, key: Hashable) -> TaskRecord | None:
        return self._state.tasks.get(cast(Key, key))

    def _record_judged(self, key: Hashable, attempt: FailedAttempt) -> None:
        self.strike_count += attempt.verdict is not Verdict.CANCELLED
        task = self._unrecorded[key][0].task if key in self._unrecorded else self._task_of(key)
        if task is None:
            self.record_attempt(key, attempt)
            return
        saved = dict(task.saved_seconds or {})
        self.record_attempt(key, attempt, saved.pop(attempt.place, 0.0), task.threads)
        task.saved_seconds = saved or None

    def _warn_of_losses(self, key: object, losses: int) -> None:
        limit = self._blame.max_losses
        self._state.log.warn(
            f"{losses} losses",
            f"Task {key!r} was executing in {losses} sections that vanished without explanation. "
            "It may be what takes them down, by using up the job's memory for one. "
            + (f"It fails at {limit} (--max-losses)." if limit else "--max-losses is 0: no limit."),
        )

    def _fail(self, task: TaskRecord) -> None:
        verdict = task.fatal_verdict
        assert verdict is not None
        # The keeper stands for the last worker if that was the last coordinator's.
        last = task.last_worker.ws if task.last_worker else self._results.keeper.stand_in
        call = describe_call(task.ts.run_spec)
        if verdict.verdict is Verdict.CRASHED:
            text = explain_crashes(call, verdict.attempts)
            error = KilledWorker(task.key, last.clean(), self._scheduler.allowed_failures)
            error.add_note(text)
        else:
            limit = self._blame.max_losses
            text = explain_losses(call, verdict.attempts, limit)
            error = _killed_worker_saying(text)(task.key, last.clean(), limit - 1)
        summary = f"KilledWorker: {verdict.attempts[-1].cause}"
        self._state.log.note(f"Task {task.key!r} has failed with {summary}.")
        self._record_failure(task, summary, text)

        stimulus_id = "killed-worker"
        details = {"cause": task.key, "exception_text": summary}
        next_steps, to_clients, to_workers = self._scheduler._transition(
            task.key, "erred", stimulus_id, exception=cloudpickle.dumps(error), **details
        )
        self._scheduler._transitions(next_steps, to_clients, to_workers, stimulus_id)
        self._scheduler.send_all(to_clients, to_workers)
        self._reset(task)

    def _record_failure(self, task: TaskRecord, error: str, text: str) -> None:
        call = describe_call(task.ts.run_spec)
        self._state.journal.record(
            "task-failed", key=str(task.key), call=call, error=error, text=text
        )
        self.failed_tasks += 1
        self._blame.forget(task.key)
        task.saved_seconds = None

    def _reset(self, task: TaskRecord) -> None:
        """Give a task that has ended a clean slate, in case it is ever run again."""
        task.last_worker = task.fatal_verdict = None
        self._state.tasks.unhold(task, Hold.FAILING)
        if task.steering is not FREE:
            self._placement.choice.steer(task, FREE)

    def _record(self, kind: str, key: object, place: Place, **details: Any) -> None:
        where = {"section": place.section, "rank": place.rank, "host": place.host}
        self._state.journal.record(kind, key=str(key), **where, **details)


def _killed_worker_saying(text: str) -> type[KilledWorker]:
    """Make a `KilledWorker` with other words. A local class is pickled whole, for any client."""

    class LostWorker(KilledWorker):
        def __str__(self) -> str:
            return text

    LostWorker.__name__ = LostWorker.__qualname__ = "KilledWorker"
    LostWorker.__module__ = KilledWorker.__module__
    return LostWorker
