"""Defines the public form of a pool's history, from which every view is drawn.

These structs are the JSON of `status --json` and `read_history`, with `Overview` at the top. While
its `format` is 1, fields may be added, but none is renamed, removed or given another meaning. A
name that ends in `at` is a Unix time, a duration is in seconds, and what is not known is null.

`tasks --json` prints a `TaskList`, which `core/progress/present.py` explains.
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
    """The pool and its latest coordinator.

    Its `state` is running, ended, crashed, or unreachable from here. It lasts from `started_at`,
    when its first coordinator began, to `ended_at`, and `reason` says why it has ended. `id`,
    `address`, `host`, `pid`, `job` and `dashboard` are the coordinator's. The data describes the
    time `as_of`, and `journal` is the file that it came from, if no coordinator answered.
    `coordinators` counts all that the pool has had. Only a live one knows how many `standbys` are
    ready.
    """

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
    standbys: int | None = None
    coordinators: int = 1


class Takeover(Struct):
    """One change of coordinator, and what it has cost.

    `at` is its time and `reason` its cause. The coordinator moved from `from_host` and `from_job`
    to `host` and `job`. No task was handed out during the `pause`. `tasks_carried` counts the tasks
    that ran on, and `results_carried` the results that were taken over. `tasks_interrupted` counts
    those that ended with the old job or with their script, and `lost` is their thread-seconds.

    After a kill the totals can lack the last second. A coordinator that is killed before it has
    first written its journal is not counted.
    """

    at: float
    reason: str
    from_host: str | None
    from_job: str | None
    host: str | None
    job: str | None
    pause: float
    tasks_carried: int
    results_carried: int
    tasks_interrupted: int
    lost: float


class Compute(Struct):
    """The thread-seconds that were spent, by what came of them.

    - `useful`: in attempts that gave a task's first result, and in the others up to their last
      checkpoint.
    - `repeated`: in computing a lost result again.
    - `lost`: in attempts whose section was cancelled or lost.
    - `failed`: in attempts that raised, timed out, were cancelled or crashed their worker.
    - `idle`: by connected workers outside tasks. A running task counts as idle until it ends.

    `goodput` is useful / (useful + repeated + lost + failed).
    """

    useful: float = 0.0
    repeated: float = 0.0
    lost: float = 0.0
    failed: float = 0.0
    idle: float = 0.0
    goodput: float | None = None


class Change(Struct):
    """A section's change of state: its time `at`, the new `state`, and the `reason`."""

    at: float
    state: str
    reason: str | None


class Usage(Struct):
    """The thread-seconds that a section spent in consecutive intervals.

    The intervals last `step` seconds, from `start_at`. `useful`, `repeated`, `lost` and `failed`
    are as in `Compute`.
    """

    start_at: float
    step: float
    useful: list[float]
    repeated: list[float]
    lost: list[float]
    failed: list[float]


class Section(Struct):
    """One incarnation of a section, or a job of the fleet that has not become one.

    - `name` is its --name, or "job 4711" before it joins. `id` is unique, by "#2" and so on.
    - `state` is `pending` in the queue, `starting`, `active` or `draining`. It ends as `left` in
      good order, `cancelled` for a known cause, `lost` for none, or `failed` to start. `reason`
      says why it waits, drains or has ended.
    - `job` is its batch job, `log` that job's output, and `script` the fleet's job script that has
      started it. `hosts` lists up to 100.
    - `submitted_at`, `joined_at` and `ended_at` mark its life. `age` counts from its joining, or
      before that from its submission. `time_left` is until its job ends.
    - `ranks` counts those that run a worker. `workers` and `threads` count those that are connected
      now, and `peak_workers` and `peak_threads` the most that ever were.
    - `tasks_done`, `tasks_repeated`, `tasks_interrupted` and `compute` are its share of the totals.
    - `changes` has its states in order, and `usage` its compute over time. `status` omits both.
    """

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
    script: str | None = None


class Tasks(Struct):
    """The numbers of tasks.

    `waiting` and `running` are the present numbers, and `finished` and `failed` are totals.
    `repeated` counts completed runs of tasks that had finished before, which `finished` leaves out.
    `interrupted` counts attempts that churn has cut short.

    Only a live coordinator knows how many running tasks are `cancelled`, the `oldest` running task,
    the `rate` in tasks a second, and the `time_left`. That is estimated from finished tasks of the
    same name, and is null if too many have none.
    """

    waiting: int = 0
    running: int = 0
    finished: int = 0
    repeated: int = 0
    failed: int = 0
    interrupted: int = 0
    cancelled: int = 0
    oldest: TaskRow | None = None
    rate: float | None = None
    time_left: float | None = None


