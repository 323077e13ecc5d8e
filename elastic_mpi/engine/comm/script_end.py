"""Tells each pool with --resume, as the user's script exits, whether the script has failed.

A client closes in the same way after an exception as after a success, so a pool cannot tell. Dask
loads this package for the pool's protocol, which is why scripts need no change.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import secrets
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distributed.comm.core import connect

from elastic_mpi.engine import wire
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.results import discarding
from elastic_mpi.transport.lock import hold_lock
from elastic_mpi.transport.scheduler_file import probe_port

TIMEOUT = 20.0

_TOKEN = secrets.token_hex(8)
# This has the address of each pool, and where its files are.
_pools: dict[str, tuple[str, Mapping[str, str]]] = {}


def process_name() -> str:
    """Return the name by which pools know this script."""
    return f"{_TOKEN}-{os.getpid()}"


def follow(predecessor: str | None, comm: Any) -> None:
    """Report to the pool behind `comm` at exit, in place of its predecessor.

    Each call moves the report to the front of the exit handlers, so that it comes before any that
    stops the pool.
    """
    _pools.pop(predecessor or "", None)
    if wire.RESUMES in comm.remote_info:
        name = comm.remote_info.get(wire.LINKS, {}).get("pool", comm.numeric_address)
        _pools[name] = comm.numeric_address, comm.remote_info[wire.RESUMES]
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)


def _at_exit() -> None:
    # An uncaught exception sets `sys.last_value`.
    report(succeeded=getattr(sys, "last_value", None) is None)


def report(*, succeeded: bool) -> None:
    """Tell each followed pool how the script has ended, and print what it answers."""
    while _pools:
        _, (address, pool) = _pools.popitem()
        try:
            text = (
                _tell_pool(address, succeeded)
                if probe_port(address) is None
                else _settle_on_disk(pool, succeeded)
            )
        except (OSError, ElasticMPIError) as error:
            text = (
                f"The pool at {address} was not told that this script has ended ({error!r}), so "
                "its next run may reuse the results. 'elastic-mpi discard' deletes them."
            )
        if text:
            with contextlib.suppress(OSError, ValueError):  # The terminal has gone.
                print(f"elastic-mpi: {text}", file=sys.stderr)


def _tell_pool(address: str, succeeded: bool) -> str | None:
    async def call() -> str | None:
        async with asyncio.timeout(TIMEOUT):
            comm = await connect(address)
            try:
                await comm.write(wire.script_ended(process_name(), succeeded))
                answer = await comm.read()
                return answer if isinstance(answer, str) else None
            finally:
                comm.abort()

    return asyncio.run(call())


def _settle_on_disk(pool: Mapping[str, str], succeeded: bool) -> str | None:
    """Settle the script's results when the pool has ended first, as after `client.shutdown()`."""
    if not os.path.isdir(pool.get("state", "")):
        return None
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(Path(pool["lock"])))
        except ElasticMPIError:  # A successor has the results, and offers them for reuse.
            return None
        counts = discarding.settle_claims(Path(pool["state"]), process_name(), succeeded=succeeded)
    return discarding.left_behind(counts) if counts["bytes"] and not succeeded else None


os.register_at_fork(after_in_child=_pools.clear)
