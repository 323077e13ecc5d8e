"""Tests the fleet's policy against a model of a queue, first by example and then by property."""

from dataclasses import dataclass, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elastic_mpi.core.fleet import policy as fleet
from elastic_mpi.core.fleet.demand import Demand
from elastic_mpi.core.fleet.jobs import Listing, Phase
from elastic_mpi.core.fleet.policy import Cancel, Drain, JobChanged, Policy, StartFailed, Submit
from elastic_mpi.core.pool.messages import SectionSpec
from elastic_mpi.core.pool.sections import Cause, PoolSection, SectionState

JOIN_TIMEOUT = 300


@dataclass
class QueuedJob:
    listing: Listing
    section: PoolSection | None = None
    next: Listing | None = None  # The job becomes this after COMPLETING.

    def set(self, **changes):
        self.listing = replace(self.listing, **changes)


class World:
    """A queue and a pool that do what the policy says, and what a test says."""

    def __init__(self, wanted):
        self.now, self.jobs, self.sections = 0.0, [], []
        self.answer = "ok"  # A submission gets this answer.
        self.cancelled, self.failures, self.states = [], [], {}
        self.succeed(wanted, "first")

    def succeed(self, wanted, incarnation):
        self.policy = Policy("ours", incarnation, Demand(2, 30), JOIN_TIMEOUT, first_backoff=3)
        self.scale(wanted)

    def scale(self, minimum, maximum=None):
        self.policy.demand.bound(minimum, minimum if maximum is None else maximum, self.now)

    def listings(self):
        return [job.listing for job in self.jobs]

    def unfinished(self):
        return [job for job in self.jobs if job.listing.phase is not Phase.ENDED]

    def passes(self, seconds, listings=True, step=1):
        for _ in range(round(seconds / step)):
            self.now += step
            if listings is not None:
                shown = self.listings() if listings is True else listings
                self.policy.listed(shown, self.now, self.now)
            self.decide()

    def decide(self):
        self.policy.observe(self.sections, self.now)
        for instruction in self.policy.decide(self.now):
            match instruction:
                case Submit(ticket):
                    self.submit(ticket)
                case Cancel(ids):
                    self.cancelled += ids
                    for job_id in ids:
                        self.stop(self.jobs[int(job_id)], Cause.CANCELLED)
                case Drain(section, reason):
                    section.warned = True
                    section.move(SectionState.DRAINING, reason)
                case StartFailed(_, reason):
                    self.failures.append(reason)
                case JobChanged(job):
                    self.states.setdefault(job.ticket, []).append(str(job.state))

    def submit(self, ticket):
        job_id = str(len(self.jobs))
        if self.answer in ("ok", "accepted in silence"):
            self.jobs.append(QueuedJob(Listing(job_id, Phase.QUEUED, ticket)))
        if self.answer == "ok":
            self.policy.submitted(ticket, job_id)
        elif self.answer == "limit":
            self.policy.deferred(ticket, "submit limit", self.now)
        elif self.answer == "invalid":
            self.policy.rejected(ticket, "invalid partition", self.now)
        else:
            self.policy.unanswered(ticket, "timed out", self.now)

    def start(self, job):
        if job.listing.phase is Phase.QUEUED:
            job.set(phase=Phase.RUNNING)

    def join(self, job, host="good"):
        self.start(job)
        if job.listing.phase is Phase.RUNNING and not (job.section and job.section.live):
            self.now += 0.01
            name = f"section{len(self.sections)}"
            spec = SectionSpec(name, name, 2, job.listing.id, "slurm", job.listing.ticket)
            job.section = PoolSection(name, spec, self.now, state=SectionState.ACTIVE, hosts={host})
            self.sections.append(job.section)
            self.policy.observe(self.sections, self.now)

    def stop(self, job, cause=None, requeue=False):
        listing, section = job.listing, job.section
        if section and section.live:
            section.move(
                SectionState.LEFT if section.state is SectionState.DRAINING else SectionState.LOST
            )
        if listing.phase is Phase.ENDED:
            return
        job.next = replace(listing, phase=Phase.ENDED, cause=cause, detail="exited with code 1")
        if requeue:
            job.next = replace(listing, phase=Phase.QUEUED, restarts=listing.restarts + 1)
        job.set(phase=Phase.ENDING)

    def complete(self, job):
        if job.listing.phase is Phase.ENDING:
            job.listing = job.next

    def end(self, job, cause=None, requeue=False):
        self.stop(job, cause, requeue)
        self.complete(job)


