"""The records that the history keeps of a pool, its sections, jobs and tasks.

Times are seconds since the epoch. The field names are part of the journal's format: give a new
field a default, and rename none.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

Event = dict[str, Any]

MAX_STEPS = 24
STEPS_WITH_EVIDENCE = 4


class TakeoverRecord(Struct):
    """One change of coordinator."""

    at: float
    seen_at: float  # This is the last sign of life of the previous coordinator.
    reason: str
    from_host: str | None
    from_job: str | None
    host: str | None
    job: str | None
    resumed_at: float | None = None  # This is when tasks were handed out again.
    ran_on: int = 0  # This many attempts ran on through the change.
    results: int = 0
    interrupted: int = 0
    lost: float = 0.0


class PoolRecord(Struct):
    """The facts of the latest coordinator. `started_at` and the takeovers are the campaign's."""

    pool: str | None = None
    address: str | None = None
    host: str | None = None
    pid: int | None = None
    dashboard: str | None = None
    resume: bool = False
    started_at: float = 0.0
    updated_at: float = 0.0
    ended_at: float | None = None
    reason: str | None = None
    allocation: str | None = None  # This is the coordinator's own, if it runs in a batch job.
    cores: int = 0
    allocated_at: float | None = None
    campaign: str | None = None
    job: str | None = None
    takeovers: list[TakeoverRecord] = []  # Only the latest ones are kept.
    takeover_count: int = 0

    @property
    def run_began_at(self) -> float:
        return self.takeovers[-1].at if self.takeovers else self.started_at


class Totals(Struct):
    """The counts of a campaign. They include what the history has forgotten in detail."""

    tasks: dict[str, int] = {}  # The keys are waiting, running, finished, repeated and failed.
    kept: dict[str, int] = {}  # The keys are results, bytes, limit, mirrored and reused.
    attempts: dict[str, int] = {}  # This counts those that gave no result, by verdict.
    sections_joined: int = 0
    forgotten_sections: dict[str, int] = {}  # The key is the section's state.
    forgotten_departures: dict[str, int] = {}  # The key is a `Departure`.
    forgotten_stories: int = 0
    forgotten_capacity: float = 0.0
    forgotten_allocated: float = 0.0  # This is in core-seconds.
    damaged_records: int = 0
    # These two cover the campaign's earlier coordinators, as each one's events count from zero.
    counted_earlier: dict[str, int] = {}
    billed_earlier: dict[str, Any] = {}  # This is a `Bill` as plain data.


class ComputeRecord(Struct):
    """The seconds spent in tasks, by what came of them."""

    useful: float = 0.0  # The attempt gave a result, or a checkpoint saved it.
    lost: float = 0.0  # The section was cancelled or lost.
    failed: float = 0.0  # The task raised, or its worker crashed.
    repeated: float = 0.0  # The task had finished before, and its result was lost.

    @property
    def total(self) -> float:
        return self.useful + self.repeated + self.lost + self.failed

    @property
    def goodput(self) -> float | None:
        """Return the share that was useful, or None before any task has ended."""
        return self.useful / self.total if self.total else None


class SectionRecord(Struct):
    """One stay of a section in the pool."""

    id: str
    name: str
    joined_at: float
    state: str = "starting"
    reason: str | None = None
    job: str | None = None
    ticket: str | None = None
    log: str | None = None
    size: int = 0
    workers: int = 0
    threads: int = 0
    hosts: list[str] = []
    ends_at: float | None = None
    ended_at: float | None = None
    peak_workers: int = 0
    peak_threads: int = 0
    changed_at: float = 0.0
    thread_seconds: float = 0.0  # This counts up to `changed_at`.
    tasks_done: int = 0
    tasks_repeated: int = 0
    interrupted: int = 0
    compute: ComputeRecord = field(default_factory=ComputeRecord)
    steps: list[Event] = []  # These are its changes of state.
    allocation: str | None = None
    cores: int = 0
    allocated_at: float | None = None
    cores_per_thread: float = 1.0
    preempted: bool | None = None  # This is None until it begins to leave.

    def capacity(self, now: float) -> float:
        """Return the thread-seconds that the section has offered."""
        return self.thread_seconds + self.threads * max(0.0, now - self.changed_at)


class JobRecord(Struct):
    """One submission by the fleet."""

    ticket: str
    submitted_at: float
    job: str | None = None
    state: str = "pending"
    reason: str | None = None
    log: str | None = None
    ended_at: float | None = None
    joined: bool = False  # A section's record stands for it.
    steps: list[Event] = []
    script: str | None = None


class StoryRecord(Struct):
    """The events of a task that did not simply run once and finish."""

    key: str
    outcome: str = "unfinished"  # The others are "finished", "failed" and "cancelled".
    call: str | None = None
    error: str | None = None
    text: str | None = None
    attempts: int = 0
    omitted: int = 0  # This many steps after the first were dropped.
    steps: list[Event] = []

    def add(self, step: Event) -> None:
        self.omitted += append_step(self.steps, step)
        # Stacks and stderr are most of a story's size, and repeat from one crash to the next.
        rich = [i for i, old in enumerate(self.steps) if old.get("stack") or old.get("stderr")]
        for i in rich[:-STEPS_WITH_EVIDENCE]:
            self.steps[i] = {**self.steps[i], "stack": "", "stderr": ""}

    @property
    def weight(self) -> int:
        """Return the approximate number of bytes that the story takes in the journal."""
        texts = [self.key, self.call, self.error, self.text]
        texts += [value for step in self.steps for value in step.values()]
        size = sum(len(ascii(text)) for text in texts if isinstance(text, str))
        return size + 160 * (1 + len(self.steps))


def append_step(steps: list[Event], step: Event) -> bool:
    """Append a step, keeping the first and the newest. Return whether one was dropped."""
    steps.append(step)
    if len(steps) <= MAX_STEPS:
        return False
    del steps[1]
    return True


class Stories:
    """Holds stories up to a total size. The one that has been quiet for longest goes first."""

    def __init__(self, budget: int) -> None:
        self._room = budget
        self._stories: OrderedDict[str, tuple[StoryRecord, int]] = OrderedDict()

    def __iter__(self) -> Iterator[StoryRecord]:
        return (story for story, _ in self._stories.values())

    def __contains__(self, key: str) -> bool:
        return key in self._stories

    def take(self, key: str) -> StoryRecord | None:
        story, weight = self._stories.pop(key, (None, 0))
        self._room += weight
        return story

    def put(self, story: StoryRecord) -> int:
        """Add a story, and return how many were dropped to make room for it."""
        weight = story.weight
        self._stories[story.key] = story, weight
        self._room -= weight
        before = len(self._stories)
        while self._room < 0:
            self.take(next(iter(self._stories)))
        return before - len(self._stories)
