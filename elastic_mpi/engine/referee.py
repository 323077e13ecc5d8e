"""Puts the scheduler's events to `core.blame`, and carries out its verdicts."""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast

import cloudpickle
from dask.typing import Key
from distributed.scheduler import KilledWorker, TaskState, WorkerState

from elastic_mpi.core import blame
from elastic_mpi.core.attempts import Attempt, Place, Verdict
from elastic_mpi.core.diagnosis import explain_crashes, explain_losses
from elastic_mpi.core.messages import WorkerEnded
from elastic_mpi.core.sections import Rank
from elastic_mpi.core.verdicts import Doubt, judge_outcome
from elastic_mpi.engine.describe import describe_call
from elastic_mpi.engine.roster import Seat
from elastic_mpi.engine.runs import Run
from elastic_mpi.engine.shuffles import requeue

if TYPE_CHECKING:
    from elastic_mpi.engine.scheduler import PoolScheduler


class Referee:
    def __init__(self, scheduler: PoolScheduler) -> None:
        self._scheduler, self._pool = scheduler, scheduler.pool
        self._blame = blame.Blame(scheduler.allowed_failures, self._pool.settings.max_losses)
        self._doubts: dict[Run, tuple[Doubt, Callable[[], None]]] = {}
        self._last_workers: dict[Key, WorkerState] = {}
        self._condemned: dict[TaskState, blame.Fail] = {}

    def worker_left(self, ws: WorkerState, seat: Seat | None, expected: bool) -> None:
        """Call this before Dask requeues the worker's tasks."""
        now, assigned = time.monotonic(), []
        executing = {ts.key: seconds for ts, seconds in ws.executing.items()}
        for ts in ws.processing:
            run = self._scheduler.runs.by_key[ts.key]
            seconds = run.seconds if seat else executing.get(ts.key, run.seconds)
            awaits_inputs = not ws.needs_what.keys().isdisjoint(ts.dependencies)
            assigned.append(blame.Assignment(ts.key, run.id, seconds, awaits_inputs))
            self._last_workers[ts.key] = ws
        if seat:
            self._carry_out(self._blame.worker_left(seat.rank, seat.serial, assigned, now))
        else:
            place = self._scheduler.roster.place_of(ws)
            self._carry_out(self._blame.stranger_left(place, assigned, expected, now))

    def worker_ended(self, rank: Rank, report: WorkerEnded) -> None:
        self._carry_out(self._blame.worker_ended(rank, report, time.monotonic()))

    def doubt(self, run: Run, signalled: bool, believe: Callable[[], None]) -> None:
        """Hold an outcome until it is clear that no cancellation has spoilt it."""
        scheduler, now = self._scheduler, time.monotonic()
        rank = scheduler.roster.seats[run.ws].rank
        if signalled:
            rank.section.disturbed_at = now
        self._doubts[run] = Doubt(rank, run.started_at or now, now, signalled), believe
        if run.ts not in run.ws.long_running:
            run.ws.add_to_long_running(run.ts)  # which frees its place
            scheduler.check_idle_saturated(run.ws)
            scheduler.stimulus_queue_slots_maybe_opened(stimulus_id="doubt")

    def succeeded(self, run: Run, place: Place, seconds: float) -> None:
        key = run.ts.key
        if self._pool.journal.history.has_story(str(key)):
            self._record("task-finished", key, place, seconds=seconds)
        self._last_workers.pop(key, None)
        self._carry_out(self._blame.succeeded(key, place))

    def raised(self, run: Run, place: Place, seconds: float, error: str, trace: str) -> None:
        ts, attempt = run.ts, Attempt(place, seconds, Verdict.RAISED, error)
        self._carry_out(self._blame.raised(ts.key, attempt, ts.retries, time.monotonic()))
        if ts.retries <= 0:
            self._failed(ts, error, f"{trace}{error}")

    def forget(self, ts: TaskState) -> None:
        self._condemned.pop(ts, None)
        self._last_workers.pop(ts.key, None)
        self._blame.forget(ts.key)
        self._scheduler.placement.steering.pop(ts.key, None)

    def tick(self, now: float) -> None:
        self._carry_out(self._blame.tick(now))
        for run, (doubt, believe) in list(self._doubts.items()):
            if not self._scheduler.runs.is_current(run):
                del self._doubts[run]
            elif (believed := judge_outcome(doubt, now)) is not None:
                del self._doubts[run]
                believe() if believed else self._run_again(run, doubt)
        for ts, verdict in list(self._condemned.items()):
            if ts.state in ("processing", "queued"):
                requeue(self._scheduler, ts, "condemned")
            if ts.state == "no-worker":  # else it waits for inputs that were lost with it
                self._fail(ts, verdict)

    def _run_again(self, run: Run, doubt: Doubt) -> None:
        cause = "a cancellation's signal may have reached its subprocess"
        seconds = doubt.ended_at - doubt.started_at
        attempt = Attempt(doubt.rank.place, seconds, Verdict.CANCELLED, cause)
        self._carry_out(self._blame.interrupted(run.ts.key, attempt, time.monotonic()))
        requeue(self._scheduler, run.ts, "disbelieved")

    def _carry_out(self, instructions: Iterable[blame.Instruction]) -> None:
        scheduler, pool = self._scheduler, self._pool
        for instruction in instructions:
            match instruction:
                case blame.Steer(key, steering):
                    if scheduler.tasks.get(cast(Key, key)) not in self._condemned:
                        scheduler.placement.steer(cast(Key, key), steering)
                case blame.Record(key, attempt):
                    details = {**vars(attempt), "job": attempt.place.job, "log": attempt.place.log}
                    self._record("attempt", key, details.pop("place"), **details)
                case blame.Fail(key):
                    if ts := scheduler.tasks.get(cast(Key, key)):
                        self._condemned[ts] = instruction
                        scheduler.placement.steer(ts.key, blame.Steering(held=True))
                case blame.WarnOfLosses(key, losses):
                    self._warn_of_losses(key, losses)
                case blame.Probe(rank):
                    pool.carry_out(pool.membership.probe(rank, time.monotonic()))
                case blame.BanHost(host):
                    pool.exclude(host)

    def _warn_of_losses(self, key: object, losses: int) -> None:
        limit = self._pool.settings.max_losses
        self._pool.warn(
            f"{losses} losses",
            f"Task {key!r} was executing in {losses} sections that vanished without explanation. "
            "It may be what takes them down, by using up the job's memory for one. "
            + (f"It fails at {limit} (--max-losses)." if limit else "--max-losses is 0: no limit."),
        )

    def _fail(self, ts: TaskState, verdict: blame.Fail) -> None:
        scheduler, call = self._scheduler, describe_call(ts.run_spec)
        last_worker = self._last_workers[ts.key].clean()
        if verdict.verdict is Verdict.CRASHED:
            text = explain_crashes(call, verdict.attempts)
            error = KilledWorker(ts.key, last_worker, scheduler.allowed_failures)
            error.add_note(text)
            pickled = pickle.dumps(error)
        else:
            limit = self._pool.settings.max_losses
            text = explain_losses(call, verdict.attempts, limit)
            pickled = cloudpickle.dumps(_killed_worker_saying(text)(ts.key, last_worker, limit - 1))
        summary = f"KilledWorker: {verdict.attempts[-1].cause}"
        self._pool.note(f"Task {ts.key!r} has failed with {summary}.")
        self._failed(ts, summary, text)
        recommendations, to_clients, to_workers = scheduler._transition(
            ts.key, "erred", "condemned", cause=ts.key, exception=pickled, exception_text=summary
        )
        scheduler._transitions(recommendations, to_clients, to_workers, "condemned")
        scheduler.send_all(to_clients, to_workers)

    def _failed(self, ts: TaskState, error: str, text: str) -> None:
        call = describe_call(ts.run_spec)
        self._pool.journal.record("task-failed", key=str(ts.key), call=call, error=error, text=text)
        self._scheduler.progress.failed += 1
        self._scheduler.checkpoints.forget(ts)
        self.forget(ts)

    def _record(self, kind: str, key: object, place: Place, **details: Any) -> None:
        where = {"section": place.section, "rank": place.rank, "host": place.host}
        self._pool.journal.record(kind, key=str(key), **where, **details)


def _killed_worker_saying(text: str) -> type[KilledWorker]:
    """Dask's own words would be wrong. A local class is pickled whole, for any client to load."""

    class LostWorker(KilledWorker):
        def __str__(self) -> str:
            return text

    LostWorker.__name__ = LostWorker.__qualname__ = "KilledWorker"
    LostWorker.__module__ = KilledWorker.__module__
    return LostWorker
