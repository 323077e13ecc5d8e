"""Leads a starting client from a stale scheduler file to the coordinator that writes it next.

Dask reads the file once, and dials that address until it times out. So a script that started
during a takeover, or just before its pool, would fail beside a healthy coordinator.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from distributed import Client
from distributed.comm import Comm, CommClosedError
from distributed.core import ConnectionPool

from elastic_mpi.engine.comm.calls import PatientCalls
from elastic_mpi.transport.scheduler_file import NotReady, read_contact

GLANCE = 0.5


def every_client() -> list[Client]:
    """By their pools of connections, as Dask lists a client only once it has registered."""
    references = ConnectionPool._instances.data.copy()  # type: ignore[attr-defined]  # atomic
    pools = (reference() for reference in references)
    owners = (pool.server() for pool in pools if pool is not None and pool.server)
    return [each for each in owners if isinstance(each, Client)]


def client_starting_at(address: str) -> Client | None:
    """The one that makes this call, if it is new and has its address from a scheduler file."""
    callers: list[Any] = [
        client
        for client in every_client()
        if getattr(client.scheduler, "addr", None) == address
        and client.loop.asyncio_loop is asyncio.get_running_loop()  # type: ignore[union-attr]
    ]
    if len(callers) != 1 or isinstance(callers[0].scheduler, PatientCalls):
        return None
    return callers[0] if callers[0].scheduler_file and callers[0].status == "connecting" else None


async def dial_as_its_file_says(
    client: Client, dial: Callable[[str], Coroutine[Any, Any, Comm]]
) -> Comm:
    """One try. Dask makes the next, and bounds them all."""
    calls: Any = client.scheduler

    def named_now() -> str:
        try:
            named = read_contact(Path(str(client.scheduler_file))).address
        except NotReady:
            return str(calls.addr)
        return named if _scheme(named) == _scheme(calls.addr) else str(calls.addr)

    dialling = asyncio.create_task(dial(address := named_now()))
    try:
        # A node that is down does not even refuse.
        while not (await asyncio.wait([dialling], timeout=GLANCE))[0]:
            if named_now() != address:
                raise CommClosedError(f"the coordinator at {address} has been replaced")
    finally:
        dialling.cancel()
    comm = dialling.result()
    calls.addr = address
    return comm


def _scheme(address: str) -> str:
    return address.partition("://")[0]
