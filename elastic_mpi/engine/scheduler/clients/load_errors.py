"""Rewords Dask's error for a graph that the scheduler cannot unpickle, which names no cause."""

from __future__ import annotations

import sys
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin

from elastic_mpi.engine.packing import why_not_loaded


class LoadErrors(SchedulerPlugin):
    name = "elastic-mpi-load-errors"

    def log_event(self, topic: str, msg: Any) -> None:
        # Dask logs this event while it handles the error, and before it tells the client.
        if topic != "scheduler" or not isinstance(msg, dict) or msg.get("status") != "error":
            return
        error = sys.exception()
        if isinstance(error, RuntimeError):
            why = why_not_loaded(error.__cause__, "coordinator")
            if why:
                error.args = (why,)
