"""Folds the journal's events into a pool's history, which is bounded in size.

The coordinator, `status`, `explain`, `report` and the metrics all read this one fold. Totals
count everything. Details go, oldest first, once there are more than the limits below.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from elastic_mpi.core.history.departures import departure_of
from elastic_mpi.core.history.records import (
    ComputeRecord,
    Event,
    JobRecord,
    PoolRecord,
    SectionRecord,
    Stories,
    StoryRecord,
    TakeoverRecord,
    Totals,
    append_step,
)
from elastic_mpi.core.history.timeline import Timeline
from elastic_mpi.core.pool.attempts import Verdict
from elastic_mpi.core.pool.old_reasons import is_preemption
from elastic_mpi.core.pool.sections import ENDED, SectionState

MAX_ENDED = 1000  # This many ended sections are remembered, and as many jobs.
MAX_HOSTS = 100  # This many hosts are remembered for one section.
MAX_NOTES = 100
MAX_TAKEOVERS = 1000
STORY_BYTES = 1_500_000  # The stories of failed tasks may take this much, and so may the others.

CHURN = frozenset({Verdict.CANCELLED, Verdict.LOST})
_CUMULATIVE = ("finished", "repeated", "failed", "reused")
_LEAVING = frozenset({SectionState.DRAINING, SectionState.LEFT, SectionState.CANCELLED})


class _StoredHistory(Struct):
    """A history as it is stored and sent."""

    pool: PoolRecord
    totals: Totals
    compute: ComputeRecord
    timeline: Timeline
    sections: list[SectionRecord]
    jobs: list[JobRecord]
    fleet: Event | None
    notes: list[Event]
    stories: list[StoryRecord]


class History:
    """All that has happened in a campaign, up to the last event that was applied."""

    def __init__(self) -> None:
        self.pool = PoolRecord()
        self.totals = Totals()
        self.compute = ComputeRecord()
        self.timeline = Timeline()
        self.sections: dict[str, SectionRecord] = {}
        self.jobs: dict[str, JobRecord] = {}
        self.fleet: Event | None = None
        self.notes: list[Event] = []
        self.failed = Stories(STORY_BYTES)
        # These are kept apart, so that churn cannot push out a failure.
        self.troubled = Stories(STORY_BYTES)

    @property
    def goodput(self) -> float | None:
        """Return the share of the time spent in tasks that was useful."""
        return self.compute.goodput

    @property
    def lost_seconds(self) -> float:
        """Return the seconds of compute that were lost to churn."""
        return self.compute.lost

    @property
    def interrupted(self) -> int:
        """Return the number of attempts that churn has cut short."""
        return sum(self.totals.attempts.get(verdict, 0) for verdict in CHURN)

    @property
    def stories(self) -> list[StoryRecord]:
        return [*self.failed, *self.troubled]

    @property
    def section_counts(self) -> Counter[str]:
        """Return the number of sections that ever joined, by their present state."""
        remembered = Counter(section.state for section in self.sections.values())
        return remembered + Counter(self.totals.forgotten_sections)

    @property
    def departures(self) -> Counter[str]:
        """Return the number of sections that were taken from the pool, by `Departure`."""
        remembered = Counter[str](filter(None, map(departure_of, self.sections.values())))
        return remembered + Counter(self.totals.forgotten_departures)

    def has_story(self, key: str) -> bool:
        """Return whether this task has a story, in which case its end must be recorded."""
        return key in self.troubled or key in self.failed

    def capacity(self, now: float) -> float:
        """Return the thread-seconds that all sections have offered."""
        remembered = sum(section.capacity(now) for section in self.sections.values())
        return remembered + self.totals.forgotten_capacity

    def apply(self, event: Event) -> None:
        """Take in one event. Kinds and fields that a later release added are ignored."""
        self.pool.started_at = self.pool.started_at or event["t"]
        self.pool.updated_at = max(self.pool.updated_at, event["t"])
        if handler := _HANDLERS.get(event["kind"]):
            handler(self, event)

    def count_damaged_record(self) -> None:
        self.totals.damaged_records += 1

    def _pool_started(self, event: Event) -> None:
        if "seen_at" in event:
            self._coordinator_changed(event)
        _update(self.pool, event, "pool", "address", "host", "pid", "dashboard", "resume")
        _update(self.pool, event, "allocation", "cores", "allocated_at", "campaign", "job")

    def _coordinator_changed(self, event: Event) -> None:
        last = self.pool
        totals = self.totals
        now = event["t"]
        seen_at = min(now, last.ended_at or event["seen_at"])
        places = last.host, last.job, event["host"], event.get("job")
        takeovers = [*last.takeovers, TakeoverRecord(now, seen_at, event["why"], *places)]
        self.pool = PoolRecord(
            started_at=last.started_at,
            updated_at=last.updated_at,
            takeovers=takeovers[-MAX_TAKEOVERS:],
            takeover_count=last.takeover_count + 1,
        )
        counts = totals.tasks | totals.kept
        totals.counted_earlier = {name: counts.get(name, 0) for name in _CUMULATIVE}
        totals.billed_earlier = event["billed"]
        totals.forgotten_allocated = 0.0
        for section in self.sections.values():
            if not section.ended_at:  # It offers nothing until it is back.
                section.thread_seconds = section.capacity(seen_at)
                section.changed_at = seen_at
                section.workers = 0
                section.threads = 0
        self.jobs = {ticket: job for ticket, job in self.jobs.items() if job.ended_at or job.joined}
        self.fleet = None

    def _takeover(self, event: Event) -> None:
        for record in self.pool.takeovers[-1:]:
            _update(record, event, "resumed_at", "ran_on", "results", "interrupted", "lost")

    def _pool_ended(self, event: Event) -> None:
        self.pool.ended_at = event["t"]
        self.pool.reason = event.get("reason")

    def _note(self, event: Event) -> None:
        note = {"t": event["t"], "level": event["level"], "text": event["text"]}
        self.notes.append({**note, "stall": True} if event.get("stall") else note)
        del self.notes[:-MAX_NOTES]

    def _totals(self, event: Event) -> None:
        earlier = self.totals.counted_earlier
        for totals, name in ((self.totals.tasks, "tasks"), (self.totals.kept, "kept")):
            totals.update({k: n + earlier.get(k, 0) for k, n in (event.get(name) or {}).items()})

    def _fleet(self, event: Event) -> None:
        self.fleet = {name: event.get(name) for name in ("minimum", "maximum", "wanted", "paused")}
        self.fleet["scripts"] = event.get("scripts", [])

    def _section(self, event: Event) -> None:
        now = event["t"]
        section = self.sections.get(event["section"])
        if section is None:
            section = SectionRecord(event["section"], event["name"], joined_at=now)
            self.sections[section.id] = section
            self.totals.sections_joined += 1
            if job := self.jobs.get(event.get("ticket") or ""):
                job.joined = True
        section.thread_seconds = section.capacity(now)
        section.changed_at = now
        _change_state(section, event)
        _note_preemption(section, event)
        _update(section, event, "job", "ticket", "log", "size", "workers", "threads", "ends_at")
        _update(section, event, "allocation", "cores", "allocated_at", "cores_per_thread")
        section.hosts = event.get("hosts", [])[:MAX_HOSTS] or section.hosts
        section.peak_workers = max(section.peak_workers, section.workers)
        section.peak_threads = max(section.peak_threads, section.threads)
        if section.state in ENDED:
            section.workers = 0
            section.threads = 0
            self._forget_sections()

    def _forget_sections(self) -> None:
        for section_id in _overflow(self.sections):
            section = self.sections.pop(section_id)
            self.timeline.lanes.pop(section_id, None)
            self.totals.forgotten_capacity += section.thread_seconds
            self._settle_allocation(section)
            _increment(self.totals.forgotten_sections, section.state)
            if departure := departure_of(section):
                _increment(self.totals.forgotten_departures, departure.value)

    def _settle_allocation(self, section: SectionRecord) -> None:
        """Add up the cost of a forgotten section's allocation, unless others still share it."""
        others = {self.pool.allocation, *(other.allocation for other in self.sections.values())}
        is_own = section.ended_at and section.ended_at >= self.pool.run_began_at
        if (
            section.allocated_at
            and section.ended_at
            and is_own
            and section.allocation not in others
        ):
            seconds = section.ended_at - section.allocated_at
            self.totals.forgotten_allocated += section.cores * seconds

    def _job(self, event: Event) -> None:
        job = self.jobs.setdefault(event["ticket"], JobRecord(event["ticket"], event["t"]))
        if event["state"] == "pending" and job.state != "pending":  # It was requeued.
            job.joined = False
            job.submitted_at = event["t"]
        job.joined |= event["state"] in ("active", "draining")
        _change_state(job, event)
        _update(job, event, "job", "log", "script")
        if job.state in ENDED:
            for ticket in _overflow(self.jobs):
                del self.jobs[ticket]

    def _work(self, event: Event) -> None:
        for section, tasks in self._spend_work(event, "useful", event["sections"]):
            section.tasks_done += tasks
        for section, tasks in self._spend_work(event, "repeated", event.get("repeated") or {}):
            section.tasks_repeated += tasks

    def _spend_work(
        self, event: Event, kind: str, work: dict[str, tuple[int, float]]
    ) -> list[tuple[SectionRecord, int]]:
        """Count finished work. Return each remembered section with its number of tasks."""
        counts = []
        for section_id, (tasks, seconds) in work.items():
            # Work is reported when a task ends, and a long one began before this interval.
            # This is the width of the widest task.
            threads = event.get("threads", {}).get(section_id, 1)
            span = max(event["t"] - event["since"], seconds / max(tasks * threads, 1))
            if section := self._spend(section_id, kind, seconds, span, event["t"]):
                counts.append((section, tasks))
        return counts

    def _attempt(self, event: Event) -> None:
        saved = self._count_attempt(event, 1)
        story = self._take_story(event["key"], "unfinished")
        story.attempts += 1
        self._add_step(story, {**event, "saved": saved} if "saved" in event else event)

    def _attempt_went_on(self, event: Event) -> None:
        """Take back an interruption, because the attempt's job was only suspended."""
        if (story := self.troubled.take(event["key"])) is None:
            return
        cut_short = [step for step in story.steps if step.get("verdict") in CHURN]
        for step in [step for step in cut_short if _rank_of(step) == _rank_of(event)][-1:]:
            self._count_attempt(step, -1)
            story.steps.remove(step)
            story.attempts -= 1
        if story.steps:
            self._put(story)

    def _count_attempt(self, event: Event, times: int) -> float:
        """Count an attempt, or uncount it if `times` is -1. Return its checkpointed seconds."""
        churn = event["verdict"] in CHURN
        seconds = event["seconds"]
        _increment(self.totals.attempts, event["verdict"], times)
        # The checkpoint and the attempt are timed apart, so the two may disagree.
        saved: float = max(0.0, min(event.get("saved") or 0.0, seconds))
        kind = "lost" if churn else "failed"
        rest = seconds - saved
        threads = event.get("threads", 1) * times
        if saved:
            self._spend(event["section"], "useful", saved * threads, saved, event["t"], rest)
        if section := self._spend(event["section"], kind, rest * threads, rest, event["t"]):
            section.interrupted += churn * times
        return saved

    def _spend(
        self,
        section_id: str,
        kind: str,
        seconds: float,
        span: float,
        now: float,
        earlier: float = 0,
    ) -> SectionRecord | None:
        """Count `seconds` of compute, in a `span` that ended `earlier` seconds before now."""
        section = self.sections.get(section_id)
        for compute in (self.compute, section.compute) if section else (self.compute,):
            setattr(compute, kind, max(0.0, getattr(compute, kind) + seconds))
        if section:
            end = min(now, section.ended_at or now) - earlier
            origin = self.pool.started_at
            start = max(end - span, section.joined_at)
            self.timeline.spread(section_id, kind, start - origin, end - origin, seconds)
        return section

    def _moved(self, event: Event) -> None:
        self._add_step(self._take_story(event["key"], "unfinished"), event)

    def _task_finished(self, event: Event) -> None:
        self._add_step(self._take_story(event["key"], "finished"), event)

    def _task_failed(self, event: Event) -> None:
        story = self._take_story(event["key"], "failed")
        _update(story, event, "call", "error", "text")
        self._add_step(story, {name: event.get(name) for name in ("t", "kind", "error")})

    def _task_cancelled(self, event: Event) -> None:
        self._spend(event["section"], "failed", event["seconds"], event["seconds"], event["t"])
        story = self._take_story(event["key"], "cancelled")
        story.call = event["call"]
        self._add_step(story, {name: value for name, value in event.items() if name != "call"})

    def _take_story(self, key: str, outcome: str) -> StoryRecord:
        story = self.failed.take(key) or self.troubled.take(key) or StoryRecord(key)
        story.outcome = outcome
        # A failed task can be retried.
        story.error = None
        story.text = None
        return story

    def _add_step(self, story: StoryRecord, event: Event) -> None:
        story.add({name: value for name, value in event.items() if name != "key"})
        self._put(story)

    def _put(self, story: StoryRecord) -> None:
        stories = self.failed if story.outcome == "failed" else self.troubled
        self.totals.forgotten_stories += stories.put(story)

    def to_dict(self) -> dict[str, Any]:
        """Return a snapshot as plain data for JSON or msgpack. Later events do not change it."""
        snapshot = _StoredHistory(
            self.pool,
            self.totals,
            self.compute,
            self.timeline,
            list(self.sections.values()),
            list(self.jobs.values()),
            self.fleet,
            self.notes,
            self.stories,
        )
        data: dict[str, Any] = msgspec.to_builtins(snapshot)
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> History:
        """Restore a snapshot. Fields that a later release added are ignored."""
        snapshot = msgspec.convert(data, _StoredHistory)
        history = cls()
        history.pool = snapshot.pool
        history.totals = snapshot.totals
        history.compute = snapshot.compute
        history.timeline = snapshot.timeline
        history.sections = {section.id: section for section in snapshot.sections}
        for section in snapshot.sections:
            for step in section.steps:  # Only a snapshot of an earlier release needs this.
                _note_preemption(section, step)
        history.jobs = {job.ticket: job for job in snapshot.jobs}
        history.fleet = snapshot.fleet
        history.notes = snapshot.notes
        for story in snapshot.stories:
            history._put(story)
        return history


