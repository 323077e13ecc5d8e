"""Calls to the scheduler that wait while there is no coordinator, and then go to its successor."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

from distributed.comm import CommClosedError
from distributed.core import PooledRPCCall, send_recv

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.gone import hang_up
from elastic_mpi.engine.current import current_task

# These calls may have been carried out although no answer came, and must not happen twice.
_UNREPEATABLE = frozenset(
    {"broadcast", "run_function", "proxy", "feed", "restart", "restart_workers", "terminate"}
    | {"retire_workers", "publish_put", "publish_delete"}
)
# These calls can be repeated only on a successor, which knows nothing of the first try.
_UNREPEATABLE_IN_ONE_RUN = frozenset({"queue_put", "queue_get", "multi_lock_acquire"})
MAX_TRIES = 3  # A call fails after this many tries if the stream to the scheduler stays up.
# After a failed call, the stream gets this long to notice that it has broken too.
BREAK_NOTICE_DELAY = 0.2
MAX_SEMAPHORES = 10_000


class RetryingCalls(PooledRPCCall):
    """Replaces Dask's `scheduler` proxy. Its owner suspends, redirects and resumes it."""

    def __init__(
        self, plain: PooledRPCCall, epoch: int, leader: RetryingCalls | None = None
    ) -> None:
        """Wrap Dask's proxy. For a worker's client, `leader` is the proxy of that worker."""
        super().__init__(plain.addr, plain.pool, plain.serializers, plain.deserializers)  # type: ignore[no-untyped-call]
        self.epoch = epoch
        self._leader = leader
        self.answered_since = 0.0  # This is when the newest answered call was made.
        self.is_open = True
        self.locks = LockRecord()
        self._unblocked = asyncio.Event()
        self._unblocked.set()
        self._breaks = 0
        self._failure: str | None = None

    def suspend(self) -> None:
        """Break off the calls that are under way, and hold all calls until `resume`."""
        if self.is_open:
            self.is_open = False
            self._breaks = self._breaks + 1
            self._unblocked.clear()
            hang_up(self.pool, self.addr)

    def redirect(self, address: str, epoch: int) -> None:
        self.addr = address
        self.epoch = epoch

    def resume(self) -> None:
        if self._failure is None:
            self.is_open = True
            self._unblocked.set()

    def give_up(self, why: str) -> None:
        """Fail the calls that wait, and any that would wait later."""
        self._failure = why
        self._unblocked.set()

    async def wait_until_open(self) -> None:
        while not self.is_open:
            if self._failure:
                raise CommClosedError(self._failure)
            await self._unblocked.wait()

    def __getattr__(self, key: str) -> Callable[..., Awaitable[Any]]:
        async def call(**arguments: Any) -> Any:
            given = {"serializers": self.serializers, "deserializers": self.deserializers}
            given |= {name: arguments.pop(name, None) or usual for name, usual in given.items()}
            if key == "queue_get" and (task := current_task.get()):
                given["attempt"] = task.key, task.run_id
            answer = await self._call(key, arguments | given)
            self.locks.record(key, arguments, answer)
            return answer

        return call

    async def _call(self, op: str, arguments: dict[str, Any]) -> Any:
        tries = 0
        while True:
            await self.wait_until_open()
            address = self.addr
            epoch = self.epoch
            breaks = self._breaks
            comm = None
            try:
                comm = await self.pool.connect(address)
                began = time.monotonic()
                answer = await send_recv(comm, op=op, **arguments)
            except OSError as error:
                if comm and not comm.closed():  # The scheduler itself has raised it.
                    raise
                if self._failure:
                    raise CommClosedError(self._failure) from None
                failure = error
            else:
                self.answered_since = max(self.answered_since, began)
                return answer
            finally:
                if comm:
                    self.pool.reuse(address, comm)
            if comm and op in _UNREPEATABLE:
                raise _unknown_outcome(op) from failure
            await self._follow_leader()
            if breaks == self._breaks:
                await asyncio.sleep(BREAK_NOTICE_DELAY)
            if breaks == self._breaks:
                tries += 1
                if not comm or tries == MAX_TRIES:
                    raise failure
            if comm and op in _UNREPEATABLE_IN_ONE_RUN:
                await self.wait_until_open()
                if epoch == self.epoch:
                    raise _unknown_outcome(op) from failure

    async def _follow_leader(self) -> None:
        """Suspend these calls if the worker has moved to a new coordinator.

        A worker that moves also cuts its client's connections, before that client knows of the
        move.
        """
        if self._leader:
            with contextlib.suppress(CommClosedError):  # The worker is closing.
                await self._leader.wait_until_open()
            if self._leader.epoch > self.epoch:
                self.suspend()


class LockRecord:
    """The locks that were taken through one proxy, to be claimed again from a new coordinator."""

    def __init__(self) -> None:
        self._semaphores: OrderedDict[Any, tuple[int, Any]] = OrderedDict()
        self._leases: dict[str, Any] = {}
        self._multi_locks: dict[str, tuple[list[Any], int]] = {}

    def record(self, op: str, arguments: dict[str, Any], answer: Any) -> None:
        """Update the record from a call that has been answered."""
        name = _as_received(arguments.get("name"))
        match op:
            case "semaphore_register":
                self._semaphores[name] = arguments["max_leases"], arguments["lease_timeout"]
                if len(self._semaphores) > MAX_SEMAPHORES:
                    self._semaphores.popitem(last=False)
            case "semaphore_close":
                self._semaphores.pop(name, None)
            case "semaphore_acquire" if answer and name in self._semaphores:
                self._semaphores.move_to_end(name)
                self._leases[arguments["lease_id"]] = name
            case "semaphore_release":
                self._leases.pop(arguments["lease_id"], None)
            case "multi_lock_acquire" if answer:
                self._multi_locks[arguments["id"]] = arguments["locks"], arguments["num_locks"]
            case "multi_lock_release":
                self._multi_locks.pop(arguments["id"], None)

    def held(self) -> wire.HeldLocks:
        return {
            "semaphores": [(name, *limits) for name, limits in self._semaphores.items()],
            "leases": list(self._leases.items()),
            "multi_locks": [(id, *limits) for id, limits in self._multi_locks.items()],
        }


def _unknown_outcome(op: str) -> CommClosedError:
    return CommClosedError(
        f"The connection to the coordinator broke during the call {op!r}, which may or may not "
        "have been carried out. Futures are not affected."
    )


def _as_received(name: Any) -> Any:
    """Return a name as the scheduler gets it, where every list in a message is a tuple."""
    return tuple(map(_as_received, name)) if isinstance(name, list | tuple) else name
