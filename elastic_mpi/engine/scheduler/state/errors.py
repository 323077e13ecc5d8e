"""Fails tasks with errors of the pool's own, in the forms that Dask's transitions expect."""

from __future__ import annotations

import pickle
import time
from typing import Any

from distributed.scheduler import TaskState

from elastic_mpi.engine.scheduler.state.pool import PoolState
from elastic_mpi.engine.scheduler.state.records import Assignment
from elastic_mpi.errors import ElasticMPIError


def as_message(error: Exception) -> dict[str, Any]:
    return {"exception": pickle.dumps(error), "traceback": None, "exception_text": repr(error)}


def set_error(ts: TaskState, error: dict[str, Any]) -> None:
    """Give a task that is not running the error with which its move to "erred" will fail it."""
    ts.exception_blame = ts
    ts.exception_text = error["exception_text"]
    ts.exception = error["exception"]
    ts.traceback = error["traceback"]


def is_lost_for_good(ts: TaskState) -> bool:
    """Judge a released task that is needed, and give it an error if it must not be computed."""
    if ts.actor and ts.nbytes >= 0:
        text = (
            f"The actor {ts.key!r} was lost with its worker, and a new one would not have its "
            "state. Make it again, best on a worker whose job is not preempted."
        )
        set_error(ts, as_message(ElasticMPIError(text)))
        return True
    for dts in ts.dependencies:
        if dts.state == "erred":  # Dask would wait for it for ever.
            ts.exception_blame = dts.exception_blame
            return True
    return False


def fail_attempt(
    state: PoolState, assignment: Assignment, error: Exception, summary: str, seconds: float
) -> None:
    """Take a task off its worker, and tell Dask that it has raised this error there."""
    key = assignment.task.key
    now = time.time()
    state.free_keys(assignment.worker, [key], "failed")
    state.scheduler.handle_task_erred(
        key,
        stimulus_id="failed",
        worker=assignment.worker.address,
        run_id=assignment.run_id,
        exception=pickle.dumps(error),
        traceback=None,
        exception_text=f"{type(error).__name__}: {summary}",
        traceback_text=f"{error}\n\n",
        # Dask's task stream needs the rest.
        startstops=[{"action": "compute", "start": now - seconds, "stop": now}],
        status="error",
        thread=0,
    )
