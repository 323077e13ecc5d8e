"""Runs the fleet's policy against a pool and a back end.

The loop itself never waits for the back end. Requests run beside it and come back as events, so
a slow Slurm delays no drain, and no error in one of them stops the next.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_duration
from elastic_mpi.core.fleet.backlog import Backlog
from elastic_mpi.core.fleet.inquiry import EndsIn, Explain, Inquiry, Pace
from elastic_mpi.core.fleet.jobs import FleetJob, JobState, Listing
from elastic_mpi.core.fleet.policy import (
    Cancel,
    Drain,
    Instruction,
    JobChanged,
    StartFailed,
    Submit,
)
from elastic_mpi.core.pool.sections import Cause, PoolSection
from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.backend import Backend, BackendError, NoAnswer, NotInstalled, TryLater
from elastic_mpi.fleet.local import DEFAULT_SECTIONS, Local
from elastic_mpi.fleet.notices import Notices, evidence
from elastic_mpi.fleet.scripts import JobScript, find_script, follow_backlog, scripts_of
from elastic_mpi.fleet.slurm import Slurm
from elastic_mpi.runtime.disk_threads import DiskThreads, ends_within
from elastic_mpi.runtime.periodic import ErrorReporter, Jobs

logger = logging.getLogger(__name__)

TICK = 0.1
SLOW_ANSWER = 10.0
BACKLOG_REST = 50  # The backlog is counted again after so many times as long as counting took.
EXIT_TIMEOUT = 5.0  # Jobs whose sections were told to leave get this long to end by themselves.
LOG_TIMEOUT = 2.0  # After this, a failed start is reported without a quote from its log.


class _ChargeUnknown(BackendError):
    """The jobs may have passed to a successor, so a request is put off."""


class _BackendCall(Enum):
    SUBMIT = auto()
    CANCEL = auto()
    QUERY = auto()
    READ_LOG = auto()


class FleetPool(Protocol):
    def sections(self) -> list[PoolSection]: ...
    def backlog(self) -> Backlog: ...
    def banned_hosts(self) -> Collection[str]: ...
    def drain(self, section: PoolSection, reason: str) -> None: ...
    def job_ends_in(self, section: PoolSection, seconds: float) -> None: ...
    def job_logs_to(self, section: PoolSection, log: str) -> None: ...
    def job_explained(self, section: PoolSection, cause: str, cancellation: bool) -> None: ...


class FleetJournal(Protocol):
    def record(self, kind: str, **fields: Any) -> None: ...


class FleetService:
    """Keeps the fleet's jobs submitted, and finds out why the jobs of sections end.

    Without `--sbatch` or `local` it submits nothing, and only asks Slurm about sections.
    """

    def __init__(
        self,
        settings: Settings,
        pool: FleetPool,
        journal: FleetJournal,
        run: Path | None,
        *,
        local: bool,
        in_charge: Callable[[], Awaitable[bool]],
    ) -> None:
        """`run` is the coordinator's folder, for the logs of local sections.

        This looks for commands and scripts on disk, so an event loop must call it on a thread.
        """
        self._settings = settings
        self._pool = pool
        self._journal = journal
        self._submits = local or bool(settings.sbatch)
        self._in_charge = in_charge
        self._backend = _choose_backend(settings, run, local)
        tempo = self._backend.tempo
        self._scripts = scripts_of(settings, tempo, submits=self._submits)
        self._pace = Pace(tempo.query_fastest, tempo.query_sustained, tempo.query_slowest)
        self._inquiry = Inquiry()
        self._notices = Notices()
        self._errors = ErrorReporter()
        self._log_reader = DiskThreads(1)
        # Each request under way has its kind and the time at which it began.
        self._requests: dict[asyncio.Task[None], tuple[_BackendCall, float]] = {}
        self._seen: set[tuple[str, str]] = set()
        self._recorded: dict[str, Any] | None = None
        self._preempt_at: float | None = None
        self._backlog_due = 0.0
        self._closed = False
        for place, script in enumerate(self._scripts if self._submits else ()):
            bounds = settings.bounds_of(place, 1 if settings.sbatch else DEFAULT_SECTIONS)
            script.policy.demand.bound(*bounds, time.monotonic())

    @property
    def paused(self) -> str | None:
        """Return the error that made the fleet stop submitting, if every script has."""
        in_use = [script for script in self._scripts if script.policy.demand.maximum]
        causes = [script.paused for script in in_use or self._scripts]
        return causes[0] if all(causes) else None

    @property
    def bounds(self) -> list[tuple[int, int]]:
        demands = (script.policy.demand for script in self._scripts if self._submits)
        return [(demand.minimum, demand.maximum) for demand in demands]

    @property
    def expects_more(self) -> bool:
        """Return whether a section may yet come from the fleet."""
        if self._closed:
            return False
        coming = (JobState.PENDING, JobState.STARTING)
        now = time.monotonic()
        return any(
            (policy.demand.maximum > 0 and not policy.paused)
            or any(job.state in coming for job in policy.counted(now))
            for policy in (script.policy for script in self._scripts)
        )

    @property
    def trouble(self) -> str | None:
        """Return a description of what is wrong with the batch system, if anything is."""
        waited = max((time.monotonic() - at for _, at in self._requests.values()), default=0)
        if waited > SLOW_ANSWER and not isinstance(self._backend, Local):
            return (
                f"Slurm does not answer: a request has waited for {format_duration(waited)}. Try "
                "squeue on the coordinator's host."
            )
        return self._notices.trouble

    def scale(
        self,
        minimum: object = None,
        maximum: object = None,
        script: str | None = None,
        path: str | None = None,
    ) -> dict[str, Any]:
        """Resume one script, or each, and set its bounds if they are given.

        `path` is the real path of the file that the user means by `script`.
        """
        if not self._submits:
            raise ElasticMPIError(
                "This pool submits no sections, so it cannot be scaled. Start its coordinator "
                "with --sbatch SCRIPT, or add sections yourself with --no-scheduler."
            )
        chosen = [find_script(self._scripts, script, path)] if script else self._scripts
        now = time.monotonic()
        resumed = [each.name for each in chosen if each.policy.paused]
        match minimum, maximum:
            case None, None:
                pass
            case int(low), int(high) if 0 <= low <= high:
                for each in chosen:
                    each.policy.demand.bound(low, high, now)
            case _:
                raise ElasticMPIError(
                    f"Cannot keep between {minimum!r} and {maximum!r} sections. "
                    "Give whole numbers from 0 up, the smaller one first."
                )
        for each in chosen:
            each.policy.resume(now)
            each.notices.forget()
            each.offer = None  # The user may have edited the script.
        self._notices.forget()
        self._pace.note_activity(now)
        return self._record_target() | {"resumed": bool(resumed), "resumed_scripts": resumed}

    async def run(self) -> None:
        """Run the fleet until cancelled, which must happen before `close`."""
        await Jobs(self._step, self._follow_backlog, self._rehearse_preemption).repeat(TICK)

    async def close(self, cancel_jobs: bool) -> None:
        """End the fleet. Without `cancel_jobs`, Slurm's jobs are left to a successor."""
        if self._closed:
            return
        self._closed = True
        for request, (kind, _) in self._requests.items():
            if kind is _BackendCall.QUERY:  # A submission's answer is needed to cancel its job.
                request.cancel()
        try:
            await self._wait_for_requests()
            await self._end_jobs(cancel_jobs)
            await self._wait_for_requests()
        finally:
            self._log_reader.close()

    async def _wait_for_requests(self) -> None:
        await asyncio.gather(*self._requests, return_exceptions=True)

    async def _end_jobs(self, cancel_jobs: bool) -> None:
        if isinstance(self._backend, Local):
            await self._backend.close(EXIT_TIMEOUT, self._job_ids(joined=True))
        elif not self._submits:
            return
        elif cancel_jobs:
            await self._cancel_all()
        else:
            self._notices.left_behind(self._job_ids())
            return
        for script in self._scripts:
            self._carry_out(script, script.policy.close("the pool stopped"))

    def _step(self) -> None:
        # This is one job, because a decision on stale observations could cancel working jobs.
        now = time.monotonic()
        sections = self._pool.sections()
        bad_hosts = frozenset(self._pool.banned_hosts())
        for script in self._scripts:
            script.policy.bad_hosts = bad_hosts
            script.policy.observe(sections, now)
        for script in self._scripts:
            self._carry_out(script, script.policy.decide(now))
        self._record_target()
        self._query_if_due(sections, now)

    def _query_if_due(self, sections: list[PoolSection], now: float) -> None:
        cases = [section for section in self._inquiry.open_cases(sections) if self._job_of(section)]
        seen = {(section.id, str(section.state)) for section in cases}
        if seen - self._seen:
            self._pace.note_activity(now)
        self._seen = seen
        needs_listing = self._submits and any(each.policy.needs_listing for each in self._scripts)
        # A query removes the folder of an ended local job, so that job's log must be read first.
        awaited = (_BackendCall.QUERY, _BackendCall.READ_LOG)
        must_wait = any(kind in awaited for kind, _ in self._requests.values())
        if not (cases or any(self._jobs()) or needs_listing):
            self._notices.queried()  # There is nothing to ask, so no answer is missing.
        elif not must_wait and self._pace.take_turn(now):
            self._request(_BackendCall.QUERY, self._query(now))

    def _follow_backlog(self) -> None:
        now = time.monotonic()
        if now >= self._backlog_due and any(low < high for low, high in self.bounds):
            follow_backlog(self._scripts, self._pool.backlog(), self._settings.fallback_after, now)
            self._backlog_due = now + min(1.0, BACKLOG_REST * (time.monotonic() - now))

    def _rehearse_preemption(self) -> None:
        """Kill the oldest local section after each period of `--preempt-every`."""
        now = time.monotonic()
        period = self._settings.preempt_every
        backend = self._backend
        if period is None or not isinstance(backend, Local):
            return
        active = [job for job in self._jobs() if job.state is JobState.ACTIVE]
        if not active:
            self._preempt_at = None  # A section that starts slowly must still get to work.
        elif self._preempt_at is None:
            self._preempt_at = now + period
        elif now >= self._preempt_at:
            self._preempt_at = now + period
            job = min(active, key=lambda job: job.submitted_at)
            assert job.allocation.section is not None
            backend.preempt(job.ticket)
            self._pool.job_explained(job.allocation.section, Cause.PREEMPTED.reason, True)

    def _carry_out(self, script: JobScript, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Submit(ticket):
                    self._request(_BackendCall.SUBMIT, self._submit(script, ticket))
                case Cancel(ids):
                    self._request(_BackendCall.CANCEL, self._cancel(ids))
                case Drain(section, reason):
                    self._pool.drain(section, reason)
                case StartFailed(job, reason):
                    script.unread_logs += 1
                    self._request(_BackendCall.READ_LOG, self._report_failure(script, job, reason))
                case JobChanged(job):
                    self._record_job(script, job)

    def _request(self, kind: _BackendCall, work: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self._requests[task]
            if not task.cancelled() and (error := task.exception()):
                self._errors.report(kind, error)

        task = asyncio.create_task(work)
        self._requests[task] = kind, time.monotonic()
        task.add_done_callback(finished)

    async def _report_failure(self, script: JobScript, job: FleetJob, reason: str) -> None:
        quote = ""
        try:
            quote = await self._quote_log(job.log)
        finally:
            script.unread_logs -= 1
            script.notices.start_failed(job, reason, quote, paused=script.policy.paused)

    async def _quote_log(self, log: str | None) -> str:
        if log is None:
            return ""
        reading = self._log_reader.run(lambda: evidence(log))
        if await ends_within(reading, LOG_TIMEOUT):
            return reading.result()
        reading.cancel()
        return f" Its log {log} cannot be read: the disk does not answer."

    async def _submit(self, script: JobScript, ticket: str) -> None:
        policy = script.policy
        try:
            if not await self._may_act():
                return
            job_id = await self._backend.submit(script.path, ticket, policy.bad_hosts)
        except _ChargeUnknown as error:
            policy.deferred(ticket, str(error), time.monotonic())
        except TryLater as error:
            script.notices.deferred(error)
            policy.deferred(ticket, str(error), time.monotonic())
        except NoAnswer as error:
            self._notices.unanswered(error)
            policy.unanswered(ticket, str(error), time.monotonic())
        except Exception as error:
            why = str(error) if isinstance(error, BackendError) else repr(error)
            policy.rejected(ticket, f"was refused: {why}", time.monotonic())
        else:
            self._notices.submitted()
            policy.submitted(ticket, job_id)

    async def _cancel(self, ids: tuple[str, ...]) -> None:
        try:
            if await self._may_act():
                await self._backend.cancel(ids)
                self._notices.cancelled()
        except BackendError as error:
            self._notices.cannot_cancel(ids, error)

    async def _may_act(self) -> bool:
        """Check that Slurm's jobs have not passed to a successor while this process was frozen."""
        try:
            return isinstance(self._backend, Local) or await self._in_charge()
        except OSError as error:
            raise _ChargeUnknown(f"cannot read which coordinator is in charge: {error}") from None

    async def _query(self, asked_at: float) -> None:
        try:
            listings = await self._backend.query(self._job_ids())
        except BackendError as error:
            # Where the pool submits nothing, a missing squeue holds nothing up.
            matters = self._submits or not isinstance(error, NotInstalled)
            self._notices.cannot_query(error, matters=matters)
            return
        self._notices.queried()
        self._explain_sections(listings, asked_at)
        before = sum(script.policy.adopted for script in self._scripts)
        for script in self._scripts:
            script.policy.listed(listings, asked_at, time.monotonic())
        if adopted := sum(script.policy.adopted for script in self._scripts) - before:
            logger.info("Adopted %s queued for this scheduler file.", counted(adopted, "job"))

    def _explain_sections(self, listings: list[Listing], asked_at: float) -> None:
        for job in self._jobs():
            if job.outcome and job.allocation.section:  # The fleet's own scancel excuses no loss.
                self._inquiry.close(job.allocation.section)
        by_id = {listing.id: listing for listing in listings}
        for section in self._inquiry.open_cases(self._pool.sections()):
            listing = by_id.get(self._job_of(section) or "")
            if listing is None:
                continue
            if listing.log and not section.spec.log:  # A job step's ranks cannot find this out.
                self._pool.job_logs_to(section, listing.log)
            for finding in self._inquiry.read(section, listing, asked_at):
                match finding:
                    case EndsIn(_, seconds):
                        self._pool.job_ends_in(section, seconds)
                    case Explain(_, cause, cancellation):
                        self._pool.job_explained(section, cause, cancellation)

    def _job_of(self, section: PoolSection) -> str | None:
        """Return the id under which the back end knows a section, if it does."""
        spec = section.spec
        if isinstance(self._backend, Local):
            return spec.ticket if spec.ticket in self._scripts[0].policy.jobs else None
        return spec.job if spec.batch_system == "slurm" else None

    def _jobs(self) -> Iterator[FleetJob]:
        return (job for script in self._scripts for job in script.policy.jobs.values())

    def _leave_own_job(self) -> None:
        for script in self._scripts:
            script.policy.leave_own_job()

    def _job_ids(self, *, joined: bool | None = None) -> list[str]:
        return [
            job.id
            for job in self._jobs()
            if job.id and joined in (None, job.allocation.section is not None)
        ]

    async def _cancel_all(self) -> None:
        """Cancel all jobs. Those with a section get a moment to end, and so count as completed."""
        deadline = time.monotonic() + EXIT_TIMEOUT
        self._leave_own_job()
        if waiting := self._job_ids(joined=False):
            await self._cancel(tuple(waiting))
        pause = 1.0 if self._job_ids(joined=True) else 0.0
        while True:
            await asyncio.sleep(pause)
            await self._query(time.monotonic())  # This also finds jobs whose sbatch did not answer.
            self._leave_own_job()
            pause = pause * 2
            if not self._job_ids(joined=True) or time.monotonic() + pause > deadline:
                break
        if remaining := self._job_ids():
            await self._cancel(tuple(remaining))

    def _record_job(self, script: JobScript, job: FleetJob) -> None:
        state, reason = job.standing
        section = job.allocation.section
        self._pace.note_activity(time.monotonic())
        if section and section.spec.ticket is None:
            script.notices.variables_missing(job)
        job_id = None if isinstance(self._backend, Local) else job.id
        news = {"job": job_id, "state": state, "reason": reason, "log": job.log}
        self._journal.record("job", ticket=job.ticket, script=script.name, **news)

    def _record_target(self) -> dict[str, Any]:
        each = [script.target() for script in self._scripts]
        target: dict[str, Any] = {
            **{name: sum(one[name] for one in each) for name in ("minimum", "maximum", "wanted")},
            "paused": next((one["paused"] for one in each if one["paused"]), None),
            "scripts": each if self._settings.sbatch else [],
        }
        if self._submits and target != self._recorded:
            self._recorded = target
            self._journal.record("fleet", **target)
        return target


def _choose_backend(settings: Settings, run: Path | None, local: bool) -> Backend:
    if local and not settings.sbatch:
        return Local(settings, run and run / "logs")
    slurm = Slurm(settings)
    if settings.sbatch:
        slurm.check()
    return slurm
