"""Which results are worth a copy outside their section, and where the copy goes."""

from __future__ import annotations

from enum import Enum, auto

# Up to this size a result travels with the news that its task has finished.
SMALL = 64 * 1024
# Above this size it would rather go from worker to worker than through the coordinator.
BIG = 16 * 1024**2
# The share of the disk limit that big results leave to the others.
RESERVE = 0.1

_COPY_OVERHEAD = 0.002  # seconds
_COPY_SPEED = 100e6  # bytes a second
_MUCH_MORE = 10


def worth_keeping(cost: float, nbytes: int) -> bool:
    """Whether `cost` seconds of computing are much more than a copy would take."""
    return cost > _MUCH_MORE * (_COPY_OVERHEAD + nbytes / _COPY_SPEED)


class Destination(Enum):
    DISK = auto()
    PEER = auto()  # a worker of another section


def destination_for(
    nbytes: int, *, disk_room: int, disk_limit: int, peer: bool
) -> Destination | None:
    if nbytes <= BIG and nbytes <= disk_room:
        return Destination.DISK
    if peer:
        return Destination.PEER
    if nbytes <= disk_room - RESERVE * disk_limit:
        return Destination.DISK
    return None
