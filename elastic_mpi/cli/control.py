"""Defines `wait`, `stop`, `drain`, `unban` and `keep-limit`, the short commands to a pool."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from elastic_mpi.cli.options import Parsed, settings_options
from elastic_mpi.config import values
from elastic_mpi.config.settings import Settings, read
from elastic_mpi.core.results.limit import SMALLEST
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.retries import Retries
from elastic_mpi.transport.control import request
from elastic_mpi.transport.remote import read_pool_contact, stop_pool, wait_for_pool
from elastic_mpi.transport.scheduler_file import (
    Contact,
    Missing,
    NotReady,
    find_contact,
    is_listening,
    read_contact,
    write_stop_marker,
)

DISK_TIMEOUT = 5.0
REPORT_WAIT_AFTER = 1.0  # A shorter wait is not worth a line of output.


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
    """Wait until the pool is running.

    Put this before a script whose pool may still be in the queue. If an earlier pool has left its
    scheduler file behind, a Dask client alone gives up after 30 s.
    """
    reported = None

    def report(awaited: str, seconds: float) -> None:
        nonlocal reported
        if awaited != reported and seconds >= REPORT_WAIT_AFTER:
            click.echo(f"elastic-mpi: waiting for {awaited}", err=True)
            reported = awaited

    wait_for_pool(
        _scheduler_file(settings),
        death_timeout=settings.death_timeout,
        workers=workers,
        timeout=timeout,
        report=report,
    )


@click.command()
@settings_options("scheduler_file")
def stop(settings: Settings) -> None:
    """End the pool and all its sections, and wait until it has gone.

    Jobs that are still queued will exit as soon as they start. The command also arranges that, and
    succeeds, if no pool is running.
    """
    path = _scheduler_file(settings)
    try:
        found = Retries(DISK_TIMEOUT).call(find_contact, path, must_know=True)
        contact = found or read_contact(path)  # The second call says why there is none.
        if not is_listening(contact):
            raise NotReady(f"the coordinator named in {path} does not answer", Missing.ANSWER)
    except NotReady as error:
        _leave_stop_marker(path)
        click.echo(f"No pool is running: {error}. Its waiting and queued sections will exit.")
        return
    except OSError as error:
        raise ElasticMPIError(f"Cannot read {path}: {error.strerror}. Try again.") from None
    stop_pool(contact, path)
    click.echo("The pool has stopped.")


@click.command(epilog="Example:  elastic-mpi drain section2")
@click.argument("section")
@settings_options("scheduler_file")
def drain(settings: Settings, section: str) -> None:
    """Let a section finish its running tasks, save their results and leave.

    SECTION is a name or a job id, as 'elastic-mpi status' shows them.
    """
    drained = request(_live_pool(settings), "drain", section=section)["sections"]
    click.echo(f"Draining {', '.join(drained)}.")


@click.command(epilog="Example:  elastic-mpi unban node12")
@click.argument("hosts", metavar="[HOST]...", nargs=-1)
@settings_options("scheduler_file")
def unban(settings: Settings, hosts: tuple[str, ...]) -> None:
    """Let sections use a banned host again. Without HOST, lift every ban.

    The pool bans a host on which tasks keep failing that succeed elsewhere. 'elastic-mpi status'
    shows which hosts are banned.
    """
    lifted = request(_live_pool(settings), "unban", hosts=list(hosts))["hosts"]
    click.echo(f"Sections may use {', '.join(lifted)} again." if lifted else "No host is banned.")


@click.command(epilog="Example:  elastic-mpi keep-limit 500GB")
@click.argument("size", metavar="[SIZE|auto]", required=False)
@settings_options("scheduler_file")
def keep_limit(settings: Settings, size: str | None) -> None:
    """Change the --keep-limit of a running pool, and show what uses it.

    Under a lower limit the pool deletes the copies that save least work. Checkpoints, scattered
    data and the data of shuffles stay. Without SIZE, nothing changes.
    """
    change: dict[str, Any] = {}
    if size is not None:
        change["limit"] = read(values.SIZE_OR_AUTO, "The limit", size)
        if size.strip().isdecimal() and 0 < int(size) < SMALLEST:
            raise ElasticMPIError(f"The limit {size} would be in bytes. Write it like {size}GB.")
    click.echo(f"The pool has {request(_live_pool(settings), 'keep-limit', **change)['room']}.")


def _live_pool(settings: Settings) -> Contact:
    try:
        return read_pool_contact(_scheduler_file(settings))
    except NotReady as error:
        raise ElasticMPIError(f"No pool is running: {error}. Check --scheduler-file.") from None


def _scheduler_file(settings: Settings) -> Path:
    assert settings.scheduler_file is not None  # The flag has a default.
    return settings.scheduler_file


def _leave_stop_marker(path: Path) -> None:
    try:
        write_stop_marker(path, "elastic-mpi stop")
    except OSError as error:
        raise ElasticMPIError(
            f"No pool is running on {path}, and no stop marker can be left there: "
            f"{error.strerror}. Check --scheduler-file."
        ) from None
