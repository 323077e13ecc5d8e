"""Runs the fleet's policy against a pool and a back end.

The loop itself never waits for the back end. Requests run beside it and come back as events, so
a slow Slurm delays no drain, and no error in one of them stops the next.
"""

from __future__ import annotations

import asyncio
import hashlib
import logging
import os
import secrets
import shutil
import time
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any, Protocol

from elastic_mpi.config.settings import Settings
from elastic_mpi.config.units import format_duration
from elastic_mpi.core.fleet.demand import Demand, Load
from elastic_mpi.core.fleet.inquiry import EndsIn, Explain, Inquiry, Pace
from elastic_mpi.core.fleet.jobs import Cause, Job, JobState, Listing
from elastic_mpi.core.fleet.policy import (
    Cancel,
    Changed,
    Drain,
    Instruction,
    Policy,
    StartFailed,
    Submit,
)
from elastic_mpi.core.sections import Section
from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.fleet.backend import Backend, BackendError, NoAnswer, TryLater
from elastic_mpi.fleet.local import DEFAULT_SECTIONS, Local
from elastic_mpi.fleet.notices import Notices
from elastic_mpi.fleet.slurm import Slurm
from elastic_mpi.site import batch

logger = logging.getLogger(__name__)

TICK = 0.1
SLOW_ANSWER = 10.0
EXIT_PATIENCE = 5.0  # for jobs whose sections were told to leave to end by themselves


class Pool(Protocol):
    def sections(self) -> list[Section]: ...
    def backlog(self) -> tuple[int, int]: ...
    def holds_unkept_results(self) -> bool: ...
    def drain(self, section: Section, reason: str) -> None: ...
    def job_ends_in(self, section: Section, seconds: float) -> None: ...
    def job_logs_to(self, section: Section, log: str) -> None: ...
    def job_explained(self, section: Section, cause: str, cancellation: bool) -> None: ...


class Journal(Protocol):
    def record(self, kind: str, **fields: Any) -> None: ...


