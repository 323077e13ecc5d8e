"""Takes a worker to a new coordinator, with its data and tasks.

Without a coordinator it goes on with the tasks that it has. To the next it reports all that it
holds, and it tells of an attempt's outcome only once that coordinator has sent it the same task.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Worker
from distributed.batched import BatchedSend
from distributed.comm import Comm, connect
from distributed.core import Status, rpc
from distributed.versions import get_versions
from distributed.worker_state_machine import FreeKeysEvent, TaskState

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.calls import PatientCalls
from elastic_mpi.engine.worker.task_wrapper import RankMemory, TaskWrapper
from elastic_mpi.transport.scheduler_file import BLOCK

logger = logging.getLogger(__name__)

T = TypeVar("T")

HEARD_WITHIN = 1.5  # an outcome this much older than an answered call has been dealt with
ASK_EVERY = 1.0
CONNECT_SECONDS, DIALS = 5.0, 24
_CLOSING = (Status.closing, Status.closed, Status.failed)
_OUTCOMES = ("memory", "error")


class Rejoining:
    def __init__(
        self,
        worker: Worker,
        home: wire.Home,
        begun: Mapping[Key, TaskWrapper],
        calls: PatientCalls,
        shared: RankMemory,
    ) -> None:
        self._shared, self._registered_with = shared, home.epoch
        self._worker, self._home, self._begun, self._calls = worker, home, begun, calls
        self._graph_ids: WeakKeyDictionary[TaskState, str] = WeakKeyDictionary()
        self._users: WeakKeyDictionary[TaskState, Key] = WeakKeyDictionary()  # the last of each
        self._outcomes: dict[Key, tuple[float, wire.Message]] = {}  # the latest, and when
        self._reported: dict[Key, int] = {}  # attempts that no task has claimed yet
        self._next: wire.Home | None = None
        self._has_news = asyncio.Event()

    # While it has a coordinator

    def graph_id(self, key: Key, graph_id: str | None) -> None:
        if ts := self._worker.state.tasks.get(key):
            self._graph_ids.pop(ts, None)
            if graph_id:
                self._graph_ids[ts] = graph_id

    def begins(self, ts: TaskState) -> None:
        for dts in ts.dependencies:
            self._users[dts] = ts.key

    def may_tell(self, outcome: wire.Message) -> bool:
        self._outcomes[key := outcome["key"]] = time.monotonic(), outcome
        return self._reported.get(key) != int(outcome["run_id"])

    def is_claimed(self, key: Key, run_id: int, tell: Callable[[wire.Message], None]) -> bool:
        """Whether this task that has come is an attempt that the worker has made already."""
        if self._reported.pop(key, None) != run_id:
            return False
        ts, (_, outcome) = self._worker.state.tasks.get(key), self._outcomes.get(key, (0, None))
        if ts and ts.state in _OUTCOMES and outcome and outcome["run_id"] == run_id:
            tell(outcome)
            return True
        if ts and ts.state == "long-running":
            tell(wire.seceded(key, run_id))
        return ts is not None and ts.state in ("executing", "long-running")

    def forget_the_old(self) -> None:
        tasks, heard_until = self._worker.state.tasks, self._calls.answered_since - HEARD_WITHIN
        self._reported = {key: run for key, run in self._reported.items() if key in tasks}
        self._outcomes = {
            key: entry
            for key, entry in self._outcomes.items()
            if key in tasks and (entry[0] > heard_until or key in self._reported)
        }

    # When it has none

    @property
    def is_expected_elsewhere(self) -> bool:
        """Whether its rank has told a successor what it runs. It must then begin nothing more."""
        return self._shared.epoch > self._registered_with

    def move_to(self, home: wire.Home) -> None:
        """The rank has found a new coordinator. The last may be frozen, with its stream open."""
        self._next = home
        self._has_news.set()
        self._worker.batched_stream.abort()

    def closes(self) -> None:
        self._calls.give_up("the worker is closing")
        self._has_news.set()

    async def wait_for_successor(self) -> wire.Home | None:
        """None if the worker is to close, as when its coordinator lives and has dropped it."""
        self._calls.suspend()
        if self._worker.status not in _CLOSING:
            await self.unless_overtaken(self._until_it_is_dropped())
        self._has_news.clear()
        home, self._next = self._next, None
        return None if self._worker.status in _CLOSING else home

    async def register(self, home: wire.Home) -> tuple[Comm, dict[str, bytes]] | None:
        """The new stream and the scheduler's plugins, or None if that coordinator has gone too."""
        self._home = home
        self._calls.redirect(home.address, home.epoch)
        try:
            return await self.unless_overtaken(self._register(home))
        except OSError as error:
            logger.debug("Could not register with %s: %s", home.address, error)
            return None

    async def unless_overtaken(self, call: Coroutine[Any, Any, T]) -> T | None:
        """Give up a call to the coordinator if the rank finds a newer one meanwhile."""
        work, news = asyncio.create_task(call), asyncio.create_task(self._has_news.wait())
        try:
            await asyncio.wait([work, news], return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() and not news.done() else None
        finally:
            work.cancel()
            news.cancel()

    async def _until_it_is_dropped(self) -> None:
        address, arguments = self._home.address, self._worker.connection_args
        while True:
            with contextlib.suppress(OSError):
                async with rpc(address, connection_args=arguments, timeout=ASK_EVERY) as to:
                    pool = (await to.identity(n_workers=0)).get(BLOCK, {}).get("pool")
                    if pool == self._home.pool:
                        return
            await asyncio.sleep(ASK_EVERY)

    async def _register(self, home: wire.Home) -> tuple[Comm, dict[str, bytes]]:
        worker = self._worker
        comm = await dial_until_answered(home.address, **worker.rpc.connection_args)
        try:
            message = await self._registration()
            while self._has_an_outcome_underway():
                await asyncio.sleep(0)
            await comm.write({**message, "holdings": self._take_stock()}, serializers=["msgpack"])
            answer = await comm.read(deserializers=["msgpack"])
            if answer["status"] != "OK":
                raise ConnectionRefusedError(answer.get("message"))
        except BaseException:
            comm.abort()
            raise
        worker.batched_stream = BatchedSend(interval="2ms", loop=worker.loop)
        worker.batched_stream.start(comm)
        self._registered_with = home.epoch
        return comm, answer["worker-plugins"]

    async def _registration(self) -> wire.Message:
        worker = self._worker
        metrics = await worker.get_metrics()
        if spans := worker.extensions.get("spans"):
            spans.heartbeat()  # Dask expects one to take away what `get_metrics` has collected
        return {
            "op": "register-worker",
            "reply": False,
            "address": worker.contact_address,
            "name": worker.name,
            "server_id": worker.id,
            "pid": os.getpid(),
            "nanny": None,
            "status": Status.init.name,
            "nthreads": worker.state.nthreads,
            "resources": worker.state.total_resources,
            "memory_limit": worker.memory_manager.memory_limit,
            "local_directory": worker.local_directory,
            "services": worker.service_ports,
            "versions": get_versions(),
            "metrics": metrics,
            "extra": await worker.get_startup_information(),
            "now": time.time(),
            "stimulus_id": f"rejoin-{time.time()}",
        }

    def _has_an_outcome_underway(self) -> bool:
        """Dask hears of an attempt's end a turn of the loop after it has left `begun`."""
        tasks = (ts for ts in self._worker.state.all_running_tasks if ts.key not in self._begun)
        return any(isinstance(ts.run_spec, TaskWrapper) and ts.run_spec.has_begun for ts in tasks)

    def _take_stock(self) -> wire.Holdings:
        worker, tasks = self._worker, self._worker.state.tasks
        self.forget_the_old()
        attempts = {key: self._running(tasks[key], task) for key, task in self._begun.items()}
        for key, (_, outcome) in self._outcomes.items():
            # With an input gone, the last coordinator had heard of it.
            if tasks[key].state in _OUTCOMES and all(map(_has_value, tasks[key].dependencies)):
                attempts[key] = self._ended(tasks[key], outcome)
        graph_ids = {ts: self._graph_ids.get(ts) for ts in tasks.values() if _has_value(ts)}
        for (
            attempt
        ) in attempts.values():  # an input may have come while there was nobody to graph_id it
            for ts in graph_ids.keys() & tasks[attempt.key].dependencies:
                graph_ids[ts] = graph_ids[ts] or attempt.graph_id
        rest = [key for key, ts in tasks.items() if key not in attempts and ts not in graph_ids]
        worker.handle_stimulus(FreeKeysEvent(keys=rest, stimulus_id=f"rejoin-{time.time()}"))
        self._reported = {key: attempt.run_id for key, attempt in attempts.items()}
        client = worker._client
        return {
            "values": [(ts.key, graph_id, ts.get_nbytes()) for ts, graph_id in graph_ids.items()],
            "used": [(ts.key, self._users[ts]) for ts in graph_ids if ts in self._users],
            "attempts": [tuple(attempt) for attempt in attempts.values()],
            "client": client.id if client and client.id.startswith(wire.WORKER_CLIENT) else None,
            "locks": self._calls.locks.held(),
            "teams": [(key, t.run_id, t.ranks) for key, t in self._begun.items() if t.ranks],
        }

    def _running(self, ts: TaskState, task: TaskWrapper) -> wire.RunningAttempt:
        is_wanted = ts.state in ("executing", "long-running") and ts.run_id == task.run_id
        seconds = time.monotonic() - task.began_at
        graph_id = self._graph_ids.get(ts) if is_wanted else None
        return wire.RunningAttempt(ts.key, graph_id, task.run_id, seconds, has_ended=False)

    def _ended(self, ts: TaskState, outcome: wire.Message) -> wire.RunningAttempt:
        spans = [span for span in outcome["startstops"] if span["action"] == "compute"]
        seconds = spans[-1]["stop"] - spans[-1]["start"] if spans else 0.0
        return wire.RunningAttempt(
            ts.key, self._graph_ids.get(ts), outcome["run_id"], seconds, has_ended=True
        )


async def dial_until_answered(address: str, **arguments: Any) -> Any:
    """When thousands dial at once, the kernel drops most, and would try ever more rarely."""
    for _ in range(DIALS - 1):
        try:
            return await connect(address, CONNECT_SECONDS, **arguments)
        except OSError as error:
            if not isinstance(error.__cause__, TimeoutError):
                raise
    return await connect(address, CONNECT_SECONDS, **arguments)


def _has_value(ts: TaskState) -> bool:
    return ts.state == "memory"
