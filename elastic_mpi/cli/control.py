"""`wait`, `stop` and `drain`: the short commands that job scripts send to a pool."""

from __future__ import annotations

import math
import time
from pathlib import Path

import click

from elastic_mpi import values
from elastic_mpi.cli.options import Parsed, settings_options
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.settings import Settings
from elastic_mpi.transport.claim import refuse_if_live
from elastic_mpi.transport.control import Unreachable, request
from elastic_mpi.transport.keys import KeyMissing
from elastic_mpi.transport.scheduler_file import (
    Contact,
    NotReady,
    read_contact,
    read_stop_marker,
    write_stop_marker,
)
from elastic_mpi.units import format_duration

PING_SECONDS = 2.0  # short, so that a stale file is soon read again
QUIET_SECONDS = 1.0  # a shorter wait is not worth a line
STOP_SECONDS = 60.0


@click.command(epilog="Example:  elastic-mpi wait --workers 100 --timeout 2h && python sweep.py")
@click.option(
    "--workers", type=Parsed(values.COUNT), default=0, help="Also wait for this many workers."
)
@click.option(
    "--timeout",
    type=Parsed(values.DURATION),
    help="Fail after this long.  [default: --death-timeout for the pool, none for its workers]",
)
@settings_options("scheduler_file", "death_timeout")
def wait(settings: Settings, workers: int, timeout: float | None) -> None:
    """Block until the pool is live.

    A Dask client reads the scheduler file only once, and may find the file of an earlier run.
    """
    path = _file(settings)
    earlier_stop = read_stop_marker(path)
    began = live_at = time.monotonic()
    said = None
    while True:
        left = math.inf if timeout is None else began + timeout - time.monotonic()
        try:
            patience = min(max(left, 0.5), PING_SECONDS)
            present = request(_contact(path), "ping", timeout=patience)["workers"]
        except (NotReady, KeyMissing, Unreachable) as error:
            awaited = f"the pool: {str(error).rstrip('.')}"
        else:
            if present >= workers:
                return
            awaited = f"{workers} workers: {present} so far"
            live_at = time.monotonic()

        now = time.monotonic()
        if read_stop_marker(path) not in (None, earlier_stop):
            raise ElasticMPIError(f"The pool on {path} was stopped during the wait.")
        if timeout is None:
            expired = now - live_at >= settings.death_timeout
        else:
            expired = now - began >= timeout
        if expired:
            raise ElasticMPIError(
                f"Gave up after {format_duration(now - began)} of waiting for {awaited}. "
                "Check that its jobs are running, or raise --timeout."
            )
        if awaited != said and now - began >= QUIET_SECONDS:
            click.echo(f"elastic-mpi: waiting for {awaited}", err=True)
            said = awaited
        time.sleep(min(0.05 + (now - began) / 50, 2.0))


@click.command()
@settings_options("scheduler_file")
def stop(settings: Settings) -> None:
    """End the pool and all its sections, and wait until it has gone.

    Sections that are still queued exit as soon as they start. If no pool is running, that is all
    it does, and it succeeds.
    """
    path = _file(settings)
    try:
        contact = _contact(path)
        # This tells a dead coordinator at once, where a request would have to time out.
        if not _is_live(path):
            raise NotReady(f"the coordinator named in {path} has gone")
    except NotReady as error:
        if _is_live(path):
            raise ElasticMPIError(f"Cannot stop it: {error}. Use client.shutdown().") from None
        _mark_stopped(path)
        click.echo(f"No pool is running: {error}. Its waiting and queued sections will exit.")
        return

    request(contact, "stop")
    # A job script's end would kill a coordinator that is still cancelling jobs and saving.
    deadline = time.monotonic() + STOP_SECONDS
    while _is_published(contact, path):
        if time.monotonic() > deadline:
            raise ElasticMPIError(
                f"The pool began to stop, but has not finished after {STOP_SECONDS:.0f}s. "
                f"See the log of its coordinator, process {contact.pid} on {contact.host}."
            )
        time.sleep(0.05)
    click.echo("The pool has stopped.")


@click.command(epilog="Example:  elastic-mpi drain section2")
@click.argument("section")
@settings_options("scheduler_file")
def drain(settings: Settings, section: str) -> None:
    """Let a section finish its running tasks, save their results and leave.

    SECTION is a name or a job id, as 'elastic-mpi status' shows them.
    """
    try:
        contact = _contact(_file(settings))
    except NotReady as error:
        raise ElasticMPIError(f"No pool is running: {error}. Check --scheduler-file.") from None
    drained = request(contact, "drain", section=section)["sections"]
    click.echo(f"Draining {', '.join(drained)}.")


def _file(settings: Settings) -> Path:
    assert settings.scheduler_file is not None  # the flag has a default
    return settings.scheduler_file


def _contact(path: Path) -> Contact:
    contact = read_contact(path)
    if contact.control is None:
        raise NotReady(f"{path} was written by a stock Dask scheduler, not by elastic-mpi")
    return contact


def _is_live(path: Path) -> bool:
    try:
        refuse_if_live(path)
    except ElasticMPIError:
        return True
    return False


def _is_published(contact: Contact, path: Path) -> bool:
    try:
        return read_contact(path).pool == contact.pool
    except NotReady:
        return False


def _mark_stopped(path: Path) -> None:
    try:
        write_stop_marker(path, "elastic-mpi stop")
    except OSError as error:
        raise ElasticMPIError(
            f"No pool is running on {path}, and no stop marker can be left there: "
            f"{error.strerror}. Check --scheduler-file."
        ) from None
