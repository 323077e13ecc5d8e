"""Decides which jobs to submit, drain and cancel.

Events only record facts. `decide` compares the facts with what is wanted, so an instruction that
was lost or failed is simply given again. A job's place is freed by the back end's word that it
has ended, or by the fleet's own decision to cancel it, and never by its absence from an answer.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from elastic_mpi.core.fleet.demand import Demand
from elastic_mpi.core.fleet.jobs import FleetJob, JobStart, JobState, Listing, Phase
from elastic_mpi.core.pool.sections import PoolSection, SectionState

FAILED_ROUNDS_TO_PAUSE = 3
BACKOFF_GROWTH = 4
REFUSAL_RETRY = 60.0  # This is the pause after a submit limit, or while the controller is down.
UNCONFIRMED_TIMEOUT = 120.0  # An unanswered submission has this long to appear in the queue.
ENDING_TIMEOUT = 300.0  # A node that hangs in its epilog holds a job's place no longer than this.
CANCEL_RETRY = 30.0
IDLE = 1.0  # A section that has had no task for this long can go at no cost.

SURPLUS = "the fleet scaled down"
_RETIRE_FIRST = (JobState.DRAINING, JobState.PENDING, JobState.STARTING, JobState.ACTIVE)


@dataclass(frozen=True)
class Submit:
    ticket: str


@dataclass(frozen=True)
class Cancel:
    ids: tuple[str, ...]


@dataclass(frozen=True)
class Drain:
    section: PoolSection
    reason: str


@dataclass(frozen=True)
class JobChanged:
    job: FleetJob


@dataclass(frozen=True)
class StartFailed:
    job: FleetJob
    reason: str


Instruction = Submit | Cancel | Drain | JobChanged | StartFailed


@dataclass
class Policy:
    """The policy for one job script.

    Tickets are `family.incarnation.script.number`. A successor has the same family, and so adopts
    the jobs. The first script's policy also adopts those of a script that the fleet no longer has.
    """

    family: str
    incarnation: str
    demand: Demand
    join_timeout: float
    first_backoff: float
    script: str = "0"
    scripts: Sequence[str] = ("0",)  # These are all of the fleet's scripts, in order.
    jobs: dict[str, FleetJob] = field(default_factory=dict)  # Live jobs are here, by ticket.
    own_job: str | None = None  # This job holds the coordinator, and is never retired or cancelled.
    bad_hosts: frozenset[str] = frozenset()
    yields_to_earlier: bool = False  # Its surplus would stay busy with an earlier script's tasks.
    adopted: int = 0
    failed_rounds: int = 0
    _failed_at: float = -math.inf
    _submit_at: float = -math.inf
    _submitting: str | None = None
    _submissions: int = 0
    _listed_at: float = -math.inf
    _uncertain_since: float = -math.inf  # Submissions wait for a listing that is later than this.
    _deferred_until: float = -math.inf
    _known_sections: set[str] = field(default_factory=set)
    _news: list[Instruction] = field(default_factory=list)

    @property
    def paused(self) -> bool:
        return self.failed_rounds >= FAILED_ROUNDS_TO_PAUSE

    @property
    def needs_listing(self) -> bool:
        return self._listed_at <= self._uncertain_since

    def counted(self, now: float) -> list[FleetJob]:
        """List the jobs that fill one of the wanted places."""
        return [
            job
            for job in self.jobs.values()
            if not job.retired
            and (
                job.allocation.ending_since is None
                or now - job.allocation.ending_since < ENDING_TIMEOUT
            )
        ]

    def overdue(self, now: float, timeout: float) -> float:
        """Count the wanted places that this script is not about to fill."""
        if self.paused or now < self._deferred_until:
            return math.inf
        waiting = (job for job in self.counted(now) if not job.working)
        return sum(now - max(job.submitted_at, job.worked_at) > timeout for job in waiting)

    def resume(self, now: float) -> None:
        self.failed_rounds = 0
        self._failed_at = now
        self._submit_at = now

    def submitted(self, ticket: str, job_id: str) -> None:
        self._submitting = None
        self._deferred_until = -math.inf
        if job := self.jobs.get(ticket):  # The answer to a query may have overtaken this one.
            job.id = job_id

    def unanswered(self, ticket: str, error: str, now: float) -> None:
        """Note a submission that may or may not have been accepted. Only the queue can tell."""
        self._submitting = None
        self._uncertain_since = now
        job = self.jobs.get(ticket)
        if job and job.id is None:
            job.waits_for = error
            job.submitted_at = now

    def deferred(self, ticket: str, error: str, now: float) -> None:
        """Note a submission that was refused for a reason that will pass."""
        self._submitting = None
        self._submit_at = now + REFUSAL_RETRY
        self._deferred_until = now + 2 * REFUSAL_RETRY  # This lasts beyond the next try.
        if job := self.jobs.get(ticket):
            self._forget(job, JobState.FAILED, error)

    def rejected(self, ticket: str, error: str, now: float) -> None:
        self._submitting = None
        if job := self.jobs.get(ticket):
            self._fail(job, error, now)
            self._forget(job, JobState.FAILED, error)

    def observe(self, sections: Sequence[PoolSection], now: float) -> None:
        """Match the pool's sections to jobs. A script may drop its ticket, but not its job id."""
        by_id = {job.id: job for job in self.jobs.values() if job.id}
        for section in sorted(sections, key=lambda section: section.joined_at):
            spec = section.spec
            job = self.jobs.get(spec.ticket or "") or by_id.get(spec.job or "")
            is_new = section.live and section.id not in self._known_sections
            if job is None and is_new and spec.job:
                job = self._adopt(spec.ticket, spec.job, now)
            if job and section.joined_at > job.allocation.after:
                job.id = job.id or spec.job
                if section.live or not job.allocation.joined:
                    job.allocation.section = section
        self._known_sections = {section.id for section in sections}
        for job in self.jobs.values():
            self._follow_section(job, now)

    def listed(self, listings: Iterable[Listing], asked_at: float, now: float) -> None:
        """Take in the back end's answer to a query that was sent at `asked_at`."""
        by_id = {job.id: job for job in self.jobs.values() if job.id}
        for listing in listings:
            job = by_id.get(listing.id) or self.jobs.get(listing.ticket or "")
            if job is None and listing.phase not in (Phase.ENDING, Phase.ENDED):
                job = self._adopt(listing.ticket, listing.id, now)
            if job and job.ticket in self.jobs:
                self._follow_listing(job, listing, asked_at, now)
        self._listed_at = asked_at
        self._give_up_unconfirmed(asked_at)

    def decide(self, now: float) -> list[Instruction]:
        todo = [*self._submit_missing(now), *self._end_retired(now)]
        for job in self.jobs.values():
            self._report(job)
        return self._take_news() + todo

    def close(self, reason: str) -> list[Instruction]:
        """Forget all jobs, after the pool has stopped and they were cancelled."""
        for job in list(self.jobs.values()):
            self._forget(
                job, JobState.LEFT if job.allocation.section else JobState.CANCELLED, reason
            )
        return self._take_news()

    def leave_own_job(self) -> None:
        """Forget the coordinator's own job, which ends by itself once the pool has stopped."""
        for job in list(filter(self._is_own, self.jobs.values())):
            self._forget(job, JobState.LEFT, "the pool stopped")

    def _take_news(self) -> list[Instruction]:
        news = self._news
        self._news = []
        return news

    def _is_own(self, job: FleetJob) -> bool:
        return job.id is not None and job.id == self.own_job

    def _may_adopt(self, ticket: str) -> bool:
        match ticket.split("."):
            case [self.family, _, script, _]:
                return self.script == (script if script in self.scripts else self.scripts[0])
        return False

    def _adopt(self, ticket: str | None, job_id: str, now: float) -> FleetJob | None:
        if ticket is None or not self._may_adopt(ticket):
            return None
        job = FleetJob(ticket, now, job_id)
        self.jobs[ticket] = job
        self.adopted += 1
        if not ticket.startswith(f"{self.family}.{self.incarnation}."):
            self.demand.at_least(len(self.counted(now)), now)
        return job

    def _follow_section(self, job: FleetJob, now: float) -> None:
        allocation = job.allocation
        section = allocation.section
        if section is None or job.outcome:
            return
        if job.working:
            allocation.idle_since = None
            job.worked_at = now
        elif allocation.idle_since is None:
            allocation.idle_since = now
        if section.state is SectionState.ACTIVE and not allocation.worked:
            allocation.worked = True
            if self.failed_rounds:  # The script works, so the failures were not in a row.
                self.resume(now)
        if section.state is SectionState.FAILED:
            self._fail(job, f"could not start its workers: {section.reason}", now)
        elif bad := sorted(section.hosts & self.bad_hosts):
            job.retired = job.retired or f"host {bad[0]} is excluded"

    def _follow_listing(self, job: FleetJob, listing: Listing, asked_at: float, now: float) -> None:
        job.id = listing.id
        job.log = listing.log or job.log
        if listing.restarts > job.restarts:
            job.restarts = listing.restarts
            job.allocation = _next_allocation(job.allocation, job.listed_at)
        job.listed_at = asked_at
        allocation = job.allocation
        if listing.phase is Phase.SUSPENDED:
            job.waits_for = "suspended"
            allocation.idle_since = None
            return
        allocation.cause = listing.cause or allocation.cause
        match listing.phase:
            case Phase.QUEUED:
                job.waits_for = listing.detail
                job.allocation = _next_allocation(allocation, asked_at)
            case Phase.STUCK:
                self._fail(job, f"is held in the queue: {listing.detail}", now)
            case Phase.RUNNING:
                allocation.ending_since = None
                self._check_running(job, asked_at, now)
            case Phase.ENDING if allocation.ending_since is None:
                allocation.ending_since = now
            case Phase.ENDED:
                self._conclude(job, listing.detail or "ended", now)

    def _check_running(self, job: FleetJob, asked_at: float, now: float) -> None:
        allocation = job.allocation
        if job.working:
            return
        if allocation.idle_since is None:
            allocation.idle_since = now
        if asked_at - allocation.idle_since < self.join_timeout:
            return
        limit = f"{self.join_timeout:g} s (--join-timeout)"
        if allocation.excused:
            self._cancel(job, JobState.CANCELLED, f"it ran without a section for {limit}", now)
        else:
            self._fail(job, f"ran, but did not join within {limit}", now)

    def _conclude(self, job: FleetJob, how: str, now: float) -> None:
        allocation = job.allocation
        how = allocation.cause or how
        if not (allocation.excused or job.retired):
            self._fail(job, f"{how} before it joined", now)
        if allocation.cause and allocation.cause.is_cancellation:
            self._forget(job, JobState.CANCELLED, f"its job {how}")
        elif allocation.section and not allocation.section.live:
            self._forget(job, JobState(allocation.section.state), allocation.section.reason)
        else:
            self._forget(job, JobState.LOST, f"its job {how}")

    def _give_up_unconfirmed(self, asked_at: float) -> None:
        jobs = list(self.jobs.values())
        if any(job.id and job.listed_at < asked_at for job in jobs):
            return  # An answer that leaves out jobs known to exist proves no absence.
        for job in jobs:
            overdue = asked_at - job.submitted_at > UNCONFIRMED_TIMEOUT
            if job.id is None and overdue and job.ticket != self._submitting:
                self._forget(job, JobState.FAILED, f"never reached the queue: {job.waits_for}")

    def _fail(self, job: FleetJob, reason: str, now: float) -> None:
        if job.outcome:
            return
        self._cancel(job, JobState.FAILED, reason, now)
        self._news.append(StartFailed(job, reason))
        # Jobs that were in the queue together fail together, and that is one round.
        if job.submitted_at >= self._failed_at:
            self._submit_at = now + self.first_backoff * BACKOFF_GROWTH**self.failed_rounds
            self._failed_at = now
            self.failed_rounds += 1

    def _cancel(self, job: FleetJob, state: JobState, reason: str, now: float) -> None:
        if job.outcome is None:
            job.retired = job.retired or reason
            job.outcome = state, reason
            job.cancel_at = now

    def _forget(self, job: FleetJob, state: JobState, reason: str | None) -> None:
        job.outcome = job.outcome or (state, reason)
        self._report(job)
        del self.jobs[job.ticket]

    def _report(self, job: FleetJob) -> None:
        report = job.standing, job.id, job.log
        if job.reported != report:
            job.reported = report
            self._news.append(JobChanged(job))

    def _submit_missing(self, now: float) -> list[Instruction]:
        if self.paused or self._submitting or self.needs_listing or now < self._submit_at:
            return []
        if len(self.counted(now)) >= self.demand.wanted:
            return []
        self._submissions += 1
        ticket = f"{self.family}.{self.incarnation}.{self.script}.{self._submissions}"
        self._submitting = ticket
        self.jobs[ticket] = FleetJob(ticket, now)
        return [Submit(ticket)]

    def _end_retired(self, now: float) -> list[Instruction]:
        self._retire_surplus(now)
        todo: list[Instruction] = []
        due = []
        for job in self.jobs.values():
            section = job.allocation.section
            if not job.retired or self._is_own(job):
                continue
            if section and section.state in (SectionState.STARTING, SectionState.ACTIVE):
                todo.append(Drain(section, job.retired))
            elif section is None or section.state not in (SectionState.DRAINING, SectionState.LEFT):
                self._cancel(job, JobState.CANCELLED, job.retired, now)
            if job.id and job.cancel_at is not None and now >= job.cancel_at:
                job.cancel_at = now + CANCEL_RETRY if job.allocation.ending_since is None else None
                due.append(job.id)
        return [*todo, Cancel(tuple(due))] if due else todo

    def _retire_surplus(self, now: float) -> None:
        counted = sorted(
            self.counted(now), key=lambda job: (self._is_own(job), _cost_of_losing(job))
        )
        for rank, job in enumerate(counted[: max(0, len(counted) - self.demand.wanted)]):
            section = job.allocation.section
            busy = section and job.state is JobState.ACTIVE and now - section.busy_at < IDLE
            # A shrinking backlog is no reason to put running tasks on a deadline.
            must_go = self.yields_to_earlier or len(counted) - rank > self.demand.maximum
            if not self._is_own(job) and (must_go or not busy):
                job.retired = SURPLUS


def _next_allocation(allocation: JobStart, after: float) -> JobStart:
    """Begin the allocation that follows a requeue. The job was not yet in it at `after`."""
    if allocation.section and allocation.section.joined_at > after:
        return JobStart(after, allocation.section, worked=allocation.worked and allocation.joined)
    return JobStart(after)


def _cost_of_losing(job: FleetJob) -> tuple[int, float, float]:
    busy_at = job.allocation.section.busy_at if job.allocation.section else 0.0
    return _RETIRE_FIRST.index(job.state), busy_at, -job.submitted_at
