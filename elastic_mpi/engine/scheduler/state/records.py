"""The records of a task, of a worker, and of what joins the two.

Records compare by identity. Dask's `TaskState` compares by key, so a table keyed by it would take a
dropped task for a new one with the same key. Under each heading are the fields that one subject
writes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from dask.typing import Key
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from elastic_mpi.code.snapshot import Snapshot
from elastic_mpi.code.sources import Sources
from elastic_mpi.core.failover.submissions import ANY_GRAPH
from elastic_mpi.core.failures.blame import FREE, Fail, Steering
from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.sections import Rank
from elastic_mpi.core.pool.slots import Slot
from elastic_mpi.core.resume.origins import Dependencies, DependencyList, Origin
from elastic_mpi.engine import wire
from elastic_mpi.engine.scheduler.state.scripts import Match, ScriptRecord
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.results.copies import Copy

STOCK_WORKERS = "other workers"  # Workers without a rank are shown as a section of this name.


class Stage(Enum):
    """Where a task is."""

    RELEASED = auto()  # Nothing needs its result.
    BLOCKED = auto()  # It lacks inputs.
    HELD = auto()  # A `Hold` keeps it from running.
    QUEUED = auto()  # It waits for a worker, in Dask's queue or in a `Line`.
    SENT = auto()  # It is on a worker, and has not begun.
    RETRACTING = auto()  # Its worker has been asked to give it back.
    RUNNING = auto()
    RETURNED = auto()  # Its outcome has come, and is not believed yet.
    FINISHED = auto()
    FAILED = auto()
    FORGOTTEN = auto()


class Hold(Enum):
    """Why a task may not run."""

    LAST_ATTEMPT = auto()  # An earlier attempt with its key still runs.
    INPUTS = auto()  # Its last attempt may have changed its inputs, which are yet to be replaced.
    VERDICT = auto()  # It is not yet known whether it has killed its last worker.
    FAILING = auto()  # It has killed too many workers, and is about to fail.
    ITS_WORKER = auto()  # It still runs on a worker that has yet to reach this coordinator.
    ROLL_CALL = auto()  # It is new, and workers of the last coordinator may still run its key.
    REPLAY = auto()  # It was replayed, and workers have yet to say what they have of it.
    VALIDATION = auto()  # A copy from an earlier run may make it needless.


class Shortage(Enum):
    """What the tasks in a line wait for."""

    TURN = auto()  # This turn of the event loop has placed enough tasks.
    WORKER = auto()  # No running worker may have them.
    ROOM = auto()  # They need a free thread that is not reserved, or has enough time left.
    QUOTA = auto()  # All workers with their resources have enough such tasks.
    RANKS = auto()  # They need several free ranks together.


class Line(NamedTuple):
    """Names a line of tasks that wait for the same thing, and may run on the same workers."""

    shortage: Shortage
    kind: Hashable


class Withhold(Enum):
    """Why a worker gets no new task."""

    DRAINING = auto()  # Its section or its rank is leaving.
    SECTION_ON_HOLD = auto()  # The ranks of its section have yet to show that they live.
    ENDING_ATTEMPT = auto()  # It may have to be replaced to end an attempt.
    PAUSED = auto()  # It is being replaced, because it stays paused for lack of memory.
    OUTDATED = auto()  # It is being replaced, because it has imported an old version of a module.
    RESERVED = auto()  # Its rank is reserved for a wide task.


NO_HOLDS = frozenset[Hold]()
TO_BE_REPLACED = frozenset({Withhold.ENDING_ATTEMPT, Withhold.PAUSED, Withhold.OUTDATED})
LEAVING = TO_BE_REPLACED | {Withhold.DRAINING}
UNFINISHED = frozenset({"waiting", "queued", "no-worker", "processing"})  # These are Dask's states.
_STAGES = {
    "released": Stage.RELEASED,
    "waiting": Stage.BLOCKED,
    "queued": Stage.QUEUED,
    "no-worker": Stage.QUEUED,
    "memory": Stage.FINISHED,
    "erred": Stage.FAILED,
    "forgotten": Stage.FORGOTTEN,
}


@dataclass(eq=False, slots=True, weakref_slot=True)
class TaskRecord:
    """All that the pool knows of one task, beyond Dask's `ts`."""

    ts: TaskState
    key: Key

    # These are written by `state`.
    holds: frozenset[Hold] = NO_HOLDS
    assignment: Assignment | None = None
    abandoned: AbandonedAttempt | None = None  # This is an attempt of its own that still runs.
    graph_id: str | None = None
    former_graph_ids: list[frozenset[str]] | None = None  # It may have had any of these before.

    # These are written by `resume`.
    script: ScriptRecord | None = None
    was_asked_for: bool = False  # A script has wanted it, if only for a moment, or --cache does.
    origin: Origin | None = None  # It has one while its value is in memory or has a copy.
    parents: set[TaskRecord] | None = None  # These tasks have submitted it.
    child_dependencies: Dependencies = frozenset()  # The tasks that it has submitted have these.

    # These are written by `results`.
    finished_at: float | None = None  # This coordinator has last seen it finish then.
    took: float | None = None  # That attempt ran for so many seconds.
    copy: Copy | None = None
    match: Match | None = None  # It is set while the task passes through "released" to adopt it.
    checkpoint: Copy | None = None
    checkpoint_origin: Origin | None = None
    checksum: int | None = None
    checksum_copy: Copy | None = None  # It stores the checksum when no copy of the value does.
    was_fetched: bool = False  # A client has had its value, or one that was computed from it.
    has_varied: bool = False  # It has been computed again, and came out otherwise.
    used_by: tuple[TaskRecord, WorkerRecord] | None = None  # That task may have changed it there.
    tied_to: frozenset[WorkerRecord] = frozenset()  # Its value is of no use without all of these.
    local_path: bytes | None = None  # Its value names this path, which is local to a job.

    # These are written by `clients`.
    snapshot: Snapshot | None = None
    snapshot_error: ElasticMPIError | None = None  # No worker can run it with its snapshot.

    # These are written by `placement`.
    line: Line | None = None
    steering: Steering = FREE
    destination: WorkerRecord | None = None  # It is set while the task is being sent there.
    threads: int | None = None  # The last attempt of a wide task had so many in all.

    # These are written by `attempts`.
    last_worker: WorkerRecord | None = None  # Its last failed attempt was there.
    fatal_verdict: Fail | None = None
    saved_seconds: Mapping[Place, float] | None = None  # Its checkpoints hold so much work.
    was_interrupted: bool = False  # It has lost an attempt so that another task could be ended.
    scratch_folder: str | None = None

    # These are written by `failover`.
    orphan: Orphan | None = None  # It has claimed this attempt, and is to be sent to its worker.
    awaited_rank: Rank | None = None

    @property
    def stage(self) -> Stage:
        """Derive the stage from Dask's state and this record, so that they cannot disagree."""
        if self.assignment:
            return self.assignment.stage
        stage = _STAGES[self.ts.state]
        # A replayed task is released in Dask's eyes, although its client wants it.
        is_replayed = stage is Stage.RELEASED and Hold.REPLAY in self.holds
        return Stage.HELD if is_replayed or (stage is Stage.QUEUED and self.holds) else stage

    @property
    def is_unfinished(self) -> bool:
        return self.ts.state in UNFINISHED

    def fits(self, graph_id: str | None) -> bool:
        """Return whether a value or an attempt with its key and this graph id is its own."""
        if graph_id is None:
            return False
        if graph_id == self.graph_id:
            return True
        return any(graph_id in ids or ANY_GRAPH in ids for ids in self.former_graph_ids or ())

    def may_come_from(self, graph_ids: frozenset[str]) -> bool:
        return any(not graph_ids.isdisjoint(ids) for ids in self.former_graph_ids or ())


