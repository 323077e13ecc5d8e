"""What a rank holds of its worker, and the worker that runs in the rank's own process."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable

from elastic_mpi.core.messages import WorkerEnded
from elastic_mpi.core.text import one_line, shorten
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.shared_state import SharedState

# Runs a worker until it closes, or the socket does, and returns why. Once the worker has joined
# the pool it calls back with its scratch folder.
WorkerMain = Callable[[SharedState, socket.socket, Callable[[str], None]], str]


class WorkerHandle(ABC):
    def __init__(self, serial: int) -> None:
        self.serial = serial
        self.shared = SharedState()
        self.born_at = time.monotonic()
        self.scratch: str | None = None  # known once it has joined the pool
        self.closed: str | None = None
        self.failure: str | None = None
        self.closing_since: float | None = None
        self.signalled_at: float | None = None  # when it got a SIGTERM of its own
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(False)
        self._heard = b""
        self._listening = True

    @abstractmethod
    def poll(self) -> WorkerEnded | None:
        """Take in the news. Once this has told of the worker's end, the handle is spent."""

    @abstractmethod
    def kill(self, how: str, cause: str) -> None: ...

    def descriptors(self) -> list[int]:
        """Readable when `poll` has news."""
        return [self._ours.fileno()] if self._listening else []

    def close(self) -> None:
        """Ask the worker to close."""
        if self.closing_since is None:
            self.closing_since = time.monotonic()
            with contextlib.suppress(OSError):  # it has ended already
                self._ours.shutdown(socket.SHUT_WR)

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while data := self._ours.recv(65536):
                self._heard += data
            self._listening = False
        *lines, self._heard = self._heard.split(b"\n")
        for line in lines:
            setattr(self, *json.loads(line))

    def _release(self) -> None:
        self._ours.close()

    def _serve(self, main: WorkerMain) -> int:
        """The worker's side."""

        def tell(name: str, value: str) -> None:
            with contextlib.suppress(OSError):  # the rank has given up on it
                self._theirs.sendall(json.dumps([name, value]).encode() + b"\n")

        try:
            tell("closed", main(self.shared, self._theirs, lambda folder: tell("scratch", folder)))
        except Exception as error:
            cause = error.__cause__ or error  # Dask wraps whatever fails a start
            if not isinstance(cause, ElasticMPIError):
                traceback.print_exception(cause)
            tell("failure", shorten(one_line(f"{type(cause).__name__}: {cause}"), 1000))
            return 1
        return 0


class WorkerThread(WorkerHandle):
    """For --no-nanny. Its tasks share the rank's MPI, and their crash is the rank's."""

    def __init__(self, serial: int, main: WorkerMain) -> None:
        super().__init__(serial)
        self._abandoned = False
        threading.Thread(target=self._run, args=(main,), name="worker", daemon=True).start()

    def _run(self, main: WorkerMain) -> None:
        with self._theirs:
            self._serve(main)

    def kill(self, how: str, cause: str) -> None:
        self.close()
        self._abandoned = True  # a thread cannot be killed

    def poll(self) -> WorkerEnded | None:
        self._listen()
        if self._listening and not self._abandoned:
            return None
        self._release()
        if self.closed or self.closing_since is not None:
            return WorkerEnded(self.serial, "closed", self.closed or "its rank closed the worker")
        cause = self.failure or "a task called sys.exit()"
        return WorkerEnded(self.serial, "exited", cause, self.shared.running())