class Fleet:
    """Without `--sbatch` or `local` it submits nothing, and only asks Slurm about sections."""

    def __init__(
        self,
        settings: Settings,
        pool: Pool,
        journal: Journal,
        run: Path | None,
        *,
        local: bool,
        in_charge: Callable[[], Awaitable[bool]],
    ) -> None:
        """`run` is the coordinator's folder, for the logs of local sections."""
        self._in_charge, own = in_charge, batch.current_job()
        self._settings, self._pool, self._journal = settings, pool, journal
        self._submits = local or settings.sbatch is not None
        self._backend = _choose_backend(settings, run, local)
        tempo = self._backend.tempo
        demand = Demand(tempo.rise_after, tempo.fall_after)
        family = _family(settings) if self._submits else "none"
        self._policy = Policy(
            family, secrets.token_hex(3), demand, settings.join_timeout, tempo.first_backoff
        )
        self._policy.own_job = own.id if own else None
        self._pace = Pace(tempo.query_fastest, tempo.query_sustained, tempo.query_slowest)
        self._inquiry = Inquiry()
        self._notices = Notices()
        self._requests: dict[asyncio.Task[None], tuple[str, float]] = {}  # of what kind, and when
        self._bad_hosts: set[str] = set()
        self._seen: set[tuple[str, str]] = set()
        self._recorded: dict[str, Any] | None = None
        self._preempt_at: float | None = None
        self._closed = False
        if self._submits:
            default = 1 if settings.sbatch else DEFAULT_SECTIONS
            demand.bound(*(settings.sections or (default, default)), time.monotonic())

    @property
    def paused(self) -> str | None:
        """The error that made the fleet stop submitting, if it has."""
        return self._notices.last_failure if self._policy.paused else None

    @property
    def bounds(self) -> tuple[int, int] | None:
        demand = self._policy.demand
        return (demand.minimum, demand.maximum) if self._submits else None

    @property
    def expects_more(self) -> bool:
        if self._closed:
            return False
        coming = (JobState.PENDING, JobState.STARTING)
        jobs = self._policy.counted(time.monotonic())
        refills = self._policy.demand.maximum > 0 and not self._policy.paused
        return refills or any(job.state in coming for job in jobs)

    @property
    def trouble(self) -> str | None:
        """What is wrong with the batch system."""
        waited = max((time.monotonic() - at for _, at in self._requests.values()), default=0)
        if waited > SLOW_ANSWER and not isinstance(self._backend, Local):
            return (
                f"Slurm does not answer: a request has waited for {format_duration(waited)}. Try "
                "squeue on the coordinator's host."
            )
        return self._notices.trouble

    def scale(self, minimum: object = None, maximum: object = None) -> dict[str, Any]:
        """Resume the fleet if it is paused, and set its bounds if they are given."""
        if not self._submits:
            raise ElasticMPIError(
                "This pool submits no sections, so it cannot be scaled. Start its coordinator "
                "with --sbatch SCRIPT, or add sections yourself with --no-scheduler."
            )
        now, resumed = time.monotonic(), self._policy.paused
        match minimum, maximum:
            case None, None:
                pass
            case int(low), int(high) if 0 <= low <= high:
                self._policy.demand.bound(low, high, now)
            case _:
                raise ElasticMPIError(
                    f"Cannot keep between {minimum!r} and {maximum!r} sections. "
                    "Give whole numbers from 0 up, the smaller one first."
                )
        self._policy.resume(now)
        self._notices.forget()
        self._pace.stir(now)
        return self._record_target() | {"resumed": resumed}

    def exclude(self, host: str) -> None:
        self._bad_hosts.add(host)
        self._policy.exclude(host)

    async def run(self) -> None:
        while not self._closed:
            try:
                self._step(time.monotonic())
            except Exception as error:
                self._notices.internal_error(error)
            await asyncio.sleep(TICK)

    async def close(self, cancel_jobs: bool) -> None:
        """Without `cancel_jobs`, jobs that can outlive the coordinator are left to a successor."""
        if self._closed:
            return
        self._closed = True
        for request, (kind, _) in self._requests.items():
            if kind == "query":  # but a submission's answer is needed to cancel its job
                request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        if isinstance(self._backend, Local):
            await self._backend.close(EXIT_PATIENCE, self._job_ids(joined=True))
        elif not self._submits:
            return
        elif cancel_jobs:
            await self._cancel_all()
        else:
            self._notices.left_behind(self._job_ids())
            return
        self._carry_out(self._policy.close("the pool stopped"))

    def _step(self, now: float) -> None:
        sections, policy = self._pool.sections(), self._policy
        policy.observe(sections, now)
        if policy.demand.minimum < policy.demand.maximum:
            self._follow_backlog(sections, now)
        self._rehearse_preemption(now)
        self._carry_out(policy.decide(now))
        self._record_target()

        cases = [section for section in self._inquiry.open_cases(sections) if self._job_of(section)]
        seen = {(section.id, str(section.state)) for section in cases}
        if seen - self._seen:
            self._pace.stir(now)
        self._seen = seen
        curious = cases or policy.jobs or (self._submits and policy.needs_listing)
        is_asking = any(kind == "query" for kind, _ in self._requests.values())
        if not curious:
            self._notices.queried()  # no answer is lacking
        elif not is_asking and self._pace.take_turn(now):
            self._request("query", self._query(now))

    def _follow_backlog(self, sections: list[Section], now: float) -> None:
        own = [
            job.allocation.section for job in self._policy.jobs.values() if job.allocation.section
        ]
        load = Load.measure(*self._pool.backlog(), own, sections, self._pool.holds_unkept_results())
        self._policy.demand.follow(load, now)

    def _rehearse_preemption(self, now: float) -> None:
        period, backend = self._settings.preempt_every, self._backend
        if period is None or not isinstance(backend, Local):
            return
        active = [job for job in self._policy.jobs.values() if job.state is JobState.ACTIVE]
        if not active:
            self._preempt_at = None  # so a section that starts slowly still gets to work
        elif self._preempt_at is None:
            self._preempt_at = now + period
        elif now >= self._preempt_at:
            self._preempt_at = now + period
            job = min(active, key=lambda job: job.submitted_at)
            assert job.allocation.section is not None
            backend.preempt(job.ticket)
            self._pool.job_explained(job.allocation.section, f"its job {Cause.PREEMPTED}", True)

    def _carry_out(self, instructions: list[Instruction]) -> None:
        for instruction in instructions:
            match instruction:
                case Submit(ticket):
                    self._request("submit", self._submit(ticket))
                case Cancel(ids):
                    self._request("cancel", self._cancel(ids))
                case Drain(section, reason):
                    self._pool.drain(section, reason)
                case StartFailed(job, reason):
                    self._notices.start_failed(job, reason, self._policy.paused)
                case Changed(job):
                    self._record_job(job)

    def _request(self, kind: str, work: Coroutine[Any, Any, None]) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self._requests[task]
            if not task.cancelled() and (error := task.exception()):
                self._notices.internal_error(error)

        task = asyncio.create_task(work)
        self._requests[task] = kind, time.monotonic()
        task.add_done_callback(finished)

    async def _submit(self, ticket: str) -> None:
        if not await self._may_act():
            return
        try:
            job_id = await self._backend.submit(ticket, self._bad_hosts.copy())
        except TryLater as error:
            self._notices.deferred(error)
            self._policy.deferred(ticket, str(error), time.monotonic())
        except NoAnswer as error:
            self._notices.unanswered(error)
            self._policy.unanswered(ticket, str(error), time.monotonic())
        except Exception as error:
            why = str(error) if isinstance(error, BackendError) else repr(error)
            self._policy.rejected(ticket, f"was refused: {why}", time.monotonic())
        else:
            self._notices.submitted()
            self._policy.submitted(ticket, job_id)

    async def _cancel(self, ids: tuple[str, ...]) -> None:
        try:
            if await self._may_act():
                await self._backend.cancel(ids)
        except BackendError as error:
            self._notices.cannot_cancel(ids, error)

    async def _may_act(self) -> bool:
        """The jobs of Slurm pass to a successor, which may have come while this one was frozen."""
        return isinstance(self._backend, Local) or await self._in_charge()

    async def _query(self, asked_at: float) -> None:
        try:
            listings = await self._backend.query(self._job_ids())
        except BackendError as error:
            # Where the pool submits nothing, a missing squeue holds nothing up.
            matters = self._submits or shutil.which("squeue") is not None
            self._notices.cannot_query(error, matters=matters)
            return
        self._notices.queried()
        self._explain_sections(listings, asked_at)
        adopted = self._policy.adopted
        self._policy.listed(listings, asked_at, time.monotonic())
        if adopted := self._policy.adopted - adopted:
            logger.info("Adopted %s queued for this scheduler file.", counted(adopted, "job"))

    def _explain_sections(self, listings: list[Listing], asked_at: float) -> None:
        for job in self._policy.jobs.values():
            if job.outcome and job.allocation.section:  # the fleet's own scancel excuses no loss
                self._inquiry.close(job.allocation.section)
        by_id = {listing.id: listing for listing in listings}
        for section in self._inquiry.open_cases(self._pool.sections()):
            listing = by_id.get(self._job_of(section) or "")
            if listing is None:
                continue
            if listing.log and not section.spec.log:  # a job step's ranks cannot see it
                self._pool.job_logs_to(section, listing.log)
            for finding in self._inquiry.read(section, listing, asked_at):
                match finding:
                    case EndsIn(_, seconds):
                        self._pool.job_ends_in(section, seconds)
                    case Explain(_, cause, cancellation):
                        self._pool.job_explained(section, cause, cancellation)

    def _job_of(self, section: Section) -> str | None:
        """The id under which the back end knows a section, if it does."""
        spec = section.spec
        if isinstance(self._backend, Local):
            return spec.ticket if spec.ticket in self._policy.jobs else None
        return spec.job if spec.batch_system == "slurm" else None

    def _job_ids(self, *, joined: bool | None = None) -> list[str]:
        jobs = self._policy.jobs.values()
        return [
            job.id
            for job in jobs
            if job.id and joined in (None, job.allocation.section is not None)
        ]

    async def _cancel_all(self) -> None:
        """Jobs with a section get a moment to end by themselves, and so to count as completed."""
        deadline = time.monotonic() + EXIT_PATIENCE
        self._policy.leave_own_job()
        if waiting := self._job_ids(joined=False):
            await self._cancel(tuple(waiting))
        pause = 1.0 if self._job_ids(joined=True) else 0.0
        while True:
            await asyncio.sleep(pause)
            await self._query(time.monotonic())  # it also finds jobs whose sbatch did not answer
            self._policy.leave_own_job()
            pause = pause * 2
            if not self._job_ids(joined=True) or time.monotonic() + pause > deadline:
                break
        if remaining := self._job_ids():
            await self._cancel(tuple(remaining))

    def _record_job(self, job: Job) -> None:
        state, reason = job.standing
        self._pace.stir(time.monotonic())
        job_id = None if isinstance(self._backend, Local) else job.id
        self._journal.record(
            "job", ticket=job.ticket, job=job_id, state=state, reason=reason, log=job.log
        )

    def _record_target(self) -> dict[str, Any]:
        demand = self._policy.demand
        target: dict[str, Any] = {"minimum": demand.minimum, "maximum": demand.maximum}
        target |= {"wanted": demand.wanted, "paused": self.paused}
        if self._submits and target != self._recorded:
            self._recorded = target
            self._journal.record("fleet", **target)
        return target


def _choose_backend(settings: Settings, run: Path | None, local: bool) -> Backend:
    if local and settings.sbatch is None:
        return Local(settings, run and run / "logs")
    slurm = Slurm(settings)
    if settings.sbatch:
        slurm.check()
    return slurm


def _family(settings: Settings) -> str:
    """The same for every coordinator of one scheduler file, as its jobs would join any of them."""
    path = os.path.realpath(settings.scheduler_file or secrets.token_hex())
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:10]
