"""dask-mpi's Python interface: a script under mpirun is a pool and its client in one job."""

from __future__ import annotations

import atexit
import dataclasses
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from os import PathLike
from typing import TYPE_CHECKING, Any

import dask.config
from dask_mpi import WorldTooSmallException, send_close_signal

from elastic_mpi.engine.network import close_clients
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.remote import stop_pool, wait_for_pool
from elastic_mpi.section import refusal
from elastic_mpi.section.world import World, meet
from elastic_mpi.settings import Settings
from elastic_mpi.startup import run_rank
from elastic_mpi.transport.control import request
from elastic_mpi.transport.scheduler_file import Contact, is_listening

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
        `False` runs each worker in its rank's own process, for tasks that use MPI.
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
    comm = _or_world(comm)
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
    _abort_on_uncaught_exception()
    rank = _Rank(comm, settings, client_rank=1, may_exit=exit)
    if comm.rank != 1:
        rank.serve()
        if exit:
            sys.exit()
        return False
    rank.await_pool()
    # Also with exit=False, where a script that ends without closing the pool would hang its job.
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
    comm = _or_world(comm)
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
    _abort_on_uncaught_exception()
    client = client_rank if callable(client_function) else None
    rank = _Rank(comm, settings, client_rank=client, prefix=worker_name)
    if client_function is None or comm.rank != client:
        rank.serve()
        return

    def call() -> None:
        try:
            rank.await_pool()
            client_function(*client_args, **(client_kwargs or {}))
        finally:
            rank.stop_pool()

    try:
        if rank.world.leads or rank.world.works:
            rank.serve_beside(call)
        else:
            call()
    except SystemExit as ending:
        _abort_at_exit(ending)
        raise


class _Rank:
    """This process's part in a script's pool. Making one is collective."""

    def __init__(
        self,
        comm: Intracomm,
        arguments: dict[str, Any],
        *,
        client_rank: int | None,
        prefix: str | None = None,
        may_exit: bool = True,
    ) -> None:
        self._comm, self._may_exit = comm, may_exit
        self._worker_name = f"{prefix}-{comm.rank}" if prefix else comm.rank
        self._contact: Future[Contact | None] = Future()
        self._settings, self.world, self._workers = self._meet(arguments, client_rank)
        if not self._settings.scheduler:
            self._adopt(None)
        elif not self.world.leads:
            if (contact := comm.bcast(None, root=self._settings.scheduler_rank)) is None:
                raise self._failure(1, "The pool's coordinator could not start.")
            self._adopt(contact)

    def _meet(
        self, arguments: dict[str, Any], client_rank: int | None
    ) -> tuple[Settings, World, int]:
        try:
            settings = _load(arguments)
        except ElasticMPIError as error:
            refusal.refuse_together(self._comm, str(error))
            raise self._failure(refusal.BAD_INPUT, str(error)) from None
        passive = [client_rank] if client_rank is not None and settings.exclusive_workers else []
        world = meet(self._comm, settings, passive=passive)
        if world.refused:
            raise self._failure(refusal.BAD_INPUT, "The pool cannot start, as was printed above.")
        return settings, world, sum(self._comm.allgather(world.works))

    def _failure(self, code: int, text: str) -> BaseException:
        """What to raise for a problem that has been printed already."""
        if not self._may_exit:
            return ElasticMPIError(text)
        if code != refusal.BAD_INPUT or self._comm.size < _or_world(None).size:
            _abort_at_exit(code)  # not every rank knows of it
        return SystemExit(code)

    def _adopt(self, contact: Contact | None) -> None:
        if address := contact.address if contact else self._settings.scheduler_address:
            dask.config.set(scheduler_address=address)
        self._contact.set_result(contact)

    def _announce(self, contact: Contact | None) -> None:
        self._comm.bcast(contact, root=self._comm.rank)
        self._adopt(contact)

    def serve(self) -> None:
        """Run the coordinator, the worker or both, until the pool ends."""
        try:
            code = run_rank(
                self._settings,
                self.world,
                contact=None if self.world.leads else self._contact.result(),
                worker_name=self._worker_name,
                announce=self._announce,
            )
        except ElasticMPIError as error:
            code = refusal.refuse(str(error))
        finally:
            if not self._contact.done():
                self._announce(None)  # the other ranks are waiting to hear
        if code:
            raise self._failure(1, f"This rank's part of the pool ended with code {code}.")

    def serve_beside(self, call: Callable[[], None]) -> None:
        """Serve in this thread, which gets the signals, and run the client in another."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                call()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        threading.Thread(target=run, name="client", daemon=True).start()
        self.serve()
        outcome.result()

    def await_pool(self) -> None:
        """Block the client until the pool is there, with this job's workers.

        A short script could otherwise stop the pool before they have found it.
        """
        settings = self._settings
        if contact := self._contact.result():
            deadline = time.monotonic() + settings.death_timeout
            while (
                request(contact, "ping", timeout=settings.death_timeout)["workers"] < self._workers
            ):
                if time.monotonic() > deadline:
                    raise ElasticMPIError(
                        f"This job's {self._workers} workers have not all joined within "
                        "death_timeout. See what their ranks have logged."
                    )
                time.sleep(0.05)
        elif settings.scheduler:
            raise ElasticMPIError("The pool's coordinator could not start.")
        elif settings.scheduler_file:
            contact = wait_for_pool(settings.scheduler_file, death_timeout=settings.death_timeout)
            dask.config.set(scheduler_address=contact.address)

    def stop_pool(self) -> None:
        if not self._settings.scheduler:
            send_close_signal()
        elif (contact := self._contact.result()) and is_listening(contact):
            close_clients(contact.address)  # or one left open would try to reconnect, loudly
            # Not through a Client, which needs a thread, and Python 3.12 starts none as it exits.
            stop_pool(contact, self._settings.scheduler_file)


def _load(arguments: dict[str, Any]) -> Settings:
    """dask-mpi's defaults count as not given, so that Dask's configuration can fill them in."""
    given = dict(arguments)
    for name, default in {"local_directory": "", "memory_limit": "auto", "dashboard": True}.items():
        if given[name] == default:
            del given[name]
    if given.get("memory_limit", "auto") is None:
        given["memory_limit"] = 0  # as in Dask
    settings = Settings.load(**given)
    if settings.scheduler:
        return dataclasses.replace(settings, scheduler_address=None)
    return settings


def _or_world(comm: Intracomm | None) -> Intracomm:
    from mpi4py import MPI  # starts MPI

    return MPI.COMM_WORLD if comm is None else comm


def _abort_at_exit(status: int | BaseException) -> None:
    """End the whole job with this process. To finalise would wait for ranks that wait for it."""
    from mpi4py.run import set_abort_status

    set_abort_status(status)


def _abort_on_uncaught_exception() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        _abort_at_exit(error)
        previous(kind, error, traceback)

    sys.excepthook = hook
