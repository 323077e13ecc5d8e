"""Defines the public form of a pool's history, from which every view is drawn.

These field names are those of `status --json` and `read_history`, and docs/observing.md lists
them: add fields, but rename and remove none. `*_at` is a time in seconds since the epoch.
"""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Struct, field

from elastic_mpi.core.progress.present import TaskRow

FORMAT = 1
_DIGITS = {"core_hours": 6, "rate": 6}

STATES = ("pending", "starting", "active", "draining", "left", "cancelled", "lost", "failed")
# These are the kinds of time in tasks. Each is a field of `Compute` and of `Usage`.
KINDS = ("useful", "repeated", "lost", "failed")


class Pool(Struct):
    state: str
    reason: str | None
    id: str | None
    address: str | None
    host: str | None
    pid: int | None
    dashboard: str | None
    started_at: float
    ended_at: float | None
    as_of: float
    journal: str | None
    job: str | None = None
    standbys: int | None = None  # Only a live coordinator knows this.
    coordinators: int = 1  # This counts all that the pool has had.


class Takeover(Struct):
    """One change of coordinator, and what it has cost."""

    at: float
    reason: str
    from_host: str | None
    from_job: str | None
    host: str | None
    job: str | None
    pause: float  # No task was handed out for this many seconds.
    tasks_carried: int
    results_carried: int
    tasks_interrupted: int
    lost: float  # This is in thread-seconds.


class Compute(Struct):
    """The thread-seconds that were spent, by what came of them."""

    useful: float = 0.0
    repeated: float = 0.0
    lost: float = 0.0
    failed: float = 0.0
    idle: float = 0.0
    goodput: float | None = None


class Change(Struct):
    """A section's change of state."""

    at: float
    state: str
    reason: str | None


class Usage(Struct):
    """The thread-seconds that a section spent in consecutive intervals of `step` seconds."""

    start_at: float
    step: float
    useful: list[float]
    repeated: list[float]
    lost: list[float]
    failed: list[float]


class Section(Struct):
    """One incarnation of a section, or a job of the fleet that has not become one."""

    name: str
    state: str
    id: str
    reason: str | None
    job: str | None
    log: str | None
    age: float
    submitted_at: float | None = None
    joined_at: float | None = None
    ended_at: float | None = None
    time_left: float | None = None
    hosts: list[str] = []
    ranks: int = 0
    workers: int = 0
    threads: int = 0
    peak_workers: int = 0
    peak_threads: int = 0
    tasks_done: int = 0
    tasks_repeated: int = 0
    tasks_interrupted: int = 0
    compute: Compute = field(default_factory=Compute)
    changes: list[Change] = []
    usage: Usage | None = None
    script: str | None = None  # This is the fleet's job script that started it.


class Tasks(Struct):
    waiting: int = 0
    running: int = 0
    finished: int = 0
    repeated: int = 0
    failed: int = 0
    interrupted: int = 0
    # Only a live coordinator knows these.
    cancelled: int = 0  # These are among the running ones.
    oldest: TaskRow | None = None
    rate: float | None = None
    time_left: float | None = None


class CoreHours(Struct):
    runs: int
    allocated: float
    used: float
    lost: float
    failed: float


class Kept(Struct):
    results: int = 0
    bytes: int = 0
    limit: int = 0
    mirrored: int = 0
    reused: int = 0


class Script(Struct):
    """One of the fleet's job scripts, and how many sections it should keep."""

    name: str
    path: str
    minimum: int
    maximum: int
    wanted: int
    paused: str | None


class Fleet(Struct):
    minimum: int | None
    maximum: int | None
    wanted: int | None
    paused: str | None
    scripts: list[Script] = []


class Ban(Struct):
    host: str
    time_left: float


class Note(Struct):
    """A note or a warning from the coordinator."""

    at: float
    level: str
    text: str
    stall: bool


class Step(Struct):
    """One event in a task's story."""

    at: float
    event: str  # This is "attempt", "moved", "finished", "failed" or "cancelled".
    section: str | None = None
    source: str | None = None  # The task was moved from this section.
    rank: int | None = None
    host: str | None = None
    job: str | None = None
    log: str | None = None
    seconds: float | None = None
    saved: float | None = None  # This many of those seconds came before its last checkpoint.
    verdict: str | None = None
    cause: str | None = None
    stack: str | None = None
    stderr: str | None = None


class Story(Struct):
    """The history of a task that had trouble."""

    key: str
    outcome: str
    call: str | None
    error: str | None
    message: str | None
    attempts: int
    omitted_steps: int
    steps: list[Step]


class Omitted(Struct):
    """The numbers of things that are no longer known in detail."""

    sections: int
    stories: int
    damaged_records: int


class Overview(Struct):
    """The whole history of one run of a pool."""

    pool: Pool
    sections: list[Section]
    section_counts: dict[str, int]
    tasks: Tasks
    kept: Kept
    compute: Compute
    core_hours: CoreHours
    stalls: list[str] | None  # This is None if the coordinator was not asked.
    fleet: Fleet | None
    notes: list[Note]
    omitted: Omitted
    stories: list[Story]
    takeovers: list[Takeover] = []
    bans: list[Ban] | None = None  # This is None if the coordinator was not asked.

    def to_data(self, *, details: bool = True) -> dict[str, Any]:
        """Convert to plain dicts and lists. `status` omits the `details`, which are most of it."""
        data = msgspec.to_builtins(self)
        if not details:
            del data["stories"]
            for section in data["sections"]:
                del section["changes"], section["usage"]
        return {"format": FORMAT, **_rounded(data, 3)}

    def sections_called(self, name: str) -> list[Section]:
        """Find the sections with this id, or all incarnations with this name or job."""
        return [each for each in self.sections if name in (each.id, each.name, each.job)]

    @property
    def failures(self) -> list[Story]:
        return [story for story in self.stories if story.outcome == "failed"]


def _rounded(value: Any, digits: int) -> Any:
    if isinstance(value, list):
        return [_rounded(item, digits) for item in value]
    if isinstance(value, dict):
        return {name: _rounded(item, _DIGITS.get(name, digits)) for name, item in value.items()}
    return round(value, digits) if isinstance(value, float) else value
