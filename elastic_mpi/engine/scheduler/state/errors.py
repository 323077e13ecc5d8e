"""Gives a task that is not running the error with which Dask's transition to "erred" fails it."""

from __future__ import annotations

import pickle
from typing import Any

from distributed.scheduler import TaskState

from elastic_mpi.errors import ElasticMPIError


def as_message(error: Exception) -> dict[str, Any]:
    return {"exception": pickle.dumps(error), "traceback": None, "exception_text": repr(error)}


def blame(ts: TaskState, error: dict[str, Any]) -> None:
    ts.exception_blame, ts.exception_text = ts, error["exception_text"]
    ts.exception, ts.traceback = error["exception"], error["traceback"]


def is_lost_for_good(ts: TaskState) -> bool:
    """Judge a released task that is needed, and blame it if it must not be computed."""
    if ts.actor and ts.nbytes >= 0:
        text = (
            f"The actor {ts.key!r} was lost with its worker, and a new one would not have its "
            "state. Make it again, best on a worker whose job is not preempted."
        )
        blame(ts, as_message(ElasticMPIError(text)))
        return True
    for dts in ts.dependencies:
        if dts.state == "erred":  # Dask would wait for it for ever.
            ts.exception_blame = dts.exception_blame
            return True
    return False
