"""What a worker shows its rank of its own health, through the memory that they share."""

from __future__ import annotations

import errno
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from tornado.ioloop import PeriodicCallback

from elastic_mpi.engine.worker.task_wrapper import RankMemory

PULSE_EVERY = 1.0


def start_pulse(shared: RankMemory) -> None:
    """Show the rank that the event loop still turns."""

    def pulse() -> None:
        shared.pulse += 1

    pulse()
    PeriodicCallback(pulse, 1000 * PULSE_EVERY).start()


def counted_as_a_call(
    handler: Callable[..., Awaitable[Any]], shared: RankMemory
) -> Callable[..., Awaitable[Any]]:
    """For a handler that runs a client's code on the event loop, which silences that."""

    @functools.wraps(handler)
    async def counted(*args: Any, **kwargs: Any) -> Any:
        shared.calls += 1
        try:
            return await handler(*args, **kwargs)
        finally:
            shared.calls -= 1

    return counted


def note_failed_spills(shared: RankMemory) -> None:
    """Dask only logs them."""

    def note(record: logging.LogRecord) -> bool:
        if record.exc_info and isinstance(error := record.exc_info[1], OSError):
            shared.spill_error = error.errno or errno.EIO
        return True

    logging.getLogger("distributed.spill").filters.insert(0, note)  # before the limit on its rate
