"""Ends a worker before the kernel or the batch system would end the whole job."""

from __future__ import annotations

from collections.abc import Sequence

from elastic_mpi.config.units import format_size
from elastic_mpi.section.shared_state import SharedState
from elastic_mpi.site import linux
from elastic_mpi.site.shares import Share

CROWDED = 0.8  # of the job's memory: workers that are over their share pause
NEARLY_FULL = 0.9


def objection(
    share: Share,
    terminate: float,
    family: list[int],
    neighbours: Sequence[int],
    shared: SharedState,
) -> str | None:
    """Why the worker whose processes are `family` must end, if it must."""
    if not share.memory or not terminate:
        return None
    used = linux.private_memory(family)
    if share.hard_limit is not None:
        if used <= terminate * share.hard_limit:
            return None
        return (
            f"memory limit: a peak of {format_size(used)}, where --memory-limit is "
            f"{format_size(share.hard_limit)}"
        )
    # If the job is nearly full, its largest worker is near or over its own share.
    if used < 0.7 * share.memory:
        shared.crowded = False
        return None
    families = [linux.with_descendants([rank]) for rank in neighbours]
    total = sum(map(linux.private_memory, families))
    shared.crowded = total > CROWDED * share.job_memory
    if total <= NEARLY_FULL * share.job_memory:
        return None
    largest = max((processes[1:] for processes in families), key=linux.private_memory)
    if family[0] not in largest:
        return None
    return (
        f"memory limit: with a peak of {format_size(used)} it was the largest worker when the job "
        f"used {format_size(total)} of its {format_size(share.job_memory)}"
    )
