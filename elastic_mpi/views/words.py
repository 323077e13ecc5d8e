"""Makes the phrases that the terminal and the HTML report share."""

from __future__ import annotations

import time

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.text import counted, one_line
from elastic_mpi.views.model import CoreHours, Overview, Pool, Step, Story, Takeover

_VERDICTS = {
    "raised": "raised",
    "crashed": "crashed its worker",
    "bystander": "was one of several tasks on a worker that crashed",
    "cancelled": "was cancelled",
    "lost": "was lost with its section",
}
_COSTS = {
    "raised": "costs one of its retries",
    "crashed": "costs one of allowed-failures",
    "bystander": "free, and it runs alone next",
    "cancelled": "free",
    "lost": "costs no retry, but counts towards --max-losses",
}


def date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def percent(share: float | None) -> str:
    """Format a share. Only the whole is 100%, so that rounding never hides a loss."""
    if share is None:
        return "-"
    return "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def compute_time(seconds: float) -> str:
    """Format compute time. A large amount stays in hours, the unit of allocations."""
    return format_duration(seconds) if seconds < 86400 else f"{seconds / 3600:,.0f}h"


def hours(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}" if amount >= 0.0001 else "0"


def bill_in_words(bill: CoreHours) -> str:
    runs = f", over {bill.runs:,} runs" if bill.runs > 1 else ""
    failed = f", {hours(bill.failed)} in failed attempts" if hours(bill.failed) != "0" else ""
    return (
        f"{hours(bill.allocated)} core-hours allocated, {hours(bill.used)} used, "
        f"{hours(bill.lost)} lost{failed}{runs}"
    )


def rate_in_words(rate: float) -> str:
    units = ("a second", 1), ("a minute", 60), ("an hour", 3600)
    unit, seconds = next((each for each in units if rate * each[1] >= 1), units[-1])
    amount = rate * seconds
    return f"{amount:,.0f} tasks {unit}" if amount >= 10 else f"{amount:.1f} tasks {unit}"


def pool_in_words(pool: Pool) -> str:
    """Make the phrase that follows the pool's state in a headline."""
    age = format_duration(pool.as_of - pool.started_at)
    if pool.state == "running":
        return f"for {age} on {pool.host}"
    if pool.state == "ended":
        return f"at {date(pool.as_of)} after {age}" + (f": {pool.reason}" if pool.reason else "")
    return f"on {pool.host}, last heard of at {date(pool.as_of)} after {age}"


def takeover_in_words(takeover: Takeover) -> str:
    def place(host: str | None, job: str | None) -> str:
        return f"{host} (job {job})" if job else str(host)

    ran_on = counted(takeover.tasks_carried, "task")
    cost = "no compute lost"
    if takeover.tasks_interrupted:
        attempts = counted(takeover.tasks_interrupted, "interrupted attempt")
        cost = f"{compute_time(takeover.lost)} of compute lost in {attempts}"
    return (
        f"from {place(takeover.from_host, takeover.from_job)} to "
        f"{place(takeover.host, takeover.job)}, as {one_line(takeover.reason)}: paused for "
        f"{format_duration(takeover.pause)}, {ran_on} ran on, {cost}"
    )


def step_in_words(step: Step) -> str:
    """Say what the task did in this step, in a phrase that follows its key."""
    after = "" if step.seconds is None else f" after {format_duration(step.seconds)}"
    cause = f": {one_line(step.cause)}" if step.cause else ""
    if step.event == "attempt":
        return f"{_VERDICTS.get(step.verdict or '', step.verdict)}{after}{cause}"
    if step.event == "moved":
        target = f" to {step.section}" if step.section else ""
        return f"was moved from {step.source}{target}{cause}"
    if step.event == "cancelled":
        return f"was ended by 'elastic-mpi cancel'{after}"
    return f"{step.event}{after}{cause}"


def saved_in_words(step: Step) -> str | None:
    if not step.saved or step.seconds is None:
        return None
    rest = format_duration(step.seconds - step.saved)
    return f"a checkpoint saved the first {format_duration(step.saved)}, so only {rest} was wasted"


def cost_in_words(step: Step) -> str | None:
    return _COSTS.get(step.verdict or "")


def place_in_words(step: Step) -> str:
    parts = {"section": step.section, "rank": step.rank, "host": step.host, "job": step.job}
    return ", ".join(f"{name} {value}" for name, value in parts.items() if value is not None)


def failure_in_words(story: Story) -> str:
    """Give the task's error, with the cause of its last attempt if that says more."""
    error = story.error or "failed"
    causes = [step.cause for step in story.steps if step.event == "attempt" and step.cause]
    return one_line(f"{error}: {causes[-1]}" if causes and causes[-1] not in error else error)


def gaps_in_words(overview: Overview) -> list[str]:
    """Say what is missing from the history."""
    omitted = overview.omitted
    gaps = []
    if omitted.sections:
        gaps.append(f"The oldest {counted(omitted.sections, 'section')}: in the totals only.")
    if omitted.stories:
        gaps.append(f"The stories of {counted(omitted.stories, 'older task')} were dropped.")
    if omitted.damaged_records:
        gaps.append(f"Skipped {counted(omitted.damaged_records, 'damaged journal record')}.")
    return gaps
