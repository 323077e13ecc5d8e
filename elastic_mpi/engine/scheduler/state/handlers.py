"""Puts the pool's own code around one of Dask's handlers of calls."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Scheduler
from distributed.comm import Comm

Handler = Callable[..., Awaitable[Any]]


def wrap_handler(scheduler: Scheduler, op: str, around: Handler) -> None:
    """Have `around` serve an op. It gets the op, Dask's handler, the comm and the message."""
    handler = scheduler.handlers[op]
    takes_comm = next(iter(inspect.signature(handler).parameters), None) == "comm"

    async def stock(comm: Comm, **message: Any) -> Any:
        answer = handler(comm, **message) if takes_comm else handler(**message)
        return await answer if inspect.isawaitable(answer) else answer

    async def wrapped(comm: Comm, **message: Any) -> Any:
        return await around(op, stock, comm, **message)

    scheduler.handlers[op] = wrapped
