"""What ranks, commands and the coordinator say to each other. Data only.

Times travel as durations, because the clocks of two hosts need not agree. `Beat` and `Orders`
carry whole states, not changes, so a lost or repeated one does no harm.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Launch:
    """What all ranks of one `mpirun` or `srun` have in common."""

    id: str
    name: str
    size: int  # ranks that run a worker
    job: str | None = None
    batch_system: str | None = None  # "slurm" or "pbs"
    ticket: str | None = None  # the fleet's name for the submission, if it made one
    log: str | None = None


@dataclass(frozen=True)
class Hello:
    """A rank asks to join. Each time it joins it does so as a new peer."""

    launch: Launch
    rank: int
    host: str
    ends_in: float | None = None
    walltime_given: bool = False  # by the user, so the batch system's word cannot extend it
    idle_exit: float | None = None
    shares_gil: bool = False  # tasks run in the rank's process and can keep it from answering


@dataclass(frozen=True)
class Welcome:
    section: str  # the incarnation's id
    name_is_taken: bool  # by another live section, so workers are named after the id
    beat_every: float
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Beat:
    """A rank is alive."""

    probe: int = 0  # the newest `Orders.probe` that it has seen
    warning: str | None = None  # why it is about to end, if it is
    swept: bool = False  # the signal reached its worker too, and so the tasks' subprocesses


@dataclass(frozen=True)
class Orders:
    """What the coordinator wants of a rank."""

    probe: int = 0  # a number not seen before asks for a `Beat` at once
    drain: str | None = None
    leave: str | None = None
    replace_worker: int | None = None  # the serial number of a worker to end and replace
    ends_in: float | None = None


@dataclass(frozen=True)
class Running:
    """A task that had begun on a worker and not ended."""

    run_id: int
    seconds: float


@dataclass(frozen=True)
class WorkerEnded:
    """A rank outlived its worker, and says how that died."""

    serial: int
    how: str  # "closed", "exited", "faulted", "killed" or "memory"
    cause: str  # in words
    running: tuple[Running, ...] = ()
    stack: str = ""
    stderr: str = ""


@dataclass(frozen=True)
class Goodbye:
    reason: str
    failed: bool = False


@dataclass(frozen=True)
class Stale:
    """The coordinator gave this peer up, or never knew it. The rank must join again."""


@dataclass(frozen=True)
class Request:
    """A command such as `stop` or `drain`."""

    verb: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reply:
    result: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


Message = Hello | Welcome | Beat | Orders | WorkerEnded | Goodbye | Stale | Request | Reply
