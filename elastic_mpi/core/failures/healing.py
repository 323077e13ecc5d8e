"""When a worker that still answers is replaced: to end a task, or because it stays paused."""

from __future__ import annotations

from enum import Enum, auto

# In seconds from the order to end a task. Its worker then has one more second to close in.
SAVE_FROM = 0.5
REPLACE_FROM = 1.5
REPLACE_BY = 3.0
PAUSE_TIMEOUT = 20.0


class Remedy(Enum):
    WAIT = auto()
    REPLACE = auto()
    NONE = auto()  # a new worker would not help, or would cost more than it gives


def to_end_a_task(waited: float, *, is_saved: bool, spares_a_neighbour: bool) -> Remedy:
    """The task's thread is still busy, though its subprocesses were ended."""
    is_due = waited >= (REPLACE_FROM if is_saved else REPLACE_BY)
    return Remedy.REPLACE if is_due and not spares_a_neighbour else Remedy.WAIT


def is_idle(*, tasks: int, seceded: int, others_work: bool) -> bool:
    """A paused worker's tasks may be what uses its memory. Seceded ones may wait for a worker."""
    return tasks == (0 if others_work else seceded)


def to_end_a_pause(*, unsaved: int, irreplaceable: int, others_work: bool) -> Remedy:
    """All that can be saved has been. A paused worker still serves the rest to the others."""
    return Remedy.NONE if irreplaceable or (unsaved and others_work) else Remedy.REPLACE