def filled(wanted, joined=0):
    world = World(wanted)
    world.passes(wanted + 1)
    for job in world.jobs[:joined]:
        world.join(job)
    world.passes(1)
    return world


def test_a_job_goes_through_each_state():
    world = filled(1)
    world.start(job := world.jobs[0])
    world.passes(1)
    world.join(job)
    world.passes(1)
    world.scale(0)
    world.passes(2)
    world.end(job)
    world.passes(1)
    (states,) = world.states.values()
    assert list(dict.fromkeys(states)) == ["pending", "starting", "active", "draining", "left"]
    assert not world.cancelled


def test_a_pending_job_never_times_out():
    world = filled(2)
    world.passes(7 * 86400, step=3600)
    assert (len(world.jobs), world.cancelled) == (2, [])


def test_a_job_that_runs_but_does_not_join_is_replaced():
    world = filled(1)
    world.start(world.jobs[0])
    world.passes(JOIN_TIMEOUT - 1)
    assert not world.cancelled
    world.passes(10)
    assert (world.cancelled, len(world.jobs)) == (["0"], 2)
    assert "--join-timeout" in world.failures[0]


def test_a_suspended_job_does_not_time_out():
    world = filled(1)
    world.start(world.jobs[0])
    world.passes(5)
    world.jobs[0].set(phase=Phase.SUSPENDED)
    world.passes(2 * JOIN_TIMEOUT)
    world.jobs[0].set(phase=Phase.RUNNING)
    world.passes(5)
    assert (len(world.jobs), world.cancelled) == (1, [])


def test_a_job_that_is_held_after_a_failed_launch_is_replaced():
    world = filled(1)
    world.jobs[0].set(phase=Phase.STUCK, detail="launch failed requeued held")
    world.passes(5)
    assert (world.cancelled, len(world.jobs)) == (["0"], 2)


def test_a_job_that_hangs_on_after_its_section_is_replaced_without_blame():
    world = filled(1, joined=1)
    world.sections[0].move(SectionState.LOST)
    world.passes(JOIN_TIMEOUT + 5)
    assert (world.cancelled, len(world.jobs), world.failures) == (["0"], 2, [])


def test_failed_starts_back_off_then_pause_until_resumed():
    world, submitted_at = World(1), []
    for _ in range(600):
        world.passes(1)
        for job in world.unfinished():
            submitted_at.append(world.now)
            world.end(job)
    first, second, third = submitted_at
    assert 3 <= second - first < third - second
    assert world.policy.paused
    assert world.failures == ["exited with code 1 before it joined"] * 3
    world.policy.resume(world.now)
    world.passes(1)
    assert len(world.unfinished()) == 1


def test_a_refused_script_pauses_but_a_submit_limit_is_only_retried_slowly():
    for answer, paused, attempts in (("invalid", True, 3), ("limit", False, 10)):
        world = World(5)
        world.answer = answer
        world.passes(600)
        assert (world.policy.paused, len(world.states)) == (paused, attempts)


def test_many_jobs_that_fail_together_are_one_failure():
    world = filled(50)
    for job in world.jobs[:20]:
        world.end(job)
        world.passes(1)
    world.passes(30)
    assert not world.policy.paused
    assert len(world.unfinished()) == 50


