"""What ranks, commands and the coordinator say to each other. Data only.

Times travel as durations, because the clocks of two hosts need not agree. `Beat` and `Orders`
carry whole states, not changes, so a lost or repeated one does no harm. A receiver ignores fields
that it does not know, so a new field needs only a default. A `name` is the field's on the wire.
"""

from __future__ import annotations

import sys
from typing import Annotated, Any

from msgspec import Meta, Struct, field

Seconds = Annotated[float, Meta(ge=-sys.float_info.max)]  # which rules out NaN


class SectionSpec(Struct, frozen=True):
    """What all ranks of one `mpirun` or `srun` have in common."""

    id: str
    name: str
    size: int  # ranks that run a worker
    job: str | None = None
    batch_system: str | None = None  # "slurm" or "pbs"
    ticket: str | None = None  # the fleet's name for the submission, if it made one
    log: str | None = None


class Hello(Struct, frozen=True):
    """A rank asks to join. Each time it joins it does so as a new peer."""

    spec: SectionSpec = field(name="launch")
    rank: int
    host: str
    ends_in: Seconds | None = None
    walltime_given: bool = False  # by the user, so the batch system's word cannot extend it
    idle_exit: Seconds | None = None
    shares_gil: bool = False  # tasks run in the rank's process and can keep it from answering


class Welcome(Struct, frozen=True):
    section: str  # the incarnation's id
    name_is_taken: bool  # by another live section, so workers are named after the id
    beat_every: Seconds
    versions: dict[str, str] = {}


class Beat(Struct, frozen=True):
    """A rank is alive."""

    probe: int = 0  # the newest `Orders.probe` that it has seen
    warning: str | None = None  # why it is about to end, if it is
    # The signal reached its worker too, and so the tasks' subprocesses.
    worker_signalled: bool = field(default=False, name="swept")


class Orders(Struct, frozen=True):
    """What the coordinator wants of a rank."""

    probe: int = 0  # a number not seen before asks for a `Beat` at once
    drain: str | None = None
    leave: str | None = None
    replace_worker: int | None = None  # the serial number of a worker to end and replace
    ends_in: Seconds | None = None


class Running(Struct, frozen=True):
    """A task that had begun on a worker and not ended."""

    run_id: int
    seconds: Seconds


class WorkerEnded(Struct, frozen=True):
    """A rank outlived its worker, and says how that died."""

    serial: int
    how: str  # "closed", "exited", "faulted", "killed" or "memory"
    cause: str  # in words
    running: tuple[Running, ...] = ()
    stack: str = ""
    stderr: str = ""


class Goodbye(Struct, frozen=True):
    reason: str
    failed: bool = False


class Stale(Struct, frozen=True):
    """The coordinator gave this peer up, or never knew it. The rank must join again."""


class Request(Struct, frozen=True):
    """A command such as `stop` or `drain`."""

    verb: str
    args: dict[str, Any] = {}


class Reply(Struct, frozen=True):
    result: dict[str, Any] = {}
    error: str | None = None


Message = Hello | Welcome | Beat | Orders | WorkerEnded | Goodbye | Stale | Request | Reply