_HANDLERS: dict[str, Callable[[History, Event], None]] = {
    "pool-started": History._pool_started,
    "takeover": History._takeover,
    "pool-ended": History._pool_ended,
    "note": History._note,
    "totals": History._totals,
    "fleet": History._fleet,
    "section": History._section,
    "job": History._job,
    "work": History._work,
    "attempt": History._attempt,
    "attempt-went-on": History._attempt_went_on,
    "moved": History._moved,
    "task-finished": History._task_finished,
    "task-failed": History._task_failed,
    "task-cancelled": History._task_cancelled,
}


def _change_state(record: SectionRecord | JobRecord, event: Event) -> None:
    state = event["state"]
    reason = event.get("reason")
    if not record.steps or (state, reason) != (record.state, record.reason):
        append_step(record.steps, {"t": event["t"], "state": state, "reason": reason})
    record.state = state
    record.reason = reason
    record.ended_at = (record.ended_at or event["t"]) if state in ENDED else None


def _note_preemption(section: SectionRecord, event: Event) -> None:
    """Record whether a section that begins to leave was preempted.

    The first reason counts, because the fleet also cancels the job of a section that it let go.
    """
    if section.preempted is not None or event["state"] not in _LEAVING:
        return
    if "preempted" in event:
        section.preempted = event["preempted"]
    else:  # Earlier releases stored only the words.
        section.preempted = is_preemption(event.get("reason") or "")


def _overflow(records: dict[str, SectionRecord] | dict[str, JobRecord]) -> list[str]:
    """Return the names of the ended records that are over the limit, oldest first."""
    if len(records) <= MAX_ENDED:
        return []
    ended = sorted((record.ended_at, name) for name, record in records.items() if record.ended_at)
    return [name for _, name in ended[:-MAX_ENDED]]


def _increment(counts: dict[str, int], name: str, by: int = 1) -> None:
    counts[name] = counts.get(name, 0) + by


def _rank_of(event: Event) -> tuple[str, int | None]:
    """Identify an attempt's rank, less the number that its section gets when it comes back."""
    return event["section"].partition("#")[0], event.get("rank")


def _update(record: object, event: Event, *names: str) -> None:
    """Copy these fields of the event to the record, except those that are missing or None."""
    for name in names:
        if event.get(name) is not None:
            setattr(record, name, event[name])
