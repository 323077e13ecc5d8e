"""Lets each pool that reuses results know how the user's script has ended.

A client closes in the same way after an exception as after a success, so a pool cannot tell. The
script therefore leaves its exit code in the state folder, which needs no running coordinator. Dask
loads this package for the pool's protocol, which is why scripts need no change.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import secrets
import sys
from pathlib import Path
from typing import Any, NamedTuple

from distributed.comm.core import connect

from elastic_mpi.engine import wire
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.processes import exit_code
from elastic_mpi.store.results import discarding, exit_codes
from elastic_mpi.transport.lock import hold_lock
from elastic_mpi.transport.scheduler_file import probe_port

TIMEOUT = 20.0

_TOKEN = secrets.token_hex(8)


class _Pool(NamedTuple):
    address: str
    lock: str | None  # This is its scheduler file.
    flag: str  # It reuses results because of this.


_pools: dict[Path, _Pool] = {}  # This has the latest coordinator of each state folder.


def process_name() -> str:
    """Return the name by which pools know this script."""
    return f"{_TOKEN}-{os.getpid()}"


def campaign_name() -> str:
    """Return the name that this script shares with its restarts in later jobs, if it has any."""
    return os.environ.get("ELASTIC_MPI_CAMPAIGN", "")


def follow(comm: Any) -> None:
    """Report to the pool behind `comm` at exit, if it asks for that.

    Each call moves the report to the front of the exit handlers, so that it comes before any that
    stops the pool.
    """
    if told := comm.remote_info.get(wire.RESUMES):
        _pools[Path(told["state"])] = _Pool(comm.numeric_address, told["lock"], told["flag"])
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)


def _at_exit() -> None:
    # To leave a prompt or to restart a notebook's kernel gives the exit code 0, and means nothing.
    if hasattr(sys, "ps1") or sys.flags.inspect:
        return
    if getattr(sys, "last_value", None) is not None:  # An uncaught exception sets this.
        report_failure()
    for state, pool in _pools.items():
        _leave_exit_code(state, pool)


def _leave_exit_code(state: Path, pool: _Pool) -> None:
    try:
        exit_code.write_at_exit(exit_codes.open_for(state, process_name()))
    except OSError as error:
        # A folder that has gone with its pool has no results. A live one may be on another host.
        if os.path.isdir(state) or probe_port(pool.address) is None:
            _say(
                f"Cannot note in {state} how this script has ended ({error.strerror}), so the next "
                "run with --resume may reuse its results. 'elastic-mpi discard' deletes them."
            )


def report_failure() -> None:
    """Tell the user what the script leaves in each pool. No exit code makes it a success now."""
    while _pools:
        state, pool = _pools.popitem()
        try:
            is_live = probe_port(pool.address) is None
            text = _tell_pool(pool.address) if is_live else _left_on_disk(state, pool)
        except (OSError, ElasticMPIError) as error:
            text = f"The pool at {pool.address} cannot say what this script leaves ({error!r})."
        if text:
            _say(text)


def _say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The terminal has gone.
        print(f"elastic-mpi: {text}", file=sys.stderr)


def _tell_pool(address: str) -> str | None:
    async def call() -> str | None:
        async with asyncio.timeout(TIMEOUT):
            comm = await connect(address)
            try:
                await comm.write(wire.script_failed(process_name()))
                answer = await comm.read()
                return answer if isinstance(answer, str) else None
            finally:
                comm.abort()

    return asyncio.run(call())


def _left_on_disk(state: Path, pool: _Pool) -> str | None:
    """Describe the script's results when the pool has ended first, as after `client.shutdown()`."""
    if pool.lock is None or not os.path.isdir(state):
        return None
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(hold_lock(Path(pool.lock)))
        except ElasticMPIError:  # A successor has the results, and its log tells of them.
            return None
        counts = discarding.tally_of_script(state, process_name())
    return discarding.left_behind(counts, pool.flag) if counts["bytes"] else None


os.register_at_fork(after_in_child=_pools.clear)
