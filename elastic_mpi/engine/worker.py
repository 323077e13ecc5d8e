"""What a Dask worker does differently in a pool. It is mixed into the user's worker class."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Iterable
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.core import Status
from distributed.protocol import to_serialize
from distributed.worker_state_machine import (
    ComputeTaskEvent,
    FreeKeysEvent,
    RescheduleEvent,
    StateMachineEvent,
    TaskState,
)
from tornado.ioloop import PeriodicCallback

from elastic_mpi.engine import nanny, subprocesses
from elastic_mpi.engine.attempt import Board, TaskAttempt
from elastic_mpi.engine.network import has_unread
from elastic_mpi.store.sources import SourceWatcher

GATE_POLL = 0.01
# The scheduler takes back an unstarted task without an answer after twice this long.
FRESH_FOR = 0.1


class PoolWorker(Worker):
    board: Board

    def enlist(self, board: Board, badge: dict[str, Any], sources: SourceWatcher) -> None:
        """Call this between making the worker and starting it."""
        self.board = board
        self._sources = sources
        self._at_gate: set[Key] = set()  # executing to Dask, but not begun
        self._begun: dict[Key, TaskAttempt] = {}
        self._solos: dict[Key, TaskAttempt] = {}
        self._notes: dict[Key, dict[str, Any]] = {}
        self._caught_up_at = 0.0
        self._wake_is_due = False
        self.close_reason = ""
        self.startup_information[nanny.SUPERVISED] = lambda _: badge
        self.startup_information["nanny"] = lambda _: "rank"  # Client.restart_workers asks
        self._stock_steal = self.stream_handlers["steal-request"]
        self.stream_handlers.update(
            {
                "compute-parcel": self._take_parcel,
                "steal-request": self._give_back,
                "allow-company": self._allow_company,
                "remove-workers": self._remove_workers,
            }
        )
        if badge["job_memory"]:
            self._pause_only_when_crowded()
        subprocesses.watch()

    async def _register_with_scheduler(self) -> None:
        await nanny.prepare(self)
        await super()._register_with_scheduler()
        # Without the offload thread, a write reaches the socket before it returns.
        assert self.batched_stream.comm is not None
        self.batched_stream.comm.allow_offload = False

    async def close(  # type: ignore[override]
        self,
        timeout: float = 30,
        executor_wait: bool = True,
        nanny: bool = True,
        reason: str = "worker-close",
    ) -> str | None:
        self.close_reason = self.close_reason or reason
        return await super().close(timeout, False, nanny, reason)  # its tasks are requeued

    def _pause_only_when_crowded(self) -> None:
        """Its share is not a limit: pausing there would idle a worker beside free memory."""
        manager = self.memory_manager
        if fraction := manager.memory_pause_fraction:

            def adjust() -> None:
                manager.memory_pause_fraction = fraction if self.board.crowded else math.inf

            adjust()
            self.periodic_callbacks["crowded"] = PeriodicCallback(adjust, 200)

    # Messages from the scheduler

    def _take_parcel(self, run_spec: Any, terms: tuple[Any, ...], **task: Any) -> None:
        attempt = TaskAttempt(self, task["key"], run_spec, *terms)
        self.handle_stimulus(ComputeTaskEvent(run_spec=attempt, **task))  # type: ignore[arg-type]

    def _give_back(self, key: Key, stimulus_id: str) -> None:
        if key not in self._at_gate:
            self._stock_steal(key=key, stimulus_id=stimulus_id)
            return
        self.handle_stimulus(FreeKeysEvent(keys=[key], stimulus_id=stimulus_id))
        response = {"key": key, "state": "ready", "stimulus_id": stimulus_id}
        self.batched_send({"op": "steal-response", **response})

    def _allow_company(self, key: Key) -> None:
        self._solos.pop(key, None)
        if (ts := self.state.tasks.get(key)) and isinstance(ts.run_spec, TaskAttempt):
            ts.run_spec.alone = False

    def _remove_workers(self, workers: Iterable[str], stimulus_id: str) -> None:
        for address in workers:
            self._handle_remove_worker(address, stimulus_id)

    # Running a task

    async def execute(self, key: Key, *, stimulus_id: str) -> StateMachineEvent:
        ts = self.state.tasks[key]
        try:
            attempt = await self._pass_gate(ts)
            if attempt is None:
                return RescheduleEvent(key=key, stimulus_id=f"given-back-{time.time()}")
            self._begun[key] = attempt
            await self._announce(attempt)
            attempt.unpack()
            event = await super().execute(key, stimulus_id=stimulus_id)
            if attempt.notes and ts.state in ("executing", "long-running"):
                self._notes[key], attempt.notes = attempt.notes, {}
            return event
        finally:
            self._begun.pop(key, None)
            self._solos.pop(key, None)

    async def _pass_gate(self, ts: TaskState) -> TaskAttempt | None:
        """Wait until the task may begin. None if it has been taken back meanwhile."""
        self._at_gate.add(ts.key)
        try:
            while ts.state == "executing" and self.status is not Status.closing:
                attempt: TaskAttempt = ts.run_spec  # type: ignore[assignment]
                if attempt.alone:
                    self._solos.setdefault(ts.key, attempt)
                if time.monotonic() - self._caught_up_at > FRESH_FOR:
                    await self._catch_up()
                elif self.board.draining or (self._solos and not self._has_room_for(ts.key)):
                    await self._flush()
                    await asyncio.sleep(GATE_POLL)
                elif attempt.resumes:
                    await self._fetch_checkpoint(attempt)
                else:
                    attempt.run_id = ts.run_id
                    return attempt
            return None
        finally:
            self._at_gate.discard(ts.key)

    async def _catch_up(self) -> None:
        """Read what came while a task held the GIL: the next task may have been moved."""
        calm = 0
        for _ in range(10_000):
            await asyncio.sleep(0)
            calm = 0 if has_unread(self.batched_stream.comm) else calm + 1
            if calm == 4:  # the turns of the loop that one message takes
                break
        self._caught_up_at = time.monotonic()

    def _has_room_for(self, key: Key) -> bool:
        """A suspect runs alone. Seceded tasks do not count: they may be waiting for it."""
        seceded = {ts.key for ts in self.state.long_running}
        solos = [other for other in self._solos if other not in seceded]
        return not solos or (solos[0] == key and not self._begun.keys() - seceded)

    async def _announce(self, attempt: TaskAttempt) -> None:
        """The task may hold the GIL or crash, so all news must be out before it begins."""
        news = {"op": "task-started", "key": attempt.key, "run_id": attempt.run_id}
        self.batched_stream.buffer.append(news)
        await self._flush()

    async def _flush(self) -> None:
        stream = self.batched_stream
        if stream.buffer and stream.comm:
            payload, stream.buffer = stream.buffer, []
            with contextlib.suppress(OSError):  # the reader meets the same, and closes the worker
                await stream.comm.write(payload, serializers=stream.serializers)

    def batched_send(self, msg: dict[str, Any]) -> None:
        op = msg["op"]
        if op in ("task-finished", "task-erred"):
            if notes := self._notes.pop(msg["key"], None):
                msg["notes"] = notes
            if sources := self._sources.news():
                super().batched_send({"op": "sources", "sources": sources})
            if self._has_next_task():
                self._send_with_next_task(msg)
                return
        elif op == "reschedule":
            self._notes.pop(msg["key"], None)
        elif op == "long-running":
            attempt = self._begun.get(msg["key"])
            if attempt and (slot := attempt.slot) is not None:
                self.board.secede(slot)
        super().batched_send(msg)

    def _has_next_task(self) -> bool:
        """Whether one is executing to Dask that has not reached the gate yet."""
        return len(self.state.executing) > len(self._begun) + len(self._at_gate)

    def _send_with_next_task(self, msg: dict[str, Any]) -> None:
        """Its announcement takes this along, which spares waking Dask's sender for each task."""
        stream = self.batched_stream
        stream.buffer.append(msg)

        def wake_if_unsent() -> None:
            self._wake_is_due = False
            if stream.buffer:
                stream.waker.set()

        if not self._wake_is_due:
            self._wake_is_due = True
            asyncio.get_running_loop().call_later(GATE_POLL, wake_if_unsent)

    # Checkpoints

    async def _fetch_checkpoint(self, attempt: TaskAttempt) -> None:
        await self._flush()
        with contextlib.suppress(OSError):  # the worker is about to close
            attempt.checkpoint = await self.scheduler.get_checkpoint(key=attempt.key)
        attempt.resumes = False

    async def send_checkpoint(self, attempt: TaskAttempt, state: bytes) -> None:
        await self.scheduler.put_checkpoint(
            key=attempt.key,
            run_id=attempt.run_id,
            state=to_serialize(state),
            sources=self._sources.all(),
        )