@dataclass(eq=False, slots=True)
class WorkerRecord:
    """All that the pool knows of one worker, beyond Dask's `ws`.

    A supervised worker is the pool's own, and has a rank and an identity. A guest is a stock worker
    that a rank's Nanny has started, and has only a rank. Any other stock worker has neither.
    """

    ws: WorkerState
    place: Place
    rank: Rank | None = None
    identity: wire.Identity | None = None

    # These are written by `state`.
    own_status: Status = Status.init  # The worker says this of itself, whatever Dask is told.
    withheld: frozenset[Withhold] = frozenset()
    has_left: bool = False
    abandoned: list[AbandonedAttempt] = field(default_factory=list)

    # These are written by `resume`.
    sources: Sources | None = None  # It has imported these modules.
    # These list its modules, less those in the key.
    source_lists: dict[tuple[str, ...], DependencyList] = field(default_factory=dict)

    # This is written by `results`.
    incoming_bytes: int = 0  # Mirrors of this size are on their way to it.

    # This is written by `clients`.
    client_ids: frozenset[str] = frozenset()  # Its tasks use these clients.

    # These are written by `placement`.
    is_tried: bool = False  # It has returned a task, or has been given some from another worker.
    refill_at: dict[Hashable, int] = field(default_factory=dict)  # Its quota of these is full.
    rank_group: RankGroup | None = None  # It leads this group.

    # These are written by `workers`.
    stuck_since: float | None = None  # It has been paused while work waited.
    outdated_for: tuple[TaskRecord, str] | None = None  # That task needs a newer such module.

    # These are written by `attempts`.
    last_begun: int | None = None  # This is a run id.
    kill_ordered_at: float = -math.inf
    last_raised: Key | None = None  # This task has raised here since the last success.
    is_suspect: bool = False  # Several tasks have raised here since then.

    # These are written by `failover`. The worker has brought them from the last coordinator.
    recovered_values: dict[Key, RecoveredValue] = field(default_factory=dict)
    orphans: dict[Key, Orphan] = field(default_factory=dict)

    @property
    def address(self) -> str:
        return self.ws.address

    @property
    def title(self) -> str:
        return f"worker {self.ws.name} on {self.place.host}"

    @property
    def supervisor(self) -> Rank | None:
        """Return the rank of a supervised worker that is still in the pool."""
        return self.rank if self.identity and not self.has_left else None

    @property
    def serial(self) -> int:
        """Return the number that tells a supervised worker from the others of its rank."""
        assert self.identity is not None
        return self.identity.serial

    @property
    def failure_domain(self) -> Hashable:
        """Return a value that is equal for workers that one cancellation takes together."""
        return self.rank.section if self.rank else self.ws.host

    @property
    def is_leaving(self) -> bool:
        return not LEAVING.isdisjoint(self.withheld)

    @property
    def is_reserved(self) -> bool:
        return bool(self.withheld) and Withhold.RESERVED in self.withheld

    @property
    def abandoned_threads(self) -> int:
        return sum(not each.has_seceded for each in self.abandoned) if self.abandoned else 0

    @property
    def is_filled_by_abandoned(self) -> bool:
        return self.abandoned_threads >= self.ws.nthreads

    @property
    def runs_an_orphan(self) -> bool:
        return any(not orphan.has_ended for orphan in self.orphans.values())

    def has_abandoned(self, key: Key) -> bool:
        return any(attempt.key == key for attempt in self.abandoned)

    def blocks(self, key: Key) -> bool:
        """Return whether that task could begin here only after an abandoned attempt has ended."""
        return bool(self.abandoned) and (self.is_filled_by_abandoned or self.has_abandoned(key))

    def has_brought(self, key: Key) -> bool:
        return key in self.recovered_values or key in self.orphans


