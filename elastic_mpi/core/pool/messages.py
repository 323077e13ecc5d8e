"""The messages between ranks, commands and the coordinator. They hold data only.

Times travel as durations, because the clocks of two hosts need not agree. `Beat` and `Orders`
carry whole states, not changes, so a lost or repeated one does no harm. Both ends run the same
protocol: raise `transport.codec.VERSION` with any change here, and another release is refused.
"""

from __future__ import annotations

import sys
from typing import Annotated, Any

from msgspec import Meta, Struct

from elastic_mpi.core.pool.reasons import EndReason, Preemption

Seconds = Annotated[float, Meta(ge=-sys.float_info.max)]  # The bound rules out NaN.

OUTPUT_EVERY = 0.25  # A rank sends what its tasks print at most this often.


class SectionSpec(Struct, frozen=True, omit_defaults=True):
    """The facts that all ranks of one `mpirun` or `srun` have in common."""

    id: str
    name: str
    size: int  # This counts the ranks that run a worker.
    job: str | None = None
    batch_system: str | None = None  # The names are those of `site.jobs.batch.BatchJob.system`.
    ticket: str | None = None  # This is the fleet's name for the submission, if the fleet made it.
    log: str | None = None
    allocation: str | None = None  # This is the same for all sections of one start of a batch job.
    cores: int = 0  # That allocation is billed for so many cores.
    usual_suspension: Seconds = 0.0  # This is not 0 where the batch system runs jobs in turns.


class Hello(Struct, frozen=True, omit_defaults=True):
    """A rank asks to join. Each time it joins it does so as a new peer."""

    spec: SectionSpec
    rank: int
    host: str
    ends_in: Seconds | None = None
    walltime_given: bool = False  # The user gave it, so the batch system's word cannot extend it.
    idle_exit: Seconds | None = None
    shares_gil: bool = False  # Tasks run in the rank's process, and can keep it from answering.
    allocated_for: Seconds = 0.0
    cores_per_thread: float = 1.0
    task_timeout: Seconds | None = None
    # If the rank brings a worker from the last coordinator, these are the keys that it runs.
    brings: tuple[str, ...] | None = None
    was_suspended: bool = False  # Its job has just been suspended, which is why it was given up.


class Welcome(Struct, frozen=True, omit_defaults=True):
    """The coordinator admits a rank."""

    section: str  # This is the id of this stay of the section in the pool.
    name_is_taken: bool  # Another live section has the name, so workers are named after the id.
    beat_every: Seconds
    versions: dict[str, str] = {}
    worker_ttl: Seconds | None = None  # This is Dask's worker-ttl, if the user has set it.
    scheduler_file: str | None = None


class Barrier(Struct, frozen=True):
    """A worker may begin no task until it has read its scheduler's messages up to this one."""

    worker: int  # This is the worker's serial number.
    number: int


class Barred(Struct, frozen=True):
    """A worker is held at a barrier."""

    barrier: Barrier
    last_begun: int | None  # This is the run id of the last task that it began before that.


class Beat(Struct, frozen=True, omit_defaults=True):
    """A rank says that it is alive, and how it is."""

    probe: int = 0  # This is the newest `Orders.probe` that it has seen.
    warning: str | None = None  # This says why it is about to end, if it is.
    # The signal reached its worker too, and so the tasks' subprocesses.
    worker_signalled: bool = False
    scratch_trouble: str | None = None
    usual_suspension: Seconds = 0.0
    sent_at: Seconds = 0.0  # This is on the rank's own clock.
    barred: Barred | None = None
    preemption: Preemption | None = None  # This is the warning again, if it is a preemption.


class Receipt(Struct, frozen=True):
    """The coordinator has heard a beat. See `core/pool/worker_lease.py`."""

    sent_at: Seconds
    heard_on: Seconds  # This is the coordinator's listening time.
    timeout: Seconds  # The rank is given up after so much silence.


class Orders(Struct, frozen=True, omit_defaults=True):
    """The coordinator says all that it wants of a rank."""

    probe: int = 0  # A number that is new to the rank asks for a `Beat` at once.
    drain: str | None = None
    leave: str | None = None
    replace_worker: int | None = None  # This is the serial number of a worker to end and replace.
    ends_in: Seconds | None = None
    replace_because: str | None = None  # With a reason, that worker gets no time to close.
    end_runs: tuple[int, ...] = ()  # The subprocesses of these attempts are to be ended.
    work_waits: bool = False
    output_every: Seconds = OUTPUT_EVERY  # This is the least interval between two `Printed`.
    receipt: Receipt | None = None
    barrier: Barrier | None = None


class Running(Struct, frozen=True):
    """A task that had begun on a worker and not ended."""

    run_id: int
    seconds: Seconds


class WorkerEnded(Struct, frozen=True):
    """A rank outlived its worker, and says how that died."""

    serial: int
    how: EndReason
    cause: str  # This is in words, and is only shown.
    running: tuple[Running, ...] = ()
    stack: str = ""
    stderr: str = ""


class InspectRequest(Struct, frozen=True):
    """The coordinator asks a rank about its worker. The rank first sends all output that it has."""

    number: int
    run_id: int | None = None  # The stack and subprocesses of this attempt are wanted.


class Subprocess(Struct, frozen=True):
    """A process that a task has started."""

    pid: int
    state: str
    seconds: Seconds
    memory: int
    command: str


class InspectReply(Struct, frozen=True):
    """A rank's answer to an `InspectRequest`."""

    number: int
    memory: int = 0  # This counts the worker and its subprocesses.
    running: tuple[Running, ...] = ()  # Their time in a suspended job is left out.
    stack: str = ""
    remark: str = ""  # This comments on the stack, or says why there is none.
    subprocesses: tuple[Subprocess, ...] = ()


class Excerpt(Struct, frozen=True):
    """A piece of a worker's output."""

    # It may be from any of these attempts, each given by run id and key. The worker's own has none.
    writers: tuple[tuple[int, str], ...]
    text: str
    omitted: int = 0  # This many characters before it were left out.


class Printed(Struct, frozen=True):
    """A rank passes on what its worker has printed."""

    excerpts: tuple[Excerpt, ...]


class Goodbye(Struct, frozen=True):
    """A rank leaves the pool."""

    reason: str
    failed: bool = False
    preemption: Preemption | None = None  # This is the reason again, if it is a preemption.


class Stale(Struct, frozen=True):
    """The coordinator gave this peer up, or never knew it. The rank must join again."""


class Request(Struct, frozen=True):
    """A command, such as `stop` or `drain`, asks something of the coordinator."""

    verb: str
    args: dict[str, Any] = {}


class Reply(Struct, frozen=True):
    """The coordinator answers a `Request`."""

    result: dict[str, Any] = {}
    error: str | None = None


_FromRank = Hello | Beat | WorkerEnded | InspectReply | Printed | Goodbye
_ToRank = Welcome | Orders | InspectRequest | Stale
Message = _FromRank | _ToRank | Request | Reply
