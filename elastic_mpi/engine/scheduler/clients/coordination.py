"""Serves `Lock`, `Semaphore`, `MultiLock`, `Queue`, `Event` and `Variable` through `Claims`.

Dask's extensions still do the work. This adds how each undoes a wait, and releases what is held.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import time
from typing import Any

from dask.typing import Key
from distributed import Scheduler
from distributed.comm import Comm
from distributed.core import Status

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.gone import Gone
from elastic_mpi.engine.scheduler.clients.claims import CallerGone, Claim, Claims
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.state.handlers import Handler


class Coordination:
    def __init__(self, scheduler: Scheduler, claims: Claims, taken: TakenItems) -> None:
        self._scheduler, self._claims, self._taken = scheduler, claims, taken
        extensions = scheduler.extensions
        self._semaphores, self._multi_locks = extensions["semaphores"], extensions["multi_locks"]
        self._queues, self._variables = extensions["queues"], extensions["variables"]
        self._events = extensions["events"]
        self._revoked = Gone()
        self._may_grant = asyncio.Event()
        self.grant_locks()
        scheduler.handlers["semaphore_refresh_leases"] = self._refresh_leases
        scheduler.handlers["multi_lock_release"] = self._release_locks
        handlers: dict[str, Handler] = {
            "semaphore_acquire": self._acquire_lease,
            "multi_lock_acquire": self._acquire_locks,
            "queue_get": self._get_items,
            "queue_put": self._put_item,
            "event_wait": self._wait_for_event,
            "variable_get": self._get_variable,
        }
        scheduler.handlers.update({op: _hanging_up(serve) for op, serve in handlers.items()})

    def hold_locks(self) -> None:
        """Until their holders under the last coordinator have had time to claim them."""
        self._may_grant.clear()

    def grant_locks(self) -> None:
        self._may_grant.set()

    def reclaim(self, comm: Comm, held: wire.HeldLocks) -> bool:
        """False if the caller is so late that another has got one of them."""
        semaphores, locks, has_all = self._semaphores, self._multi_locks, True
        for name, max_leases, lease_timeout in held["semaphores"]:
            if name not in semaphores.max_leases:
                semaphores.create(name=name, max_leases=max_leases, lease_timeout=lease_timeout)
        with contextlib.suppress(CallerGone):
            for lease_id, name in held["leases"]:
                semaphores.leases[name][lease_id] = time.time()
                self._grant_lease(comm, name, lease_id)
                has_all &= len(semaphores.leases[name]) <= semaphores.max_leases[name]
            for id, names, count in held["multi_locks"]:
                if id in locks.requests or locks._request_locks(list(names), id, count):
                    self._claims.grant(("multi-lock", id), self._claim_on_locks(comm, id))
                else:  # Dask has put it in line, and would fail to wake it
                    locks.release(id=id)
                    has_all = False
        return has_all

    async def _acquire_lease(self, comm: Comm, name: Any, lease_id: str, **rest: Any) -> Any:
        """Of a `Semaphore`, or of a `Lock`, which is a semaphore with one lease."""
        semaphores = self._semaphores
        await self._may_grant.wait()
        self._claims.check(comm)  # before Dask counts it as pending
        try:
            granted = await self._wait(
                comm, semaphores.acquire, name=name, lease_id=lease_id, **rest
            )
        except CallerGone:
            if name in semaphores.metrics["pending"]:
                semaphores.metrics["pending"][name] -= 1
            raise
        if granted:
            self._grant_lease(comm, name, lease_id)
        return granted

    def _grant_lease(self, comm: Comm, name: Any, lease_id: str) -> None:
        release = functools.partial(self._revoke, name, lease_id)
        claim = Claim(comm, lambda: lease_id in self._semaphores.leases.get(name, ()), release)
        self._claims.grant(("lease", name, lease_id), claim)
        self._revoked.discard(lease_id)  # if the caller has asked again

    def _revoke(self, name: Any, lease_id: str) -> None:
        self._revoked.add(lease_id)
        self._semaphores.release(name=name, lease_id=lease_id)

    def _refresh_leases(self, lease_ids: list[str], **rest: Any) -> None:
        """Dask would give a worker that thaws its lease again, beside the new holder."""
        valid = [lease_id for lease_id in lease_ids if lease_id not in self._revoked]
        self._semaphores.refresh_leases(lease_ids=valid, **rest)

    def _claim_on_locks(self, comm: Comm, id: str) -> Claim:
        release = functools.partial(self._release_locks, id)
        return Claim(comm, lambda: id in self._multi_locks.requests, release)

    def _release_locks(self, id: str) -> None:
        """Dask would raise for a caller that has lost them, or repeats an unanswered call."""
        if id in self._multi_locks.requests:
            self._multi_locks.release(id=id)

    async def _acquire_locks(self, comm: Comm, id: str, **rest: Any) -> Any:
        locks, claim = self._multi_locks, self._claim_on_locks(comm, id)
        await self._may_grant.wait()
        self._claims.check(comm)
        try:
            granted = await self._wait(comm, locks.acquire, id=id, **rest)
        except CallerGone:
            claim.release()  # a waiter holds those of its locks that were free
            raise
        if granted:
            self._claims.grant(("multi-lock", id), claim)
        return granted

    async def _get_items(
        self,
        comm: Comm,
        name: Any,
        batch: bool | int = False,
        timeout: Any = None,
        attempt: Any = None,
        **rest: Any,
    ) -> Any:
        get = functools.partial(self._wait, comm, self._queues.get, name=name, **rest)
        taken: list[Any] = []
        at_hand = self._queues.qsize(name=name)
        try:
            if not batch:
                taken.append(await get(timeout=timeout))
            elif batch is True or timeout is not None:  # Dask answers these at once
                taken += await get(batch=batch, timeout=timeout)
            else:
                for _ in range(batch):  # one by one, or those of half a batch would be lost
                    taken.append(await get())
            if len(taken) > at_hand:  # it has waited
                await self._claims.check_awake(comm)
            self._claims.check(comm)
        except CallerGone:
            if taken and name in self._queues.queues:
                self._taken.put_back(name, taken)
            raise
        if attempt:
            self._taken.add(attempt, name, taken)
        return taken if batch else taken[0]

    async def _put_item(self, comm: Comm, name: Any, key: Key | None = None, **rest: Any) -> Any:
        """A task that died waiting for room will put its item again."""
        queues, owner = self._queues, f"queue-{name}"

        async def put() -> Any:
            # Dask counts a future before it waits for room, if it knows the key by then.
            counted = key in self._scheduler.tasks
            try:
                return await queues.put(name=name, key=key, **rest)
            except asyncio.CancelledError:
                if counted:
                    queues.future_release(name=name, key=key, client=owner)
                raise

        return await self._claims.wait(comm, put)

    async def _wait_for_event(self, comm: Comm, **rest: Any) -> Any:
        return await self._wait(comm, self._events.event_wait, **rest)

    async def _get_variable(self, comm: Comm, name: Any, **rest: Any) -> Any:
        """Until a reader confirms that it has a future, deleting the variable waits for it."""
        variables = self._variables
        record = await self._wait(comm, variables.get, name=name, **rest)
        if token := record.get("token"):
            key = record["value"]
            confirm = functools.partial(
                self._scheduler._ongoing_background_tasks.call_soon,
                self._confirm_for_the_dead, name, key, token,
            )  # fmt: skip
            claim = Claim(comm, lambda: token in variables.waiting.get((key, name), ()), confirm)
            self._claims.grant(("variable", name, token), claim)
        return record

    async def _confirm_for_the_dead(self, name: Any, key: Key, token: str) -> None:
        variables = self._variables
        if token in variables.waiting.get((key, name), ()):
            await variables.future_received_confirm(
                name=name, key=key, token=token, client=f"variable-{name}"
            )

    async def _wait(self, comm: Comm, method: Any, /, **arguments: Any) -> Any:
        # Dask's decorator would log the cancellation as an error. Its server logs the real ones.
        bare = inspect.unwrap(method.__func__)
        return await self._claims.wait(comm, lambda: bare(method.__self__, **arguments))


def _hanging_up(serve: Handler) -> Handler:
    async def handler(comm: Comm, **message: Any) -> Any:
        try:
            return await serve(comm, **message)
        except CallerGone:
            comm.abort()
            return Status.dont_reply

    return handler
