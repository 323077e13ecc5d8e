"""Decides when a worker that still answers is replaced: to end a task, or to end a pause."""

from __future__ import annotations

from enum import Enum, auto

# These are seconds from the order to end a task. Its worker then has one more second to close.
SAVE_FROM = 0.5
REPLACE_FROM = 1.5
REPLACE_BY = 3.0
PAUSE_TIMEOUT = 20.0


class Remedy(Enum):
    """The action to take on a worker."""

    WAIT = auto()
    REPLACE = auto()
    NONE = auto()  # A new worker would not help, or would cost more than it gives.


def remedy_for_task(waited: float, *, is_saved: bool, spares_a_neighbour: bool) -> Remedy:
    """Choose the remedy for a task whose thread is still busy after its subprocesses were ended."""
    is_due = waited >= (REPLACE_FROM if is_saved else REPLACE_BY)
    return Remedy.REPLACE if is_due and not spares_a_neighbour else Remedy.WAIT


def is_idle(*, tasks: int, seceded: int, others_work: bool) -> bool:
    """Return whether a paused worker has no task that is worth waiting for.

    Its tasks may be what uses its memory. But seceded ones may themselves be waiting for a worker.
    """
    return tasks == (0 if others_work else seceded)


def remedy_for_pause(*, unsaved: int, irreplaceable: int, others_work: bool) -> Remedy:
    """Choose the remedy for a paused worker, once all results that can be saved have been.

    A paused worker still serves the rest to the others, and a new worker would not have them.
    """
    return Remedy.NONE if irreplaceable or (unsaved and others_work) else Remedy.REPLACE
