"""Calls to the scheduler that wait while there is none, and then go to the one that there is."""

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

# These may have been carried out although no answer came, and must not happen twice.
_UNREPEATABLE = frozenset(
    {"broadcast", "run_function", "proxy", "feed", "restart", "restart_workers", "terminate"}
    | {"retire_workers", "publish_put", "publish_delete"}
)
# These can go to a successor, which has nothing of the first try.
_UNREPEATABLE_IN_ONE_RUN = frozenset({"queue_put", "queue_get", "multi_lock_acquire"})
TRIES = 3  # while all else seems well
NOTICE_WITHIN = 0.2
SEMAPHORES_REMEMBERED = 10_000


class PatientCalls(PooledRPCCall):
    def __init__(
        self, plain: PooledRPCCall, epoch: int, leader: PatientCalls | None = None
    ) -> None:
        """`leader` makes the calls of the worker whose client makes these."""
        super().__init__(plain.addr, plain.pool, plain.serializers, plain.deserializers)  # type: ignore[no-untyped-call]
        self.epoch, self._leader = epoch, leader
        self.answered_since = 0.0  # when the newest call that was answered was made
        self.is_open = True
        self.locks = Locks()
        self._may_go_on = asyncio.Event()
        self._may_go_on.set()
        self._breaks = 0
        self._failure: str | None = None

    def suspend(self) -> None:
        if self.is_open:
            self.is_open, self._breaks = False, self._breaks + 1
            self._may_go_on.clear()
            hang_up(self.pool, self.addr)

    def redirect(self, address: str, epoch: int) -> None:
        self.addr, self.epoch = address, epoch

    def resume(self) -> None:
        if self._failure is None:
            self.is_open = True
            self._may_go_on.set()

    def give_up(self, why: str) -> None:
        """No call waits any more."""
        self._failure = why
        self._may_go_on.set()

    async def wait_until_open(self) -> None:
        while not self.is_open:
            if self._failure:
                raise CommClosedError(self._failure)
            await self._may_go_on.wait()

    def __getattr__(self, key: str) -> Callable[..., Awaitable[Any]]:
        async def call(**arguments: Any) -> Any:
            given = {"serializers": self.serializers, "deserializers": self.deserializers}
            given |= {name: arguments.pop(name, None) or usual for name, usual in given.items()}
            if key == "queue_get" and (task := current_task.get()):
                given["attempt"] = task.key, task.run_id
            answer = await self._call(key, arguments | given)
            self.locks.note(key, arguments, answer)
            return answer

        return call

    async def _call(self, op: str, arguments: dict[str, Any]) -> Any:
        tries = 0
        while True:
            await self.wait_until_open()
            address, epoch, breaks, comm = self.addr, self.epoch, self._breaks, None
            try:
                comm = await self.pool.connect(address)
                began = time.monotonic()
                answer = await send_recv(comm, op=op, **arguments)
            except OSError as error:
                if comm and not comm.closed():  # the scheduler has raised it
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
                raise _in_doubt(op) from failure
            await self._follow_leader()
            if breaks == self._breaks:
                await asyncio.sleep(NOTICE_WITHIN)
            if breaks == self._breaks and (not comm or (tries := tries + 1) == TRIES):
                raise failure
            if comm and op in _UNREPEATABLE_IN_ONE_RUN:
                await self.wait_until_open()
                if epoch == self.epoch:
                    raise _in_doubt(op) from failure

    async def _follow_leader(self) -> None:
        """A worker that leaves its coordinator hangs up on its client too, before that knows."""
        if self._leader:
            with contextlib.suppress(CommClosedError):  # it is closing, and goes nowhere
                await self._leader.wait_until_open()
            if self._leader.epoch > self.epoch:
                self.suspend()


class Locks:
    """Those that were taken through one `PatientCalls`, to claim from a new coordinator."""

    def __init__(self) -> None:
        self._semaphores: OrderedDict[Any, tuple[int, Any]] = OrderedDict()
        self._leases: dict[str, Any] = {}
        self._multi_locks: dict[str, tuple[list[Any], int]] = {}

    def note(self, op: str, arguments: dict[str, Any], answer: Any) -> None:
        name = arguments.get("name")
        match op:
            case "semaphore_register":
                self._semaphores[name] = arguments["max_leases"], arguments["lease_timeout"]
                if len(self._semaphores) > SEMAPHORES_REMEMBERED:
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
            "semaphores": [(name, *terms) for name, terms in self._semaphores.items()],
            "leases": list(self._leases.items()),
            "multi_locks": [(id, *terms) for id, terms in self._multi_locks.items()],
        }


def _in_doubt(op: str) -> CommClosedError:
    return CommClosedError(
        f"The connection to the coordinator broke during the call {op!r}, which may or may not "
        "have been carried out. Futures are not affected."
    )
