"""Takes a worker to a new coordinator, with its data and tasks.

Without a coordinator the worker goes on with the tasks that it has. It reports all that it holds to
the next one, and sends an attempt's outcome only when that coordinator has sent it the same task.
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
from elastic_mpi.engine.comm.calls import RetryingCalls
from elastic_mpi.engine.worker.task_wrapper import RankMemory, TaskWrapper
from elastic_mpi.transport.scheduler_file import BLOCK

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The scheduler has processed an outcome that is this much older than a call that it has answered.
OUTCOME_MARGIN = 1.5
POLL_INTERVAL = 1.0
CONNECT_TIMEOUT = 5.0
MAX_DIALS = 24
_CLOSING = (Status.closing, Status.closed, Status.failed)
_OUTCOMES = ("memory", "error")


class Rejoining:
    """Tracks what a successor will need to know, and registers the worker with one."""

    def __init__(
        self,
        worker: Worker,
        home: wire.Home,
        begun: Mapping[Key, TaskWrapper],
        calls: RetryingCalls,
        shared: RankMemory,
    ) -> None:
        self._shared = shared
        self._registered_with = home.epoch
        self._worker = worker
        self._home = home
        self._begun = begun
        self._calls = calls
        self._graph_ids: WeakKeyDictionary[TaskState, str] = WeakKeyDictionary()
        # This has the last task that began with each value as an input.
        self._last_users: WeakKeyDictionary[TaskState, Key] = WeakKeyDictionary()
        # This has each task's latest outcome, and its time.
        self._outcomes: dict[Key, tuple[float, wire.Message]] = {}
        # These attempts were reported to a successor, which has not sent their tasks yet.
        self._reported: dict[Key, int] = {}
        self._next: wire.Home | None = None
        self._interrupted = asyncio.Event()

    # These are called while the worker has a coordinator.

    def set_graph_id(self, key: Key, graph_id: str | None) -> None:
        if ts := self._worker.state.tasks.get(key):
            self._graph_ids.pop(ts, None)
            if graph_id:
                self._graph_ids[ts] = graph_id

    def on_task_start(self, ts: TaskState) -> None:
        for dts in ts.dependencies:
            self._last_users[dts] = ts.key

    def record_outcome(self, outcome: wire.Message) -> bool:
        """Remember an outcome, and return whether it may be sent now."""
        key = outcome["key"]
        self._outcomes[key] = time.monotonic(), outcome
        return self._reported.get(key) != int(outcome["run_id"])

    def claim(self, key: Key, run_id: int, send: Callable[[wire.Message], None]) -> bool:
        """Match a task that has arrived with a reported attempt, and send what is known of that.

        Return whether it matched, in which case the task must not run again.
        """
        if self._reported.pop(key, None) != run_id:
            return False
        ts = self._worker.state.tasks.get(key)
        _, outcome = self._outcomes.get(key, (0, None))
        if ts and ts.state in _OUTCOMES and outcome and outcome["run_id"] == run_id:
            send(outcome)
            return True
        if ts and ts.state == "long-running":
            send(wire.seceded(key, run_id))
        return ts is not None and ts.state in ("executing", "long-running")

    def forget_heard_outcomes(self) -> None:
        tasks = self._worker.state.tasks
        heard_until = self._calls.answered_since - OUTCOME_MARGIN
        self._reported = {key: run for key, run in self._reported.items() if key in tasks}
        self._outcomes = {
            key: entry
            for key, entry in self._outcomes.items()
            if key in tasks and (entry[0] > heard_until or key in self._reported)
        }

    # These are called when it has lost its coordinator.

    @property
    def is_expected_elsewhere(self) -> bool:
        """Return whether the rank has told a successor what runs here, so no more may begin."""
        return self._shared.epoch > self._registered_with

    def move_to(self, home: wire.Home) -> None:
        """Leave the last coordinator, which may be frozen with its stream open, for a new one."""
        self._next = home
        self._interrupted.set()
        self._worker.batched_stream.abort()

    def on_closing(self) -> None:
        self._calls.give_up("the worker is closing")
        self._interrupted.set()

    async def wait_for_successor(self) -> wire.Home | None:
        """Return the next coordinator, or None if the worker is to close.

        It closes, for example, when its coordinator lives and has dropped it.
        """
        self._calls.suspend()
        if self._worker.status not in _CLOSING:
            await self.unless_moved(self._wait_until_dropped())
        self._interrupted.clear()
        home = self._next
        self._next = None
        return None if self._worker.status in _CLOSING else home

    async def register(self, home: wire.Home) -> tuple[Comm, dict[str, bytes]] | None:
        """Register with a successor.

        Return the new stream and the scheduler's plugins, or None if that coordinator has gone too.
        """
        self._home = home
        self._calls.redirect(home.address, home.epoch)
        try:
            return await self.unless_moved(self._register(home))
        except OSError as error:
            logger.debug("Could not register with %s: %s", home.address, error)
            return None

    async def unless_moved(self, call: Coroutine[Any, Any, T]) -> T | None:
        """Give up a call to the coordinator if the rank finds a newer one meanwhile."""
        work = asyncio.create_task(call)
        news = asyncio.create_task(self._interrupted.wait())
        try:
            await asyncio.wait([work, news], return_when=asyncio.FIRST_COMPLETED)
            return work.result() if work.done() and not news.done() else None
        finally:
            work.cancel()
            news.cancel()

    async def _wait_until_dropped(self) -> None:
        address = self._home.address
        arguments = self._worker.connection_args
        while True:
            with contextlib.suppress(OSError):
                async with rpc(address, connection_args=arguments, timeout=POLL_INTERVAL) as to:
                    pool = (await to.identity(n_workers=0)).get(BLOCK, {}).get("pool")
                    if pool == self._home.pool:
                        return
            await asyncio.sleep(POLL_INTERVAL)

    async def _register(self, home: wire.Home) -> tuple[Comm, dict[str, bytes]]:
        worker = self._worker
        comm = await dial_until_answered(home.address, **worker.rpc.connection_args)
        try:
            message = await self._registration()
            while self._has_outcome_underway():
                await asyncio.sleep(0)
            message["holdings"] = self._collect_holdings()
            await comm.write(message, serializers=["msgpack"])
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
            # Dask expects a heartbeat to take away what `get_metrics` has collected.
            spans.heartbeat()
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

    def _has_outcome_underway(self) -> bool:
        """Return whether an attempt has left `begun`, and Dask has yet to hear of its end."""
        tasks = (ts for ts in self._worker.state.all_running_tasks if ts.key not in self._begun)
        return any(isinstance(ts.run_spec, TaskWrapper) and ts.run_spec.has_begun for ts in tasks)

    def _collect_holdings(self) -> wire.Holdings:
        """List the values and attempts to report, and free every other task."""
        worker = self._worker
        tasks = self._worker.state.tasks
        self.forget_heard_outcomes()
        attempts = {
            key: self._running_attempt(tasks[key], task) for key, task in self._begun.items()
        }
        for key, (_, outcome) in self._outcomes.items():
            # If an input has been released, the last coordinator had heard of the outcome.
            if tasks[key].state in _OUTCOMES and all(map(_has_value, tasks[key].dependencies)):
                attempts[key] = self._ended_attempt(tasks[key], outcome)
        graph_ids = {ts: self._graph_ids.get(ts) for ts in tasks.values() if _has_value(ts)}
        # An input may have arrived while there was no coordinator to give it a graph id.
        for attempt in attempts.values():
            for ts in graph_ids.keys() & tasks[attempt.key].dependencies:
                graph_ids[ts] = graph_ids[ts] or attempt.graph_id
        rest = [key for key, ts in tasks.items() if key not in attempts and ts not in graph_ids]
        worker.handle_stimulus(FreeKeysEvent(keys=rest, stimulus_id=f"rejoin-{time.time()}"))
        self._reported = {key: attempt.run_id for key, attempt in attempts.items()}
        client = worker._client
        return {
            "values": [(ts.key, graph_id, ts.get_nbytes()) for ts, graph_id in graph_ids.items()],
            "used": [(ts.key, self._last_users[ts]) for ts in graph_ids if ts in self._last_users],
            "attempts": [tuple(attempt) for attempt in attempts.values()],
            "client": client.id if client and client.id.startswith(wire.WORKER_CLIENT) else None,
            "locks": self._calls.locks.held(),
            "rank_groups": [(key, t.run_id, t.ranks) for key, t in self._begun.items() if t.ranks],
        }

    def _running_attempt(self, ts: TaskState, task: TaskWrapper) -> wire.RunningAttempt:
        is_wanted = ts.state in ("executing", "long-running") and ts.run_id == task.run_id
        seconds = time.monotonic() - task.began_at
        graph_id = self._graph_ids.get(ts) if is_wanted else None
        return wire.RunningAttempt(ts.key, graph_id, task.run_id, seconds, has_ended=False)

    def _ended_attempt(self, ts: TaskState, outcome: wire.Message) -> wire.RunningAttempt:
        spans = [span for span in outcome["startstops"] if span["action"] == "compute"]
        seconds = spans[-1]["stop"] - spans[-1]["start"] if spans else 0.0
        return wire.RunningAttempt(
            ts.key, self._graph_ids.get(ts), outcome["run_id"], seconds, has_ended=True
        )


async def dial_until_answered(address: str, **arguments: Any) -> Any:
    """Connect, and dial again after each timeout.

    When thousands dial at once, the kernel drops most of them, and would itself retry ever more
    rarely.
    """
    for _ in range(MAX_DIALS - 1):
        try:
            return await connect(address, CONNECT_TIMEOUT, **arguments)
        except OSError as error:
            if not isinstance(error.__cause__, TimeoutError):
                raise
    return await connect(address, CONNECT_TIMEOUT, **arguments)


def _has_value(ts: TaskState) -> bool:
    return ts.state == "memory"