@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("cause", [Cause.PREEMPTED, Cause.CANCELLED, Cause.NODE_FAILURE])
def test_preemption_never_trips_the_brake(cause, joins):
    world = filled(1)
    for _ in range(20):
        (job,) = world.unfinished()
        world.join(job) if joins else world.start(job)
        world.end(job, cause)
        world.passes(1)
    assert world.failures == []


def test_a_requeued_job_is_counted_once():
    world = filled(1, joined=1)
    for _ in range(5):
        world.stop(job := world.jobs[0], requeue=True)
        world.passes(20)
        world.complete(job)
        world.passes(2 * JOIN_TIMEOUT, step=30)
        assert world.states[job.listing.ticket][-1] == "pending"
        world.join(job)
        world.passes(1)
    assert (len(world.jobs), world.cancelled, world.failures) == (1, [], [])


def test_a_job_that_is_stuck_completing_gives_up_its_place():
    world = filled(1, joined=1)
    world.stop(world.jobs[0])
    world.passes(fleet.ENDING_TIMEOUT + 5)
    assert len(world.jobs) == 2


@pytest.mark.parametrize("listings", [None, []], ids=["failing", "empty"])
def test_a_bad_squeue_frees_no_place(listings):
    world = filled(3, joined=1)
    world.passes(86400, listings, step=60)
    assert (len(world.jobs), world.cancelled) == (3, [])


def test_an_unanswered_submission_is_found_in_the_queue():
    world = World(1)
    world.answer = "accepted in silence"
    world.passes(1)
    world.passes(3600, None)
    world.passes(3600)
    assert len(world.jobs) == 1


def test_an_unanswered_submission_that_never_arrives_is_repeated():
    world = World(1)
    world.answer = "lost"
    world.passes(1)
    world.answer = "ok"
    world.passes(fleet.UNCONFIRMED_TIMEOUT - 5)
    assert not world.jobs
    world.passes(10)
    assert len(world.jobs) == 1


def test_scaling_down_takes_pending_jobs_first_then_the_idlest_section():
    world = filled(4, joined=2)
    world.sections[0].busy_at = world.now
    world.scale(2)
    world.passes(1)
    assert sorted(world.cancelled) == ["2", "3"]
    world.scale(1)
    world.passes(1)
    assert [section.state for section in world.sections] == [
        SectionState.ACTIVE,
        SectionState.DRAINING,
    ]


def test_a_job_that_is_preempted_during_a_scale_down_does_not_come_back():
    world = filled(2, joined=2)
    world.scale(0)
    world.passes(1)
    world.end(world.jobs[0], requeue=True)
    world.passes(1)
    assert world.cancelled == ["0"]


def test_a_shrinking_backlog_spares_busy_sections():
    world = filled(2, joined=2)
    world.scale(0, 2)
    world.now += 60
    world.policy.demand.follow(0, world.now)
    world.sections[1].busy_at = world.now
    world.decide()
    assert [section.state for section in world.sections] == [
        SectionState.DRAINING,
        SectionState.ACTIVE,
    ]


def test_a_job_on_a_bad_host_is_drained_and_replaced_at_once():
    world = filled(2, joined=1)
    world.join(world.jobs[1], host="bad")
    world.policy.bad_hosts = frozenset({"bad"})
    world.passes(1)
    assert [section.state for section in world.sections] == [
        SectionState.ACTIVE,
        SectionState.DRAINING,
    ]
    assert (len(world.jobs), world.failures) == (3, [])


def test_a_successor_adopts_its_own_jobs_and_no_others():
    world = filled(3, joined=1)
    world.jobs.append(QueuedJob(Listing("3", Phase.QUEUED, "theirs.first.1")))
    world.jobs.append(QueuedJob(Listing("4", Phase.QUEUED)))
    world.succeed(3, "second")
    world.passes(60, None)
    world.passes(60)
    assert len(world.jobs) == 5
    world.scale(0)
    world.passes(1)
    assert sorted(world.cancelled) == ["1", "2"]
    assert world.sections[0].state is SectionState.DRAINING