@dataclass(eq=False, slots=True)
class Assignment:
    """A task that was sent to a worker. It becomes an attempt if the worker begins it."""

    task: TaskRecord
    worker: WorkerRecord
    run_id: int
    sent_at: float
    kind: Hashable  # Tasks of one kind may run on the same workers.

    # These are written by `state`.
    stage: Stage = Stage.SENT
    started_at: float | None = None
    is_settled: bool = False  # It ends as the task has chosen, or its worker has given it back.

    # This is written by `placement`.
    is_prefetched: bool = False  # Dask would have left the task in its queue.

    # These are written by `attempts`.
    sent_bytes: int = 0
    input_origin: Origin | None = None  # This covers the task and its inputs, but not its run.
    timeout_check_at: float = 0.0
    was_unseen: bool = False  # Its rank has been asked for it once, and did not see it.

    @property
    def is_current(self) -> bool:
        return self.task.assignment is self

    @property
    def has_seceded(self) -> bool:
        return self.task.ts in self.worker.ws.long_running


@dataclass(eq=False, slots=True)
class AbandonedAttempt:
    """An attempt that Dask has let go of, and that still holds its thread."""

    key: Key
    task: TaskRecord | None
    call: str | None
    worker: WorkerRecord
    run_id: int
    started_at: float
    timeout: float | None
    has_seceded: bool


@dataclass(eq=False, slots=True)
class RankGroup:
    """The ranks of one attempt of a wide task. The first rank's worker runs the task."""

    key: Key
    leader: WorkerRecord
    ranks: list[Rank]
    total_threads: int
    priority: tuple[float, ...] = ()
    slots: tuple[Slot, ...] = ()
    attempt_id: int | None = None  # It is set once the task is sent.
    absent: set[int] = field(default_factory=set)  # These ranks are yet to reach this coordinator.
    is_done: bool = False  # The outcome has come, and no longer depends on the ranks.


class RecoveredValue(NamedTuple):
    """A value that a worker has brought from the last coordinator."""

    graph_id: str | None
    nbytes: int
    user: Key | None = None  # This is the last task to have begun with it.


@dataclass(eq=False, slots=True)
class Orphan:
    """An attempt that the last coordinator has sent."""

    key: Key
    worker: WorkerRecord
    graph_id: str | None
    run_id: int
    started_at: float
    has_ended: bool
    claimed_by: TaskRecord | None = None  # That task may still be waiting for its inputs.
