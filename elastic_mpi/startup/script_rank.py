"""Runs one rank of a script that calls `initialize` or `execute`."""

from __future__ import annotations

import dataclasses
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import dask.config
from dask_mpi import send_close_signal

from elastic_mpi.code.loading import modules
from elastic_mpi.config.settings import Settings
from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.engine.client.clients import close_clients
from elastic_mpi.engine.compat.probe import require_dask
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.startup.world import World, meet
from elastic_mpi.site.checks import refusal
from elastic_mpi.startup.process import run_rank
from elastic_mpi.transport.control import request
from elastic_mpi.transport.remote import stop_pool, wait_for_pool
from elastic_mpi.transport.scheduler_file import Contact, is_listening

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm


class ScriptRank:
    """This process's part in a script's pool. All ranks must construct it together."""

    def __init__(
        self,
        comm: Intracomm,
        arguments: dict[str, Any],
        *,
        client_rank: int | None,
        prefix: str | None = None,
        may_exit: bool = True,
    ) -> None:
        modules.watch()  # All ranks do this at once, so that they have the same sources.
        self._comm = comm
        self._may_exit = may_exit
        self._worker_name = f"{prefix}-{comm.rank}" if prefix else comm.rank
        self._contact: Future[Contact | None] = Future()
        self._settings, self.world, self._workers = self._meet(arguments, client_rank)
        if not self._settings.scheduler:
            self._set_contact(None)
        elif not self.world.leads:
            if (contact := comm.bcast(None, root=self._settings.scheduler_rank)) is None:
                raise self._failure(1, "The pool's coordinator could not start.")
            self._set_contact(contact)

    def _meet(
        self, arguments: dict[str, Any], client_rank: int | None
    ) -> tuple[Settings, World, int]:
        try:
            settings = _load_settings(arguments)
            require_dask()
        except ElasticMPIError as error:
            refusal.refuse_together(self._comm, str(error))
            raise self._failure(refusal.BAD_INPUT, str(error)) from None
        passive = [client_rank] if client_rank is not None and settings.exclusive_workers else []
        world = meet(self._comm, settings, passive=passive)
        if world.refused:
            raise self._failure(refusal.BAD_INPUT, "The pool cannot start, as was printed above.")
        return settings, world, sum(self._comm.allgather(world.works))

    def _failure(self, code: int, text: str) -> BaseException:
        """Return the exception to raise for a problem that has been printed already."""
        if not self._may_exit:
            return ElasticMPIError(text)
        if code != refusal.BAD_INPUT or self._comm.size < or_world(None).size:
            abort_at_exit(code)  # Not every rank knows of the problem.
        return SystemExit(code)

    def _set_contact(self, contact: Contact | None) -> None:
        if address := contact.address if contact else self._settings.scheduler_address:
            dask.config.set(scheduler_address=address)
        self._contact.set_result(contact)

    def _announce(self, contact: Contact | None) -> None:
        self._comm.bcast(contact, root=self._comm.rank)
        self._set_contact(contact)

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
                self._announce(None)  # The other ranks are waiting for the contact.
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
            waited = AwakeClock()
            while (
                request(contact, "ping", timeout=settings.death_timeout)["workers"] < self._workers
            ):
                if waited.read(time.monotonic()) > settings.death_timeout:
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
            # A client that is left open would try to reconnect, and log its failures.
            close_clients(contact.address)
            # A Client would need a thread, and Python 3.12 starts none as it exits.
            stop_pool(contact, self._settings.scheduler_file)


def _load_settings(arguments: dict[str, Any]) -> Settings:
    """Load the settings.

    dask-mpi's defaults count as not given, so that Dask's configuration can fill them in.
    """
    given = dict(arguments)
    for name, default in {"local_directory": "", "memory_limit": "auto", "dashboard": True}.items():
        if given[name] == default:
            del given[name]
    if given.get("memory_limit", "auto") is None:
        given["memory_limit"] = 0  # To Dask, None means no limit.
    settings = dataclasses.replace(Settings.load(**given), standby=False)
    if settings.scheduler:
        return dataclasses.replace(settings, scheduler_address=None)
    return settings


def or_world(comm: Intracomm | None) -> Intracomm:
    """Return the given communicator, or `COMM_WORLD`."""
    from mpi4py import MPI  # This import starts MPI.

    return MPI.COMM_WORLD if comm is None else comm


def abort_at_exit(status: int | BaseException) -> None:
    """End the whole job with this process. To finalise would wait for ranks that wait for it."""
    from mpi4py.run import set_abort_status

    set_abort_status(status)


def abort_on_uncaught_exception() -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        abort_at_exit(error)
        previous(kind, error, traceback)

    sys.excepthook = hook
