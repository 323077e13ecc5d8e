"""What a task can call to outlive its section. All three are harmless outside a pool."""

from __future__ import annotations

from typing import Any

from elastic_mpi.engine.current import current_task


def checkpoint(state: object) -> None:
    """Save the running task's progress. When this returns, `state` is outside the section.

    It must be picklable. It replaces the task's last checkpoint, and goes when the task ends.
    """
    if (current := current_task.get()) is not None:
        current.save(state)


def restore(default: Any = None) -> Any:
    """The last state that an earlier attempt of this task saved, or `default`."""
    current = current_task.get()
    return default if current is None else current.restore(default)


def draining() -> bool:
    """Whether the running task's section has been warned that its end is near."""
    current = current_task.get()
    return current is not None and current.draining
