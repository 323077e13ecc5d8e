"""Decides how much work a worker may hold or take over, and which sections can finish a task."""

from __future__ import annotations

from collections.abc import Mapping

# A worker may hold this many seconds of quick tasks, to hide the round trip to the scheduler.
_PREFETCH_SECONDS = 0.05
_PREFETCH_BYTES = 8 * 1024**2
_MAX_PREFETCH = 128
_MIN_QUOTA = 3
_MOVE_SECONDS = 0.01
_MOVED_WORK = 0.2


def prefetch_depth(duration: float, nbytes: float) -> int:
    """Return how many tasks a thread may hold. `nbytes` is the size of one task and its result."""
    if duration < 0:  # It has not been measured yet.
        return 0
    by_time = _PREFETCH_SECONDS / max(duration, 1e-6)
    return int(min(_MAX_PREFETCH, by_time, _PREFETCH_BYTES / max(nbytes, 1)))


def resource_quota(duration: float) -> int:
    """Return how many tasks with `resources=` may wait for a thread.

    The worker gets more when half of them are left.
    """
    return _MIN_QUOTA + prefetch_depth(duration, 0)


def free_slots(threads: int, needs: Mapping[str, float], available: Mapping[str, float]) -> int:
    """Return how many tasks with these resource `needs` could start now."""
    by_resource = [available.get(name, 0) // need for name, need in needs.items() if need > 0]
    return max(0, int(min([threads, *by_resource])))


def worth_moving(waited: float, still_to_wait: float, transfer: float) -> bool:
    """Return whether a waiting task should move to a free worker.

    That worker needs `transfer` seconds to get the task's inputs. The time already waited counts,
    so that a wrong estimate cannot hold a task for long.
    """
    return waited + still_to_wait > _MOVE_SECONDS + 2 * transfer


def tasks_per_move(duration: float, nbytes: int = 0) -> int:
    """Return how many tasks to move for each free thread, to keep it busy until the next move."""
    if duration < 0:  # It has not been measured yet.
        return 1
    by_time = int(_MOVED_WORK / max(duration, 1e-6))
    return max(1, min(_MAX_PREFETCH, by_time, _PREFETCH_BYTES // max(nbytes, 1)))


def sections_for(
    duration: float, time_left: Mapping[str, float], better_expected: bool
) -> set[str]:
    """Return the sections in which a task that declares `duration` may start.

    If it fits none and no better one is expected, it runs where the most time is left, because it
    may checkpoint.
    """
    fitting = {section for section, seconds in time_left.items() if seconds >= duration}
    if fitting or better_expected or not time_left:
        return fitting
    longest = max(time_left.values())
    return {section for section, seconds in time_left.items() if seconds >= longest / 2}
