"""Leads a starting client from a stale scheduler file to the coordinator that writes it next.

Dask reads the file once, and dials that address until it times out. So a script that started
during a takeover, or just before its pool, would fail beside a healthy coordinator.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from distributed import Client
from distributed.comm import CommClosedError
from distributed.comm.core import FatalCommClosedError
from distributed.core import ConnectionPool

from elastic_mpi.engine.comm.calls import RetryingCalls
from elastic_mpi.engine.comm.disk import disk_call
from elastic_mpi.transport.scheduler_file import NotReady, read_contact

T = TypeVar("T")

POLL_INTERVAL = 0.5
RETRY_INTERVAL = 0.1


def every_client() -> list[Client]:
    """Find this process's clients by their connection pools.

    Dask itself lists a client only once it has registered.
    """
    # The copy is atomic, and other threads may be adding pools.
    references = ConnectionPool._instances.data.copy()  # type: ignore[attr-defined]
    pools = (reference() for reference in references)
    owners = (pool.server() for pool in pools if pool is not None and pool.server)
    return [each for each in owners if isinstance(each, Client)]


def client_starting_at(address: str) -> Client | None:
    """Return the client that is dialling, if it is new and got this address from a file."""
    callers: list[Any] = [
        client
        for client in every_client()
        if getattr(client.scheduler, "addr", None) == address
        and client.loop.asyncio_loop is asyncio.get_running_loop()  # type: ignore[union-attr]
    ]
    if len(callers) != 1 or isinstance(callers[0].scheduler, RetryingCalls):
        return None
    return callers[0] if callers[0].scheduler_file and callers[0].status == "connecting" else None


async def dial_current_address(client: Client, dial: Callable[[str], Coroutine[Any, Any, T]]) -> T:
    """Dial the address that the file names now, once. Dask retries, and bounds the retries."""
    calls: Any = client.scheduler
    address = await _read_address(client)
    dialled = await _unless_replaced(client, address, dial(address))
    calls.addr = address
    return dialled


async def greet_current_address(
    client: Client,
    address: str,
    greet: Callable[[], Coroutine[Any, Any, T]],
    redial: Callable[[str], Coroutine[Any, Any, None]],
) -> T:
    """Greet the coordinator, and dial again if it ends between accepting and answering.

    Dask would not retry in that case.
    """
    deadline = time.monotonic() + client._timeout

    async def again(address: str) -> T:
        await redial(address)
        return await greet()

    greeting = _unless_replaced(client, address, greet())
    while True:
        try:
            return await greeting
        except OSError as error:
            if isinstance(error, FatalCommClosedError) or time.monotonic() > deadline:
                raise
        await asyncio.sleep(RETRY_INTERVAL)
        greeting = dial_current_address(client, again)


async def _unless_replaced(client: Client, address: str, call: Coroutine[Any, Any, T]) -> T:
    """Await a call, but fail it when the file names another address.

    A node that is down does not even refuse a connection.
    """

    async def wait_for_replacement() -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            if await _read_address(client) != address:
                return

    calling = asyncio.create_task(call)
    watching = asyncio.create_task(wait_for_replacement())
    try:
        await asyncio.wait([calling, watching], return_when=asyncio.FIRST_COMPLETED)
        if calling.done():
            return calling.result()
        watching.result()
        raise CommClosedError(f"the coordinator at {address} has been replaced")
    finally:
        calling.cancel()
        watching.cancel()


async def _read_address(client: Client) -> str:
    calls: Any = client.scheduler
    path = Path(str(client.scheduler_file))
    try:
        named = await disk_call(lambda: read_contact(path).address)
    except NotReady:
        return str(calls.addr)
    return named if _scheme(named) == _scheme(calls.addr) else str(calls.addr)


def _scheme(address: str) -> str:
    return address.partition("://")[0]
