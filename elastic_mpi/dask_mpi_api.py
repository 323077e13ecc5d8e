"""Implements dask-mpi's Python interface, in which one MPI job is both a pool and its client."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

from dask_mpi import WorldTooSmallException, send_close_signal

from elastic_mpi.engine.comm import script_end
from elastic_mpi.startup.script_rank import (
    ScriptRank,
    abort_at_exit,
    abort_on_uncaught_exception,
    or_world,
)

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

__all__ = ["WorldTooSmallException", "execute", "initialize", "send_close_signal"]


def initialize(
    interface: str | None = None,
    nthreads: int | None = 1,
    local_directory: str | PathLike[str] | None = None,
    memory_limit: str | float | None = "auto",
    nanny: bool | None = None,
    dashboard: bool = True,
    dashboard_address: str | None = None,
    protocol: str | None = None,
    worker_class: str | None = None,
    worker_options: Mapping[str, Any] | None = None,
    comm: Intracomm | None = None,
    exit: bool = True,
    *,
    scheduler_file: str | PathLike[str] | None = None,
    **settings: Any,
) -> bool:
    """Make a pool of this job's ranks. Call it on all of them.

    Rank 0 runs the coordinator, and ranks 2 and up run workers that are named by their rank.
    Rank 1 returns `True` and goes on with the script, in which a bare `Client()` finds the pool.
    The pool stops when the script ends.

    Parameters
    ----------
    nanny
        `False` runs each worker in its rank's own process, for tasks that use MPI. So does a
        script that has started threads, since a fork would lack them.
    comm
        The communicator to use in place of `COMM_WORLD`. MPI is never finalised.
    exit
        With `False` the other ranks return `False` when the pool has stopped, instead of exiting.
        The client then calls `send_close_signal` when it has finished.
    scheduler_file
        Where to publish the pool, so that `elastic-mpi --no-scheduler` sections can join it.
    **settings
        Any other setting, such as `lost_after="1m"`. These and the remaining arguments mean what
        the flags of the same names mean.
    """
    comm = or_world(comm)
    if comm.size < 3:
        raise WorldTooSmallException(
            f"Not enough MPI ranks to start cluster, found {comm.size}, "
            "needs at least 3, one each for the scheduler, client and a worker."
        )
    settings.update(
        interface=interface,
        nthreads=nthreads,
        local_directory=local_directory,
        memory_limit=memory_limit,
        nanny=nanny,
        dashboard=dashboard,
        dashboard_address=dashboard_address,
        protocol=protocol,
        worker_class=worker_class,
        worker_options=worker_options,
        scheduler_file=scheduler_file,
        scheduler=True,
        scheduler_rank=0,
        exclusive_workers=True,
    )
    abort_on_uncaught_exception()
    rank = ScriptRank(comm, settings, client_rank=1, may_exit=exit)
    if comm.rank != 1:
        rank.serve()
        if exit:
            sys.exit()
        return False
    rank.await_pool()
    # This holds with exit=False too, where a script that never closes the pool would hang its job.
    atexit.register(rank.stop_pool)
    return True


def execute(
    client_function: Callable[..., object] | None = None,
    client_args: Sequence[Any] = (),
    client_kwargs: Mapping[str, Any] | None = None,
    client_rank: int = 1,
    scheduler: bool = True,
    scheduler_rank: int = 0,
    scheduler_address: str | None = None,
    scheduler_port: int | None = None,
    scheduler_file: str | PathLike[str] | None = None,
    interface: str | None = None,
    nthreads: int | None = 1,
    local_directory: str | PathLike[str] | None = "",
    memory_limit: str | float | None = "auto",
    nanny: bool | None = None,
    dashboard: bool = True,
    dashboard_address: str | None = None,
    protocol: str | None = None,
    exclusive_workers: bool = True,
    worker_class: str | None = None,
    worker_options: Mapping[str, Any] | None = None,
    worker_name: str | None = None,
    comm: Intracomm | None = None,
    **settings: Any,
) -> None:
    """Make a pool of this job's ranks and call a function on one of them. Call it on all.

    It returns on every rank when the function has ended, which stops the pool. What the function
    raises is raised on its rank.

    Parameters
    ----------
    client_function, client_args, client_kwargs
        What to call, on `client_rank`. In it a bare `Client()` finds the pool. With no function
        the pool runs until something stops it.
    scheduler
        With `False` the ranks join the pool at `scheduler_address` or `scheduler_file`.
    exclusive_workers
        With `False` the coordinator's and the client's ranks run workers too.
    worker_name
        Workers are called `{worker_name}-{rank}`, or by their rank alone.

    The other arguments are those of `initialize`.
    """
    comm = or_world(comm)
    needed = 1 + max(client_rank, scheduler_rank, exclusive_workers)
    if comm.size < needed:
        raise WorldTooSmallException(
            f"Not enough MPI ranks to start cluster with exclusive_workers={exclusive_workers} and "
            f"scheduler_rank={scheduler_rank}, found {comm.size} MPI ranks but needs {needed}."
        )
    if not (scheduler or scheduler_address or scheduler_file):
        raise ValueError(
            "Must provide scheduler_address or scheduler_file if executing with scheduler=False"
        )
    settings.update(
        scheduler=scheduler,
        scheduler_rank=scheduler_rank,
        scheduler_address=None if scheduler else scheduler_address,
        scheduler_port=scheduler_port,
        scheduler_file=scheduler_file if scheduler or not scheduler_address else None,
        interface=interface,
        nthreads=nthreads,
        local_directory=local_directory,
        memory_limit=memory_limit,
        nanny=nanny,
        dashboard=dashboard,
        dashboard_address=dashboard_address,
        protocol=protocol,
        exclusive_workers=exclusive_workers,
        worker_class=worker_class,
        worker_options=worker_options,
    )
    settings.setdefault("name", worker_name or None)
    abort_on_uncaught_exception()
    client = client_rank if callable(client_function) else None
    rank = ScriptRank(comm, settings, client_rank=client, prefix=worker_name)
    if client_function is None or comm.rank != client:
        rank.serve()
        return

    def call() -> None:
        try:
            rank.await_pool()
            client_function(*client_args, **(client_kwargs or {}))
        except BaseException as error:
            if not isinstance(error, SystemExit) or error.code:
                script_end.report_failure()  # The script may catch this, and exit with 0.
            raise
        finally:
            rank.stop_pool()

    try:
        if rank.world.leads or rank.world.works:
            rank.serve_beside(call)
        else:
            call()
    except SystemExit as ending:
        abort_at_exit(ending)
        raise
