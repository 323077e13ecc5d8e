"""Converts the internal history, which may change between releases, to the stable public form."""

from __future__ import annotations

from collections import Counter
from itertools import starmap

import msgspec

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.failures.diagnosis import task_frames
from elastic_mpi.core.history import records
from elastic_mpi.core.history.bill import Bill, campaign_bill
from elastic_mpi.core.history.fold import History
from elastic_mpi.core.progress.present import Present
from elastic_mpi.views import model
from elastic_mpi.views.source import Reading, find_bill, find_history


def find_overview(settings: Settings, previous: int, *, all_runs: bool) -> model.Overview:
    reading = find_history(settings, previous)
    return overview_of(reading, find_bill(settings, reading) if all_runs else None)


def overview_of(reading: Reading, bill: Bill | None = None) -> model.Overview:
    """Build the overview. Without a `bill`, its core-hours are those of its own campaign."""
    history = reading.history
    now = reading.as_of
    totals = history.totals
    sections = [_section(history, record, now) for record in history.sections.values()]
    sections += [_job(job, now) for job in history.jobs.values() if not job.joined]
    counts = Counter(section.state for section in sections) + Counter(totals.forgotten_sections)
    return model.Overview(
        pool=_pool(reading, now),
        sections=sections,
        section_counts={state: counts[state] for state in model.STATES},
        tasks=_tasks(history, reading.present or Present()),
        kept=msgspec.convert(totals.kept, model.Kept),
        compute=_compute(history.compute, history.capacity(now)),
        core_hours=_core_hours(bill or campaign_bill(history, now)),
        stalls=reading.present.stalls if reading.present else None,
        fleet=msgspec.convert(history.fleet, model.Fleet) if history.fleet else None,
        notes=[model.Note(n["t"], n["level"], n["text"], "stall" in n) for n in history.notes],
        omitted=model.Omitted(
            sum(totals.forgotten_sections.values()),
            totals.forgotten_stories,
            totals.damaged_records,
        ),
        stories=sorted(map(_story, history.stories), key=lambda story: story.steps[-1].at),
        takeovers=[_takeover(record) for record in history.pool.takeovers],
        bans=list(starmap(model.Ban, reading.present.bans.items())) if reading.present else None,
    )


def _takeover(record: records.TakeoverRecord) -> model.Takeover:
    return model.Takeover(
        at=record.at,
        reason=record.reason,
        from_host=record.from_host,
        from_job=record.from_job,
        host=record.host,
        job=record.job,
        pause=(record.resumed_at or record.at) - record.seen_at,
        tasks_carried=record.ran_on,
        results_carried=record.results,
        tasks_interrupted=record.interrupted,
        lost=record.lost,
    )


def _tasks(history: History, present: Present) -> model.Tasks:
    tasks = msgspec.convert(history.totals.tasks, model.Tasks)
    tasks.interrupted = history.interrupted
    tasks.cancelled = present.cancelled
    tasks.oldest = present.oldest
    tasks.rate = present.rate
    tasks.time_left = present.time_left
    return tasks


def _core_hours(bill: Bill) -> model.CoreHours:
    seconds = bill.allocated, bill.used, bill.lost, bill.failed
    return model.CoreHours(bill.runs, *(amount / 3600 for amount in seconds))


def _pool(reading: Reading, now: float) -> model.Pool:
    pool = reading.history.pool
    return model.Pool(
        state=reading.state,
        reason=pool.reason,
        id=pool.pool,
        address=pool.address,
        host=pool.host,
        pid=pool.pid,
        dashboard=pool.dashboard,
        started_at=pool.started_at,
        ended_at=pool.ended_at,
        as_of=now,
        journal=str(reading.journal) if reading.journal else None,
        job=pool.job,
        standbys=reading.present.standbys if reading.present else None,
        coordinators=pool.takeover_count + 1,
    )


def _section(history: History, record: records.SectionRecord, now: float) -> model.Section:
    changes = record.steps
    submitted_at = None
    job = history.jobs.get(record.ticket or "")
    # A job that was submitted after the section joined has been requeued since.
    if job and job.submitted_at <= record.joined_at:
        submitted_at = job.submitted_at
        queued = [step for step in job.steps if submitted_at <= step["t"] < record.joined_at]
        changes = [step for step in queued if step["state"] == "pending"] + changes
    return model.Section(
        name=record.name,
        state=record.state,
        id=record.id,
        reason=record.reason,
        job=record.job,
        script=job.script if job else None,
        log=record.log or (job.log if job else None),
        age=(record.ended_at or now) - record.joined_at,
        submitted_at=submitted_at,
        joined_at=record.joined_at,
        ended_at=record.ended_at,
        time_left=max(0.0, record.ends_at - now)
        if record.ends_at and not record.ended_at
        else None,
        hosts=record.hosts,
        ranks=record.size,
        workers=record.workers,
        threads=record.threads,
        peak_workers=record.peak_workers,
        peak_threads=record.peak_threads,
        tasks_done=record.tasks_done,
        tasks_repeated=record.tasks_repeated,
        tasks_interrupted=record.interrupted,
        compute=_compute(record.compute, record.capacity(now)),
        changes=_changes(changes),
        usage=_usage(history, record.id),
    )


def _job(job: records.JobRecord, now: float) -> model.Section:
    """Present a job of the fleet that has not joined as a section."""
    return model.Section(
        name=f"job {job.job}" if job.job else job.ticket,
        state=job.state,
        id=job.ticket,
        reason=job.reason,
        job=job.job,
        log=job.log,
        age=(job.ended_at or now) - job.submitted_at,
        submitted_at=job.submitted_at,
        ended_at=job.ended_at,
        changes=_changes(job.steps),
        script=job.script,
    )


def _changes(steps: list[records.Event]) -> list[model.Change]:
    return [model.Change(step["t"], step["state"], step["reason"]) for step in steps]


def _compute(spent: records.ComputeRecord, capacity: float) -> model.Compute:
    idle = max(0.0, capacity - spent.total)
    return model.Compute(**msgspec.structs.asdict(spent), idle=idle, goodput=spent.goodput)


def _usage(history: History, section: str) -> model.Usage | None:
    lane = history.timeline.lanes.get(section)
    if not lane:
        return None
    first = min(series.first for series in lane.values())
    end = max(series.first + len(series.values) for series in lane.values())

    def aligned(kind: str) -> list[float]:
        series = lane.get(kind)
        if series is None:
            return [0.0] * (end - first)
        after = end - series.first - len(series.values)
        return [0.0] * (series.first - first) + series.values + [0.0] * after

    step = history.timeline.width
    start_at = history.pool.started_at + first * step
    return model.Usage(start_at, step, **{kind: aligned(kind) for kind in model.KINDS})


def _story(story: records.StoryRecord) -> model.Story:
    return model.Story(
        key=story.key,
        outcome=story.outcome,
        call=story.call,
        error=story.error,
        message=story.text,
        attempts=story.attempts,
        omitted_steps=story.omitted,
        steps=[_step(step) for step in story.steps],
    )


def _step(event: records.Event) -> model.Step:
    given = {name: value for name, value in event.items() if value != ""}
    given |= {"at": event["t"], "event": event["kind"].removeprefix("task-")}
    step = msgspec.convert(given, model.Step)
    step.section = step.section or event.get("target")
    step.cause = step.cause or event.get("why") or event.get("error")
    step.stack = step.stack and task_frames(step.stack)
    return step
