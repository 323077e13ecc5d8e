"""How much work a worker may hold before it starts, and which sections can finish a task."""

from __future__ import annotations

from collections.abc import Mapping

# A worker may hold this many seconds of quick tasks, to hide the round trip to the scheduler.
_PREFETCH_SECONDS = 0.05
_PREFETCH_BYTES = 8 * 1024**2
_MAX_PREFETCH = 128
_LEAST_RATION = 3
_MOVE_SECONDS = 0.01
_MOVED_WORK = 0.2


def prefetch_depth(duration: float, nbytes: float) -> int:
    """Tasks a thread may be given. `nbytes` are those of one task and its result."""
    if duration < 0:  # not measured yet
        return 0
    by_time = _PREFETCH_SECONDS / max(duration, 1e-6)
    return int(min(_MAX_PREFETCH, by_time, _PREFETCH_BYTES / max(nbytes, 1)))


def ration(duration: float) -> int:
    """Tasks with `resources=` that may wait for a thread. At half of them it gets more."""
    return _LEAST_RATION + prefetch_depth(duration, 0)


def free_slots(threads: int, needs: Mapping[str, float], available: Mapping[str, float]) -> int:
    """How many tasks with these resource `needs` could start now."""
    by_resource = [available.get(name, 0) // need for name, need in needs.items() if need > 0]
    return max(0, int(min([threads, *by_resource])))


def worth_moving(waited: float, still_to_wait: float, transfer: float) -> bool:
    """Whether a waiting task should go to a free worker that needs `transfer` for its inputs.

    The time already waited counts, so that a wrong estimate cannot hold a task for long.
    """
    return waited + still_to_wait > _MOVE_SECONDS + 2 * transfer


def tasks_per_move(duration: float, nbytes: int = 0) -> int:
    """How many tasks to move for each free thread, to keep it busy until the next move."""
    if duration < 0:  # not measured yet
        return 1
    by_time = int(_MOVED_WORK / max(duration, 1e-6))
    return max(1, min(_MAX_PREFETCH, by_time, _PREFETCH_BYTES // max(nbytes, 1)))


def sections_for(
    duration: float, time_left: Mapping[str, float], better_expected: bool
) -> set[str]:
    """Where a task that declares `duration` may start.

    With no better place in sight it runs where the most time is left: it may checkpoint.
    """
    fitting = {section for section, seconds in time_left.items() if seconds >= duration}
    if fitting or better_expected or not time_left:
        return fitting
    longest = max(time_left.values())
    return {section for section, seconds in time_left.items() if seconds >= longest / 2}
