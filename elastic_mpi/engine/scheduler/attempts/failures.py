"""Puts the scheduler's events to `core.blame`, and carries out its verdicts."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from typing import Any, cast

import cloudpickle
from dask.typing import Key
from distributed import Scheduler
from distributed.scheduler import KilledWorker, TaskState, WorkerState

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.failures import blame
from elastic_mpi.core.failures.bad_hosts import BadHosts
from elastic_mpi.core.failures.diagnosis import explain_crashes, explain_losses
from elastic_mpi.core.pool.attempts import FailedAttempt, Place, Verdict
from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.engine.scheduler.placement.choice import WorkerChoice
from elastic_mpi.engine.scheduler.placement.wide_tasks import WideTasks
from elastic_mpi.engine.scheduler.results.checkpoints import Checkpoints
from elastic_mpi.engine.scheduler.shuffle.p2p import Requeue
from elastic_mpi.engine.scheduler.state.assignments import Assignment
from elastic_mpi.engine.scheduler.state.describe import describe_call
from elastic_mpi.engine.scheduler.state.sections import Clock, Sections
from elastic_mpi.engine.scheduler.state.workers import Supervised
from elastic_mpi.store.journal.events import Journal
from elastic_mpi.store.journal.pool_log import PoolLog


class Failures:
    def __init__(
        self,
        scheduler: Scheduler,
        sections: Sections,
        placement: WorkerChoice,
        wide: WideTasks,
        checkpoints: Checkpoints,
        requeue: Requeue,
        journal: Journal,
        log: PoolLog,
        clock: Clock,
        settings: Settings,
        nobody: Callable[[], WorkerState],
    ) -> None:
        """`nobody` stands for a task's last worker, if that was the last coordinator's."""
        self._nobody, self._wide = nobody, wide
        self._scheduler, self._sections, self._placement = scheduler, sections, placement
        self._checkpoints, self._requeue = checkpoints, requeue
        self._journal, self._log, self._clock = journal, log, clock
        self._blame = blame.Blame(
            scheduler.allowed_failures, settings.max_losses, BadHosts(settings.ban_time)
        )
        self._last_workers: dict[Key, WorkerState] = {}
        self._to_fail: dict[TaskState, blame.Fail] = {}
        self._saved: dict[Key, dict[Place, float]] = {}  # seconds before an attempt's checkpoint
        self._unrecorded: dict[Key, tuple[Place, float]] = {}  # successes that wait for a verdict
        self.failed_tasks = self.checkpoints = 0
        self.strikes = 0  # it goes up whenever `pasts` may have changed

    def worker_left(
        self, ws: WorkerState, entry: Supervised, assigned: list[Assignment], ending: Iterable[Key]
    ) -> None:
        """Call this before Dask requeues the worker's tasks.

        The tasks whose attempts the worker was `ending` also wait until it is known to be dead.
        """
        unfinished = self._unfinished(ws, assigned, {})
        unfinished += [blame.Unfinished(key, -1, None) for key in ending]
        serial, now = entry.identity.serial, self._clock()
        self._carry_out(self._blame.worker_left(entry.rank, serial, unfinished, now))

    def stock_worker_left(
        self, ws: WorkerState, place: Place, assigned: list[Assignment], expected: bool
    ) -> None:
        """Likewise. Only its heartbeats have said what had begun."""
        unfinished = self._unfinished(ws, assigned, ws.executing)
        self._carry_out(self._blame.stock_worker_left(place, unfinished, expected, self._clock()))

    def worker_ended(self, rank: Rank, report: WorkerEnded) -> None:
        self._carry_out(self._blame.worker_ended(rank, report, self._clock()))

    def attempts_of(self, key: Key) -> int:
        """Those that have ended without a result."""
        return self._blame.attempts_of(key)

    def bans(self) -> dict[str, float]:
        """The seconds that are left of each host's."""
        return {host: until - self._clock() for host, until in self._blame.hosts.banned.items()}

    def lift_ban(self, host: str) -> None:
        self._carry_out(self._blame.lift_ban(host))

    def pasts(self) -> Iterable[tuple[Any, list[FailedAttempt]]]:
        return self._blame.pasts()

    def inherit(self, ts: TaskState, attempts: list[FailedAttempt]) -> None:
        ts.retries = max(0, ts.retries - sum(each.verdict is Verdict.RAISED for each in attempts))
        self._carry_out(self._blame.inherit(ts.key, attempts, self._clock()))

    def was_interrupted(self, ts: TaskState, attempt: FailedAttempt) -> None:
        self._carry_out(self._blame.interrupted(ts.key, attempt, self._clock()))

    def record_attempt(self, key: object, attempt: FailedAttempt, saved: float = 0.0) -> None:
        details = {**vars(attempt), "job": attempt.place.job, "log": attempt.place.log}
        if saved := saved or self._saved.get(cast(Key, key), {}).pop(attempt.place, 0.0):
            details["saved"] = min(saved, attempt.seconds)
        if threads := self._wide.threads.get(cast(Key, key)):
            details["threads"] = threads
        self._record("attempt", key, details.pop("place"), **details)

    def checkpointed(self, assignment: Assignment, place: Place) -> None:
        seconds = self._clock() - (assignment.started_at or assignment.sent_at)
        self.had_saved(assignment.ts.key, place, seconds)
        self.checkpoints += 1

    def had_saved(self, key: Key, place: Place, seconds: float) -> None:
        self._saved.setdefault(key, {})[place] = seconds

    def saved_by(self, key: Key, place: Place) -> float:
        """The seconds of its attempt there that came before the last checkpoint."""
        return self._saved.get(key, {}).get(place, 0.0)

    def succeeded(self, ts: TaskState, place: Place, seconds: float) -> None:
        self._last_workers.pop(ts.key, None)
        self._carry_out(self._blame.succeeded(ts.key, place, self._clock()))
        if self._blame.awaits_verdict(ts.key):  # so that its story is in order
            self._unrecorded[ts.key] = place, seconds
        elif self._journal.history.has_story(str(ts.key)):
            self._record("task-finished", ts.key, place, seconds=seconds)

    def raised(self, ts: TaskState, place: Place, seconds: float, error: str, trace: str) -> None:
        attempt = FailedAttempt(place, seconds, Verdict.RAISED, error)
        self._carry_out(self._blame.raised(ts.key, attempt, ts.retries, self._clock()))
        if ts.retries <= 0:
            self._failed(ts, error, f"{trace}{error}")

    def disbelieved(self, ts: TaskState, place: Place, seconds: float) -> None:
        cause = "a cancellation's signal may have reached its subprocess"
        attempt = FailedAttempt(place, seconds, Verdict.CANCELLED, cause)
        self._carry_out(self._blame.interrupted(ts.key, attempt, self._clock()))
        self._requeue(ts, "disbelieved")

    def lost_a_rank(self, assignment: Assignment, place: Place, lost: Rank) -> None:
        """Requeue a wide task that has lost a rank other than its first."""
        ts, section, now = assignment.ts, lost.section, self._clock()
        if assignment.started_at is not None:
            verdict = Verdict.CANCELLED if section.warned else Verdict.LOST
            cause = f"its rank {lost.hello.rank}, on {lost.hello.host}, was lost"
            attempt = FailedAttempt(place, now - assignment.started_at, verdict, cause)
            self._carry_out(self._blame.interrupted(ts.key, attempt, now, section))
        self._requeue(ts, "lost-a-rank")

    def ended_by_hand(self, ts: TaskState, place: Place, seconds: float) -> None:
        self._record(
            "task-cancelled", ts.key, place, seconds=seconds, call=describe_call(ts.run_spec)
        )

    def forget(self, ts: TaskState) -> None:
        self._to_fail.pop(ts, None)
        self._last_workers.pop(ts.key, None)
        if ts.key not in self._unrecorded:
            self._saved.pop(ts.key, None)
        self._blame.forget(ts.key)
        self._placement.forget(ts)

    def tick(self, now: float) -> None:
        self._carry_out(self._blame.tick(now))
        for ts, verdict in list(self._to_fail.items()):
            if ts.state in ("processing", "queued"):
                self._requeue(ts, "killed-worker")
            if ts.state == "no-worker":  # else it waits for inputs that were lost with it
                self._fail(ts, verdict)

    def _unfinished(
        self, ws: WorkerState, assigned: list[Assignment], reported: dict[TaskState, float]
    ) -> list[blame.Unfinished]:
        now, unfinished = self._clock(), []
        for assignment in assigned:
            ts, started_at = assignment.ts, assignment.started_at
            seconds = reported.get(ts, None if started_at is None else now - started_at)
            awaits_inputs = not ws.needs_what.keys().isdisjoint(ts.dependencies)
            unfinished.append(blame.Unfinished(ts.key, assignment.id, seconds, awaits_inputs))
            self._last_workers[ts.key] = ws
        return unfinished

    def _carry_out(self, instructions: Iterable[blame.Instruction]) -> None:
        tasks = self._scheduler.tasks
        for instruction in instructions:
            match instruction:
                case blame.Steer(key, steering):
                    if tasks.get(cast(Key, key)) not in self._to_fail:
                        self._placement.steer(cast(Key, key), steering)
                case blame.RecordAttempt(key, attempt):
                    self.strikes += attempt.verdict is not Verdict.CANCELLED
                    self.record_attempt(key, attempt)
                case blame.RecordSuccess(key):
                    place, seconds = self._unrecorded.pop(cast(Key, key))
                    self._saved.pop(cast(Key, key), None)
                    self._record("task-finished", key, place, seconds=seconds)
                case blame.Fail(key):
                    if ts := tasks.get(cast(Key, key)):
                        self._to_fail[ts] = instruction
                        self._placement.steer(ts.key, blame.Steering(held=True))
                case blame.WarnOfLosses(key, losses):
                    self._warn_of_losses(key, losses)
                case blame.Probe(rank):
                    self._sections.probe(rank)
                case blame.EndWorker(rank, serial):
                    self._sections.end_worker(rank, serial)
                case blame.BanHost(host):
                    self._sections.ban(host)
                case blame.LiftBan(host):
                    self._sections.lift_ban(host)

    def _warn_of_losses(self, key: object, losses: int) -> None:
        limit = self._blame.max_losses
        self._log.warn(
            f"{losses} losses",
            f"Task {key!r} was executing in {losses} sections that vanished without explanation. "
            "It may be what takes them down, by using up the job's memory for one. "
            + (f"It fails at {limit} (--max-losses)." if limit else "--max-losses is 0: no limit."),
        )

    def _fail(self, ts: TaskState, verdict: blame.Fail) -> None:
        scheduler, call = self._scheduler, describe_call(ts.run_spec)
        last_worker = self._last_workers.get(ts.key, self._nobody()).clean()
        if verdict.verdict is Verdict.CRASHED:
            text = explain_crashes(call, verdict.attempts)
            error = KilledWorker(ts.key, last_worker, scheduler.allowed_failures)
            error.add_note(text)
            pickled = pickle.dumps(error)
        else:
            limit = self._blame.max_losses
            text = explain_losses(call, verdict.attempts, limit)
            pickled = cloudpickle.dumps(_killed_worker_saying(text)(ts.key, last_worker, limit - 1))
        summary = f"KilledWorker: {verdict.attempts[-1].cause}"
        self._log.note(f"Task {ts.key!r} has failed with {summary}.")
        self._failed(ts, summary, text)
        stimulus_id = "killed-worker"
        recommendations, to_clients, to_workers = scheduler._transition(
            ts.key, "erred", stimulus_id, cause=ts.key, exception=pickled, exception_text=summary
        )
        scheduler._transitions(recommendations, to_clients, to_workers, stimulus_id)
        scheduler.send_all(to_clients, to_workers)

    def _failed(self, ts: TaskState, error: str, text: str) -> None:
        call = describe_call(ts.run_spec)
        self._journal.record("task-failed", key=str(ts.key), call=call, error=error, text=text)
        self.failed_tasks += 1
        self._checkpoints.delete(ts)
        self.forget(ts)

    def _record(self, kind: str, key: object, place: Place, **details: Any) -> None:
        where = {"section": place.section, "rank": place.rank, "host": place.host}
        self._journal.record(kind, key=str(key), **where, **details)


def _killed_worker_saying(text: str) -> type[KilledWorker]:
    """Dask's own words would be wrong. A local class is pickled whole, for any client to load."""

    class LostWorker(KilledWorker):
        def __str__(self) -> str:
            return text

    LostWorker.__name__ = LostWorker.__qualname__ = "KilledWorker"
    LostWorker.__module__ = KilledWorker.__module__
    return LostWorker
