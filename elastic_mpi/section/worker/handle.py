"""A rank's handle on its worker, and the kind of worker that runs in the rank's own process."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import socket
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable

import msgspec

from elastic_mpi.core.pool.messages import WorkerEnded
from elastic_mpi.core.pool.reasons import Death, EndReason
from elastic_mpi.core.pool.worker_lease import WorkerLease
from elastic_mpi.core.text import one_line, shorten
from elastic_mpi.engine.wire import Home
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.section.worker.shared_state import SharedState
from elastic_mpi.section.worker.stacks import own_stacks
from elastic_mpi.site.jobs import job_steps
from elastic_mpi.site.processes import process_tree
from elastic_mpi.site.processes.fence import Fence

# This runs a worker until the worker or the socket closes, and returns why. Once the worker has
# joined the pool, it calls back with its scratch folder.
WorkerMain = Callable[[SharedState, socket.socket, Callable[[str], None]], str]

LEASE_EXPIRED = Death(EndReason.EXPIRED, "its job was suspended or cut off for too long")
SRUN_REMEMBERED = 2.0  # A step may get a warning, and end, before the rank gets it.


class WorkerHandle(ABC):
    """A worker as its rank sees it. The worker sends its news over a socket, by `tell`."""

    pid: int

    def __init__(self, serial: int, lease: WorkerLease) -> None:
        self.serial = serial
        self.shared = SharedState()
        self._fence = Fence(lease.ends_at)
        # Its tasks have run these sruns lately. The values say when each was last seen.
        self.sruns: dict[int, float] = {}
        self.born_at = time.monotonic()
        self.is_dismissed = False
        self.signalled_at: float | None = None  # This is when it got a SIGTERM of its own.
        # A warning has reached it, and so perhaps the programs of its tasks.
        self.was_warned = False
        self.is_gone = False  # Nothing is left of it, and the handle is spent.
        # The worker sets these, through `tell`.
        self.scratch: str | None = None  # This is known once it has joined the pool.
        self.closed: str | None = None
        self.failure: str | None = None
        self.disk_full = False  # The failure was for lack of disk space or quota.
        self.stage: str | None = None  # This is what its process has been doing since it closed.
        self._ours, self._theirs = socket.socketpair()
        self._ours.setblocking(False)
        self._heard = b""
        self._listening = True

    @abstractmethod
    def poll(self) -> WorkerEnded | None:
        """Take in the news. Return the worker's end once, and tidy up on later calls."""

    @abstractmethod
    def kill(self, death: Death) -> None:
        """End the worker now. Its end is reported as `death`, unless it had a cause already."""

    @abstractmethod
    def family(self) -> list[int]:
        """Return the pids of its process, and then of all that its tasks have started."""

    @abstractmethod
    def stacks(self, now: float) -> tuple[str, str] | None:
        """Return a dump of all its threads and a remark on it, or None to be asked again."""

    @abstractmethod
    def guard(self, family: list[int]) -> None:
        """Ensure that these processes cannot outlive the lease."""

    def orphans(self) -> set[int]:
        """Find the processes of its tasks that have lost their parents."""
        return set()

    def note_sruns(self, family: list[int], now: float) -> None:
        recent = {pid: at for pid, at in self.sruns.items() if now - at < SRUN_REMEMBERED}
        self.sruns = recent | dict.fromkeys(job_steps.sruns_among(family[1:]), now)

    def follow(self, lease: WorkerLease, now: float) -> None:
        """Renew the fence, or end the worker if it is too late for that."""
        if self.shared.closing and not self.shared.running():
            self._fence.close()
        elif now >= lease.ends_at or self._fence.has_fired:
            self.kill(LEASE_EXPIRED)
        else:
            self._fence.postpone(lease.ends_at)
            self.shared.guards_ms = int(1000 * lease.guard_deadline(now))

    def cut_off(self) -> None:
        """Kill a worker that has no more time to close."""
        self.kill(Death(EndReason.CLOSED, "it did not close in time"))

    @property
    @abstractmethod
    def unfinished(self) -> str | None:
        """Return what a closing worker is busy with, or None once it has ended or is cut off."""

    def descriptors(self) -> list[int]:
        """Return the descriptors that become readable when `poll` has news."""
        return [self._ours.fileno()] if self._listening else []

    @property
    def trickles(self) -> bool:
        """Return whether the worker prints in small pieces just now."""
        return False

    def move_to(self, home: Home, peer: str) -> None:
        """Send the worker to a new coordinator, which knows its rank as `peer`."""
        with contextlib.suppress(OSError):  # It has ended.
            self._ours.send(msgspec.json.encode((home, peer)) + b"\n")

    def close(self) -> None:
        if not self.is_dismissed:
            self.is_dismissed = True
            with contextlib.suppress(OSError):  # It has ended already.
                self._ours.shutdown(socket.SHUT_WR)

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while data := self._ours.recv(65536):
                self._heard += data
            self._listening = False
        *lines, self._heard = self._heard.split(b"\n")
        for line in lines:
            setattr(self, *json.loads(line))

    def _why_not_closed(self) -> str:
        if self.shared.closing:
            return "the teardown of its plugins, preloads and clients"
        return "a task that holds the GIL" if self.shared.running() else "its event loop"