class CoreHours(Struct):
    """The cost of the pool. `runs` is the number of runs that it covers.

    `allocated` counts a Slurm job's cores once, from its start until its section has left. Before
    Slurm 23.02 it counts from the start of the ranks. Outside Slurm it counts a core for each
    thread, and one for the coordinator's rank. A job that never joined is left out.

    `used` is the useful time, `lost` the lost and repeated time, and `failed` the failed time. In
    these, a thread stands for its share of its rank's cores.
    """

    runs: int
    allocated: float
    used: float
    lost: float
    failed: float


class Kept(Struct):
    """The copies of results.

    `results` counts those on disk, `bytes` is their size, and `limit` is --keep-limit. `mirrored`
    counts those in another section's memory. `reused` counts those taken from an earlier run.
    """

    results: int = 0
    bytes: int = 0
    limit: int = 0
    mirrored: int = 0
    reused: int = 0


class Script(Struct):
    """One of the fleet's job scripts, by its `name` and `path`.

    It keeps from `minimum` to `maximum` sections, and `wanted` is the number now. `paused` is the
    reason why it has paused, or null.
    """

    name: str
    path: str
    minimum: int
    maximum: int
    wanted: int
    paused: str | None


class Fleet(Struct):
    """The jobs that the pool submits.

    `minimum`, `maximum`, `wanted` and `paused` are as in `Script`, for all the `scripts` together.
    """

    minimum: int | None
    maximum: int | None
    wanted: int | None
    paused: str | None
    scripts: list[Script] = []


class Ban(Struct):
    """A banned `host`, and the `time_left` of its ban."""

    host: str
    time_left: float


class Note(Struct):
    """A note or a warning from the coordinator.

    It has a time `at`, a `level` and a `text`. `stall` is true if it reports a stall.
    """

    at: float
    level: str
    text: str
    stall: bool


class Step(Struct):
    """One event in a task's story.

    `at` is its time, and `event` is attempt, moved, finished, failed or cancelled. `section`,
    `rank`, `host`, `job` and `log` say where, and `source` is the section that the task was moved
    from.

    `seconds` is the length of an attempt, and `saved` the part before its last checkpoint. Its
    `verdict` is raised, crashed, cancelled, lost, or bystander for one of several tasks in a worker
    that crashed. `cause`, `stack` and `stderr` are the evidence.
    """

    at: float
    event: str
    section: str | None = None
    source: str | None = None
    rank: int | None = None
    host: str | None = None
    job: str | None = None
    log: str | None = None
    seconds: float | None = None
    saved: float | None = None
    verdict: str | None = None
    cause: str | None = None
    stack: str | None = None
    stderr: str | None = None


class Story(Struct):
    """The history of a task that failed, or was interrupted, retried or moved.

    `key` is the task's key as text, and its `outcome` is finished, failed, cancelled or unfinished.
    A failed task has its `call`, its `error` in one line, and its diagnosis or traceback as the
    `message`. `attempts` counts those that gave no result. The `steps` are in order, with
    `omitted_steps` missing after the first.
    """

    key: str
    outcome: str
    call: str | None
    error: str | None
    message: str | None
    attempts: int
    omitted_steps: int
    steps: list[Step]


class Omitted(Struct):
    """The things that are no longer known in detail.

    `sections` and `stories` count those that were dropped for size, and `damaged_records` the lines
    of the journal that were skipped.
    """

    sections: int
    stories: int
    damaged_records: int


class Overview(Struct):
    """The whole history of a pool, over all coordinators from its start to its stop.

    - `pool`, `sections`, `tasks`, `kept`, `compute`, `core_hours`, `omitted` and `takeovers` have
      the structs above.
    - `section_counts` has the number of sections in each state.
    - `fleet` is null if the pool submits no jobs.
    - `notes` are the coordinator's latest.
    - `stalls` has the text of each stall that lasts, and `bans` the banned hosts. Both are null if
      no coordinator answered.
    - `stories` is left out by `status`.

    The history starts afresh after a stop. It also does if a coordinator without --standby starts
    more than --death-timeout after the last one ended.
    """

    pool: Pool
    sections: list[Section]
    section_counts: dict[str, int]
    tasks: Tasks
    kept: Kept
    compute: Compute
    core_hours: CoreHours
    stalls: list[str] | None
    fleet: Fleet | None
    notes: list[Note]
    omitted: Omitted
    stories: list[Story]
    takeovers: list[Takeover] = []
    bans: list[Ban] | None = None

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
