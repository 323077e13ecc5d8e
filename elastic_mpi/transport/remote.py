"""Waits for a pool and stops it, from a process that is not its coordinator."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from pathlib import Path

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.control import Unreachable, request
from elastic_mpi.transport.keys import KeyMissing
from elastic_mpi.transport.scheduler_file import (
    Contact,
    NotReady,
    is_listening,
    read_contact,
    read_stop_marker,
)

PING_TIMEOUT = 2.0  # It is short, so that a stale file is soon read again.
STOP_TIMEOUT = 60.0


def read_pool_contact(path: Path) -> Contact:
    """Read a scheduler file, which must name a pool and not a stock Dask scheduler."""
    contact = read_contact(path)
    if contact.control is None:
        raise NotReady(f"{path} was written by a stock Dask scheduler, not by elastic-mpi")
    return contact


def wait_for_pool(
    path: Path,
    *,
    death_timeout: float,
    workers: int = 0,
    timeout: float | None = None,
    report: Callable[[str, float], None] = lambda awaited, seconds: None,
) -> Contact:
    """Block until the pool answers and has that many workers.

    Without a `timeout` only the wait for a coordinator is limited: jobs may queue for days.
    """
    earlier_stop = read_stop_marker(path)
    began = time.monotonic()
    live_at = began
    while True:
        left = math.inf if timeout is None else began + timeout - time.monotonic()
        try:
            contact = read_pool_contact(path)
            present = request(contact, "ping", timeout=min(max(left, 0.5), PING_TIMEOUT))["workers"]
        except (NotReady, KeyMissing, Unreachable) as error:
            awaited = f"the pool: {str(error).rstrip('.')}"
        else:
            if present >= workers:
                return contact
            awaited = f"{counted(workers, 'worker')}: {present} so far"
            live_at = time.monotonic()

        now = time.monotonic()
        if read_stop_marker(path) not in (None, earlier_stop):
            raise ElasticMPIError(f"The pool on {path} was stopped during the wait.")
        if now - live_at >= death_timeout if timeout is None else now - began >= timeout:
            flag = "--death-timeout" if timeout is None else "--timeout"
            raise ElasticMPIError(
                f"Gave up after {format_duration(now - began)} of waiting for {awaited}. "
                f"Check that its jobs are running, or raise {flag}."
            )
        report(awaited, now - began)
        time.sleep(min(0.05 + (now - began) / 50, 2.0))


def stop_pool(contact: Contact, path: Path | None) -> None:
    """Stop a pool and wait until it has gone, or the job's end could kill it while it saves."""
    request(contact, "stop")
    deadline = time.monotonic() + STOP_TIMEOUT
    while is_listening(contact) or (path and _is_published(contact, path)):
        if time.monotonic() > deadline:
            raise ElasticMPIError(
                f"The pool began to stop, but has not finished after {STOP_TIMEOUT:.0f}s. "
                f"See the log of its coordinator, process {contact.pid} on {contact.host}."
            )
        time.sleep(0.05)


def _is_published(contact: Contact, path: Path) -> bool:
    try:
        return read_contact(path).pool == contact.pool
    except NotReady:
        return False