def test_a_section_without_its_ticket_is_known_by_its_job_id():
    world = filled(1)
    world.jobs[0].set(ticket=None)
    world.join(world.jobs[0])
    world.passes(2 * JOIN_TIMEOUT)
    assert (len(world.jobs), world.cancelled) == (1, [])


ACTIONS = (
    *("start", "join", "preempt", "requeue", "scancel", "complete", "crash"),
    *("scale", "answer", "answer", "query", "ask", "stale", "empty", "fail", "succeed"),
)
ANSWERS = ("ok", "accepted in silence", "lost", "limit")
histories = st.lists(
    st.tuples(st.sampled_from(ACTIONS), st.integers(0, 11)), min_size=40, max_size=90
)


class CheckedWorld(World):
    def submit(self, ticket):
        known = self.policy.jobs
        holding_a_place = [
            job
            for job in self.unfinished()
            if job.listing.id not in self.cancelled
            and not (job.listing.ticket in known and known[job.listing.ticket].retired)
            # A successor cannot know whether a job that is completing will be requeued.
            and (job.listing.ticket in known or self.policy.incarnation in job.listing.ticket)
        ]
        assert len(holding_a_place) < self.policy.demand.wanted, "a double submission"
        super().submit(ticket)


def live_through(history):
    """At most 90 s pass, so no timeout does the policy's work for it."""
    world, asked = CheckedWorld(3), None
    for step, (action, n) in enumerate(history):
        job = (jobs := world.unfinished()) and jobs[n % len(jobs)]
        running = job and job.listing.phase is Phase.RUNNING
        match action:
            case "start" | "join" | "complete" if job:
                getattr(world, action)(job)
            case "preempt" | "requeue" if running:
                world.stop(job, Cause.PREEMPTED, requeue=action == "requeue")
            case "scancel" if job:
                world.stop(job, Cause.CANCELLED)
            case "crash" if running:
                world.join(job)
                world.stop(job)
            case "scale":
                world.scale(n % 5)
            case "answer":
                world.answer = ANSWERS[n % 4]
            case "ask":
                asked = world.listings(), world.now
            case "stale" if asked:
                world.policy.listed(*asked, world.now)
                asked = None
            case "succeed":
                world.succeed(world.policy.demand.wanted, f"successor{step}x")
                asked = None
        listings = {"query": True, "empty": []}.get(action)
        if listings is not None:
            asked = None  # Queries do not overtake each other.
        world.passes(1, listings)
    return world


@settings(max_examples=150)
@given(histories)
def test_no_history_causes_a_double_submission_or_keeps_the_fleet_from_its_number(history):
    world = live_through([("query", 0), *history])
    world.answer = "ok"
    for _ in range(40):
        for job in world.unfinished():
            world.complete(job)
            world.join(job)
            if job.section and job.section.state is SectionState.DRAINING:
                world.end(job)
        world.passes(10, step=10)
    wanted = world.policy.demand.wanted
    assert [job.section.state for job in world.unfinished()] == [SectionState.ACTIVE] * wanted
    assert len(world.policy.jobs) == wanted


@settings(max_examples=150)
@given(histories)
def test_no_history_of_preemptions_counts_as_a_failed_start(history):
    without_crashes = [event for event in history if event[0] != "crash"]
    assert live_through([("query", 0), *without_crashes]).failures == []


def test_the_job_that_holds_the_coordinator_is_never_retired():
    world = filled(3, joined=3)
    world.policy.own_job = world.jobs[1].listing.id
    for wanted, leaving in (1, [0, 2]), (0, [0, 2]):
        world.scale(wanted)
        world.passes(5)
        drained = [
            n for n, job in enumerate(world.jobs) if job.section.state is SectionState.DRAINING
        ]
        assert (drained, world.cancelled) == (leaving, [])
