"""Serves `Lock`, `Semaphore`, `MultiLock`, `Queue`, `Event` and `Variable` through `Claims`.

Dask's extensions still do the work. This adds how each undoes a wait, and releases what is held.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import time
from collections.abc import Hashable
from typing import Any

from dask.typing import Key
from distributed.comm import Comm
from distributed.core import Status

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.gone import DepartedPeers
from elastic_mpi.engine.scheduler.clients.claims import CallerGone, Claim, Claims
from elastic_mpi.engine.scheduler.clients.taken_items import TakenItems
from elastic_mpi.engine.scheduler.state.handlers import Handler
from elastic_mpi.engine.scheduler.state.pool import PoolState


class Coordination:
    def __init__(self, state: PoolState, claims: Claims, taken_items: TakenItems) -> None:
        self._state = state
        self._scheduler = scheduler = state.scheduler
        self._claims = claims
        self._taken_items = taken_items
        self._semaphores = scheduler.extensions["semaphores"]
        self._multi_locks = scheduler.extensions["multi_locks"]
        self._queues = scheduler.extensions["queues"]
        self._variables = scheduler.extensions["variables"]
        self._events = scheduler.extensions["events"]
        self._revoked = DepartedPeers()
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
        """Grant no lock until its holder under the last coordinator has had time to claim it."""
        self._may_grant.clear()

    def grant_locks(self) -> None:
        self._may_grant.set()

    def reclaim(self, comm: Comm, held: wire.HeldLocks) -> bool:
        """Give a caller back its locks. Return False if another has got one of them meanwhile."""
        semaphores = self._semaphores
        locks = self._multi_locks
        has_all = True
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
                else:  # Dask has put it in line, and would fail to wake it.
                    locks.release(id=id)
                    has_all = False
        return has_all

    # Locks and semaphores. A `Lock` is a semaphore with one lease.

    async def _acquire_lease(self, comm: Comm, name: Any, lease_id: str, **rest: Any) -> Any:
        semaphores = self._semaphores
        await self._may_grant.wait()
        self._claims.check(comm)  # Dask is about to count it as pending.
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

    def _grant_lease(self, comm: Comm, name: Hashable, lease_id: str) -> None:
        release = functools.partial(self._revoke, name, lease_id)
        claim = Claim(comm, lambda: lease_id in self._semaphores.leases.get(name, ()), release)
        self._claims.grant(("lease", name, lease_id), claim)
        self._revoked.discard(lease_id)  # The caller may have asked again.

    def _revoke(self, name: Hashable, lease_id: str) -> None:
        self._revoked.add(lease_id)
        self._semaphores.release(name=name, lease_id=lease_id)

    def _refresh_leases(self, lease_ids: list[str], **rest: Any) -> None:
        """Keep Dask from giving a worker that thaws its lease again, beside the new holder."""
        valid = [lease_id for lease_id in lease_ids if lease_id not in self._revoked]
        self._semaphores.refresh_leases(lease_ids=valid, **rest)

    def _claim_on_locks(self, comm: Comm, id: str) -> Claim:
        release = functools.partial(self._release_locks, id)
        return Claim(comm, lambda: id in self._multi_locks.requests, release)

    def _release_locks(self, id: str) -> None:
        # Dask would raise for a caller that has lost them, or that repeats an unanswered call.
        if id in self._multi_locks.requests:
            self._multi_locks.release(id=id)

    async def _acquire_locks(self, comm: Comm, id: str, **rest: Any) -> Any:
        claim = self._claim_on_locks(comm, id)
        await self._may_grant.wait()
        self._claims.check(comm)
        try:
            granted = await self._wait(comm, self._multi_locks.acquire, id=id, **rest)
        except CallerGone:
            claim.release()  # A waiter holds those of its locks that were free.
            raise
        if granted:
            self._claims.grant(("multi-lock", id), claim)
        return granted

    # Queues, events and variables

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
            elif batch is True or timeout is not None:  # Dask answers these at once.
                taken += await get(batch=batch, timeout=timeout)
            else:
                for _ in range(batch):  # In one call, the items of half a batch could be lost.
                    taken.append(await get())
            has_waited = len(taken) > at_hand
            if has_waited:
                await self._claims.check_awake(comm)
            self._claims.check(comm)
        except CallerGone:
            if taken and name in self._queues.queues:
                self._taken_items.put_back(name, taken)
            raise
        if attempt:
            self._taken_items.add(attempt, name, taken)
        return taken if batch else taken[0]

    async def _put_item(self, comm: Comm, name: Any, key: Key | None = None, **rest: Any) -> Any:
        """Put an item, unless its task dies waiting for room. That task will put it again."""

        async def put() -> Any:
            # Dask counts a future before it waits for room, if it knows the key by then.
            is_counted = key in self._scheduler.tasks
            try:
                return await self._queues.put(name=name, key=key, **rest)
            except asyncio.CancelledError:
                if is_counted:
                    self._queues.future_release(name=name, key=key, client=f"queue-{name}")
                raise

        return await self._claims.wait(comm, put)

    async def _wait_for_event(self, comm: Comm, **rest: Any) -> Any:
        return await self._wait(comm, self._events.event_wait, **rest)

    async def _get_variable(self, comm: Comm, name: Any, **rest: Any) -> Any:
        variables = self._variables
        record = await self._wait(comm, variables.get, name=name, **rest)
        # Until a reader confirms that it has a future, deleting the variable waits for it.
        if token := record.get("token"):
            key = record["value"]
            confirm = functools.partial(
                self._state.run_in_background, self._confirm_for_the_dead, name, key, token
            )
            claim = Claim(comm, lambda: token in variables.waiting.get((key, name), ()), confirm)
            self._claims.grant(("variable", name, token), claim)
        return record

    async def _confirm_for_the_dead(self, name: Any, key: Key, token: str) -> None:
        if token in self._variables.waiting.get((key, name), ()):
            await self._variables.future_received_confirm(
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
