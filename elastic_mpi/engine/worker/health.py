"""Shows a worker's health to its rank, through the memory that they share."""

from __future__ import annotations

import errno
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from tornado.ioloop import PeriodicCallback

from elastic_mpi.engine.worker.task_wrapper import RankMemory

PULSE_INTERVAL = 1.0


def start_pulse(shared: RankMemory) -> None:
    """Show the rank that the event loop still turns."""

    def pulse() -> None:
        shared.pulse += 1

    pulse()
    PeriodicCallback(pulse, 1000 * PULSE_INTERVAL).start()


def count_calls(
    handler: Callable[..., Awaitable[Any]], shared: RankMemory
) -> Callable[..., Awaitable[Any]]:
    """Wrap a handler that runs a client's code, so that the rank knows why the pulse may stop."""

    @functools.wraps(handler)
    async def counted(*args: Any, **kwargs: Any) -> Any:
        shared.calls += 1
        try:
            return await handler(*args, **kwargs)
        finally:
            shared.calls -= 1

    return counted


def report_failed_spills(shared: RankMemory) -> None:
    """Tell the rank when a spill to disk fails, which Dask only logs."""

    def report(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(error := record.exc_info[1], OSError):
            shared.spill_error = error.errno or errno.EIO
        return True

    # This must come before Dask's filter that limits the rate.
    logging.getLogger("distributed.spill").filters.insert(0, report)
