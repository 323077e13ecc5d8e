"""Keeps a connection pool from waiting on a worker that is known to be gone.

Dask dials a dead worker for 30 s, and waits for a frozen one without end.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

from distributed.comm import Comm
from distributed.core import ConnectionPool

MAX_DEPARTED = 10_000


class DepartedPeers:
    """A bounded set of recently departed peers. Nothing still refers to those that it forgets."""

    def __init__(self) -> None:
        self._names: OrderedDict[str, None] = OrderedDict()

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def add(self, name: str) -> None:
        self.discard(name)
        self._names[name] = None
        if len(self._names) > MAX_DEPARTED:
            self._names.popitem(last=False)

    def discard(self, name: str) -> None:
        self._names.pop(name, None)


def refuse_to_dial(pool: ConnectionPool, is_gone: Callable[[str], Awaitable[bool]]) -> None:
    """Make the pool fail at once when it is asked to connect to a departed worker."""
    dial = pool.connect

    async def connect(addr: str, *args: Any, **kwargs: Any) -> Comm:
        if await is_gone(addr):
            raise ConnectionRefusedError(f"the worker at {addr} has left the pool")
        return await dial(addr, *args, **kwargs)

    pool.connect = connect  # type: ignore[method-assign]


def hang_up(pool: ConnectionPool, address: str) -> None:
    """Fail the calls to an address that are under way."""
    # Dask's own `remove` first sends what is unsent, which a frozen worker never takes.
    for comm in pool.occupied.get(address, ()):
        comm.abort()
    # `remove` also raises if a dial is already being cancelled, as when a loss is reported twice.
    for cancel in pool._connecting.pop(address, ()):
        with contextlib.suppress(RuntimeError):
            cancel("Address removed.")
    pool.remove(address)
