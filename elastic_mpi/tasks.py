"""The functions that a task can call. All of them are harmless outside a pool."""

from __future__ import annotations

import os
import subprocess
from typing import Any

from elastic_mpi.engine.current import CurrentTask, current_task, running
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.processes.environment import LOCAL_RANK


def checkpoint(state: object) -> None:
    """Save the running task's progress. When this returns, `state` is in the state folder.

    `state` must be picklable. It replaces the task's last checkpoint, and stays until the task has
    succeeded or its future is released. The call waits for a slow disk and for a new coordinator.
    It raises `ElasticMPIError` if there is no room, or if the disk keeps failing.
    """
    if current := _calling_task("checkpoint"):
        current.save(state)


def restore(default: Any = None) -> Any:
    """Return the last state that an earlier attempt of this task saved, or `default`."""
    current = _calling_task("restore")
    return default if current is None else current.restore(default)


def draining() -> bool:
    """Return whether the running task's section has been warned that its end is near."""
    return any(task.draining for task in list(running))


def _calling_task(function: str) -> CurrentTask | None:
    current = current_task.get()
    if current is None and running:
        raise ElasticMPIError(
            f"elastic_mpi.{function}() was called on a thread that is no task's own, so the pool "
            "cannot tell whose checkpoint is meant. Call it from the task itself, or start the "
            "thread with contextvars.copy_context().run."
        )
    return current


def local_rank() -> int:
    """Return the worker's number among those of its section on this node, counted from 0.

    Preloads can call this too. The launcher's own number, such as SLURM_LOCALID, may differ,
    because it also counts a rank that runs only the coordinator.
    """
    return int(os.environ.get(LOCAL_RANK, 0))


def run_program(
    args: Any,
    *,
    warning_signal: int | str | None = None,
    shield: bool = False,
    mpi: bool = True,
    launcher: str | None = None,
    **options: Any,
) -> subprocess.CompletedProcess[Any]:
    """Run a program as `subprocess.run` does, but end it and all its children with its task.

    In a task with `dask.annotate(ranks=N)` the program is an MPI job on those ranks. Outside a
    task, and in a thread that a task has started, this only calls `subprocess.run`.

    Parameters
    ----------
    args, **options
        As for `subprocess.run`.
    warning_signal
        Sent to the program when its section is warned, such as "USR1", so that it can save its
        state. Its task then runs again however the program ends, and uses up no retry.
    shield
        If true, the program and its children ignore the batch system's warnings, and so have all of
        the grace time. They then cannot end each other with SIGTERM, as `timeout` does.
    mpi
        If false, the program starts once, with the cores and GPUs of all the task's ranks.
    launcher
        The `mpirun` or `srun` for the program, if that of the section does not suit it.
    """
    from elastic_mpi.config import settings, values

    warning = None
    if warning_signal:
        warning = settings.read(values.SIGNAL, "warning_signal", warning_signal)
    current = current_task.get()
    if current is None:
        return subprocess.run(args, **options)
    from elastic_mpi.programs.running import run

    return run(
        current, args, mpi=mpi, launcher=launcher, warning=warning, is_shielded=shield, **options
    )
