"""The coordinator's records of sections and their ranks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import StrEnum

from elastic_mpi.core.pool.attempts import Place
from elastic_mpi.core.pool.messages import Barred, Barrier, Hello, Receipt, SectionSpec
from elastic_mpi.core.pool.reasons import Preemption


class Cause(StrEnum):
    """The reason why the batch system stopped a job. The values are words that follow "its job"."""

    PREEMPTED = "was preempted"
    REQUEUED = "was requeued"
    CANCELLED = "was cancelled"
    SUSPENDED = "was suspended"
    NODE_FAILURE = "lost a node"
    TIME_LIMIT = "reached its time limit"
    OUT_OF_MEMORY = "ran out of memory"

    @property
    def is_cancellation(self) -> bool:
        """Return whether no task can have brought it about."""
        return self is not Cause.OUT_OF_MEMORY

    @property
    def excuses_start(self) -> bool:
        """Return whether it says nothing against the job script, even if the job never joined."""
        return self not in (Cause.OUT_OF_MEMORY, Cause.TIME_LIMIT)

    @property
    def reason(self) -> str:
        """Return why the job's section ends, as a `Preemption` if it was one."""
        return _PREEMPTIONS.get(self, f"its job {self}")


_PREEMPTIONS = {
    Cause.PREEMPTED: Preemption.JOB_PREEMPTED,
    Cause.REQUEUED: Preemption.JOB_REQUEUED,
    Cause.CANCELLED: Preemption.JOB_CANCELLED,
    Cause.SUSPENDED: Preemption.JOB_SUSPENDED,
    Cause.NODE_FAILURE: Preemption.NODE_FAILURE,
}


class SectionState(StrEnum):
    """The stage of a section's life. `MOVES` lists the legal changes."""

    STARTING = "starting"  # A rank has joined, but no worker yet.
    ACTIVE = "active"
    DRAINING = "draining"
    LEFT = "left"  # It drained or was stopped, and said goodbye.
    CANCELLED = "cancelled"  # It was killed, and a signal or the batch system said why.
    LOST = "lost"  # It vanished or fell silent, unexplained.
    FAILED = "failed"  # Its workers could not start.


ENDED = frozenset(
    {SectionState.LEFT, SectionState.CANCELLED, SectionState.LOST, SectionState.FAILED}
)

MOVES: dict[SectionState, frozenset[SectionState]] = {
    SectionState.STARTING: ENDED | {SectionState.ACTIVE, SectionState.DRAINING},
    SectionState.ACTIVE: ENDED | {SectionState.DRAINING},
    SectionState.DRAINING: ENDED - {SectionState.LOST},
    # The batch system's explanation can come late.
    SectionState.LOST: frozenset({SectionState.CANCELLED}),
    SectionState.LEFT: frozenset(),
    SectionState.CANCELLED: frozenset(),
    SectionState.FAILED: frozenset(),
}


@dataclass(eq=False)
class PoolSection:
    """One stay in the pool of the ranks of an `mpirun`. Times are on the coordinator's clock."""

    id: str  # This is unique in the pool: the name, then "name#2" and so on.
    spec: SectionSpec
    joined_at: float
    name_is_taken: bool = False
    state: SectionState = SectionState.STARTING
    reason: str | None = None  # This says why it drains or has ended, and may be a `Preemption`.
    ranks: dict[str, Rank] = field(default_factory=dict)  # These are the live ones, by peer.
    hosts: set[str] = field(default_factory=set)
    ends_at: float | None = None
    ended_at: float | None = None
    idle_exit: float | None = None
    busy_at: float = 0.0  # This is when it last had a task.
    warned: bool = False  # Its end has an explanation that is no task's fault.
    worker_signalled_at: float | None = None  # A signal was then seen to reach beyond the ranks.
    disturbed_at: float = float("-inf")  # This is the time of the last death or signal in it.
    vanished_at: float | None = None  # This is when a rank last went without a goodbye.
    on_hold: bool = False  # It gets no tasks until its ranks have answered.
    failure: str | None = None
    allocated_at: float = 0.0  # This is when its batch job began, or else its launch.
    cores_per_thread: float = 1.0
    usual_suspension: float = 0.0
    last_stay: PoolSection | None = None  # This is the previous stay of the same ranks.

    @property
    def live(self) -> bool:
        return self.state not in ENDED

    @property
    def is_preempted(self) -> bool:
        """Return whether it drains or has ended because its job was taken from the pool."""
        return isinstance(self.reason, Preemption)

    @property
    def least_timeout(self) -> float:
        """Return the shortest timeout that does not expire between two of the job's turns."""
        return 2 * self.usual_suspension

    def time_left(self, now: float) -> float:
        return math.inf if self.ends_at is None else self.ends_at - now

    def move(self, state: SectionState, reason: str | None = None) -> None:
        if state not in MOVES[self.state]:
            raise ValueError(f"section {self.id} cannot go from {self.state} to {state} ({reason})")
        self.state = state
        self.reason = reason


@dataclass(eq=False)
class Rank:
    """One rank of a section: what it has said, and the orders that stand for it."""

    peer: str
    section: PoolSection
    hello: Hello
    heard_at: float
    heard_on: float = 0.0  # This is `heard_at` in the coordinator's listening time.
    timeout: float = 0.0  # It is given up after so much listening time in silence.
    receipt: Receipt | None = None
    gone: bool = False
    said_goodbye: bool = False
    warned: bool = False
    worker: int | None = None  # This is the serial number of its connected worker.
    probe: int = 0
    probed_at: float = float("-inf")
    # This is when the newest probe that it has answered was sent.
    answered_at: float = float("-inf")
    # This is when one of its workers last ended with an exit code.
    exited_at: float = float("-inf")
    leave: str | None = None
    replace_worker: int | None = None
    replace_because: str | None = None
    end_runs: tuple[int, ...] = ()
    barrier: Barrier | None = None
    barred: Barred | None = None
    scratch_trouble: str | None = None
    # The worker that it brings from the last coordinator has not joined yet.
    awaits_worker: bool = False

    @property
    def brings(self) -> tuple[str, ...]:
        """Return the keys of the tasks that its awaited worker runs."""
        return (self.hello.brings or ()) if self.awaits_worker else ()

    @property
    def place(self) -> Place:
        spec = self.section.spec
        return Place(self.section.id, self.hello.rank, self.hello.host, spec.job, spec.log)
