"""Filters Dask's log. Departures are routine in a pool, and the pool logs them itself."""

from __future__ import annotations

import asyncio
import logging
import sys
from contextvars import ContextVar

import dask.config
from distributed.comm import CommClosedError

from elastic_mpi.site.processes.stderr import LogStream

# In a worker, this tells the filter that the caller of `dumps` reports a failure itself.
dask_log_muted: ContextVar[bool] = ContextVar("dask_log_muted", default=False)

_ROUTINE = (
    "Failed to communicate with scheduler during heartbeat",
    "Scheduler was unaware of this worker",
    "Received heartbeat from unregistered worker",
    "Worker stream died during communication",
    "failed during get data with",
    "Removing worker ",
    "Couldn't gather keys",
    "Closed comm ",
    "Async instruction for ",
    "Shuffle %s initialized",
    "Shuffle %s deactivated",
    "Unable to connect to scheduler",
)


def quieten_dask() -> None:
    """Filter the log unless the user has configured Dask's logging.

    `client.get_worker_logs()` still has everything.
    """
    if dask.config.get("logging", None) or dask.config.get("distributed.logging", None):
        return
    logging.getLogger("asyncio").addFilter(_is_not_dropped_departure)
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(_is_noteworthy)
        if type(handler) is logging.StreamHandler and handler.stream is sys.__stderr__:
            handler.setStream(LogStream())


def _is_noteworthy(record: logging.LogRecord) -> bool:
    if record.levelno < logging.WARNING or dask_log_muted.get():
        return False
    if record.exc_info and record.exc_info[0] is asyncio.CancelledError:  # The process is ending.
        return False
    return not str(record.msg).startswith(_ROUTINE)


def _is_not_dropped_departure(record: logging.LogRecord) -> bool:
    """Filter out the unretrieved errors of calls to workers that have left.

    When Dask calls many workers, as in `scatter`, it raises one failure and drops the rest.
    """
    error = record.exc_info and record.exc_info[1]
    is_dropped = str(record.msg).startswith("Future exception was never retrieved")
    return not (is_dropped and isinstance(error, CommClosedError | ConnectionRefusedError))