def tell(rank: socket.socket, name: str, value: str | bool) -> None:
    """Set an attribute of the rank's `WorkerHandle`, from the worker's side."""
    with contextlib.suppress(OSError):  # The rank has given up on it.
        rank.sendall(json.dumps([name, value]).encode() + b"\n")


def serve(main: WorkerMain, shared: SharedState, rank: socket.socket) -> bool:
    """Run `main` on the worker's side, and return whether it closed in good order."""
    try:
        tell(rank, "closed", main(shared, rank, lambda folder: tell(rank, "scratch", folder)))
    except Exception as error:
        cause = error.__cause__ or error  # Dask wraps whatever fails a start.
        if not isinstance(cause, ElasticMPIError):
            traceback.print_exception(cause)
        tell(rank, "disk_full", _is_disk_full(error))
        tell(rank, "failure", shorten(one_line(f"{type(cause).__name__}: {cause}"), 1000))
        return False
    return True


def _is_disk_full(error: BaseException) -> bool:
    """Return whether this error, or one that led to it, was for lack of disk space or quota."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__
    numbers = {each.errno for each in chain if isinstance(each, OSError)}
    return not numbers.isdisjoint({errno.ENOSPC, errno.EDQUOT})


class WorkerThread(WorkerHandle):
    """The worker of --no-nanny. Its tasks share the rank's MPI, and their crash is the rank's."""

    def __init__(self, serial: int, main: WorkerMain, lease: WorkerLease) -> None:
        super().__init__(serial, lease)
        self.pid = os.getpid()
        self.guard([self.pid])
        self._spared = set(process_tree.children(self.pid))  # The coordinator may be one of these.
        self._abandoned = False
        threading.Thread(target=self._run, args=(main,), name="worker", daemon=True).start()

    def _run(self, main: WorkerMain) -> None:
        with self._theirs:
            serve(main, self.shared, self._theirs)

    def kill(self, death: Death) -> None:
        self.close()
        self._abandoned = True  # A thread cannot be killed.

    def family(self) -> list[int]:
        started = set(process_tree.children(self.pid)) - self._spared
        return [self.pid, *process_tree.with_descendants(list(started))]

    def guard(self, family: list[int]) -> None:
        self._fence.set_targets(set(family))

    def stacks(self, now: float) -> tuple[str, str]:
        return own_stacks(), ""

    @property
    def unfinished(self) -> str | None:
        return None if self._abandoned or self.is_gone else self._why_not_closed()

    def poll(self) -> WorkerEnded | None:
        self._listen()
        if self._listening and not self._abandoned:
            return None
        self._ours.close()
        self._fence.close()
        self.is_gone = True
        self._listening = False
        if self.closed or self.is_dismissed:
            cause = self.closed or "its rank closed the worker"
            return WorkerEnded(self.serial, EndReason.CLOSED, cause)
        cause = self.failure or "a task called sys.exit()"
        return WorkerEnded(self.serial, EndReason.RAISED, cause, self.shared.running())
