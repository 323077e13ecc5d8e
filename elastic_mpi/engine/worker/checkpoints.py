"""Saves and loads a task's checkpoints, on the thread that asks.

A call behaves as the task's own write to a file would: it waits for a slow disk, and for a new
coordinator, and raises if the disk goes on refusing it.
"""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

from dask.typing import Key
from distributed import Worker, protocol
from distributed.core import rpc
from distributed.utils import in_async_call

from elastic_mpi.code.sources import SourceWatcher
from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.core.results.cost import SMALL
from elastic_mpi.engine import pickling
from elastic_mpi.engine.comm.calls import RetryingCalls
from elastic_mpi.engine.comm.disk import start_disk_call
from elastic_mpi.engine.packing import frames_in, sealed_value
from elastic_mpi.engine.wire import CheckpointReply, TaskReport
from elastic_mpi.engine.worker.folder import file_size, read_value, write_value
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.store.folder import is_lack_of_room
from elastic_mpi.store.results.records import Damaged

logger = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_AFTER = 0.5
GIVE_UP_AFTER = 30.0
_RUNNING = ("executing", "long-running")


class TaskReleased(ElasticMPIError):
    """Nobody wants the outcome of the calling task any more."""


class Checkpoint(Protocol):
    def load(self, default: Any) -> Any:
        """Return a fresh copy of the state, or `default` if it turns out to be damaged."""


class _SentCheckpoint:
    def __init__(self, reply: CheckpointReply) -> None:
        self._joined, self._sizes = reply["state"]
        self._is_plain = reply["is_plain"]

    def load(self, default: Any) -> Any:
        state = protocol.loads(frames_in(bytearray(self._joined), self._sizes))
        return state if self._is_plain else pickle.loads(state)


class _FileCheckpoint:
    """Holds a file open, so that it can still be read after the task has replaced it."""

    def __init__(self, path: str, label: str, ask: Callable[[], Checkpoint | None]) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._label = label
        self._ask = ask

    def load(self, default: Any) -> Any:
        try:
            return read_value(f"/proc/self/fd/{self._descriptor}", self._label)
        except (OSError, Damaged) as error:
            # The coordinator alone judges the file. NFS does not keep a replaced one, and the
            # task then gets its own newer checkpoint.
            logger.debug("Cannot load the checkpoint of %s: %r", self._label, error)
        checkpoint = self._ask()
        return checkpoint.load(default) if checkpoint else default


class Checkpointer:
    def __init__(self, worker: Worker, calls: RetryingCalls, sources: SourceWatcher) -> None:
        self._worker = worker
        self._calls = calls
        self._sources = sources
        self._loop = asyncio.get_running_loop()
        self._pid = os.getpid()

    def last_checkpoint(self, key: Key) -> Checkpoint | None:
        """Find a task's last checkpoint, and hold on to it without loading it."""
        reply = self._call("get_checkpoint", key, as_file=True)
        if "file" in reply:
            path, _, label = reply["file"]
            try:
                return _FileCheckpoint(path, label, lambda: self._from_coordinator(key))
            except OSError as error:
                logger.debug("Cannot open the checkpoint in %s: %r", path, error)
                return self._from_coordinator(key)
        return _SentCheckpoint(reply) if "state" in reply else None

    def _from_coordinator(self, key: Key) -> Checkpoint | None:
        reply = self._call("get_checkpoint", key, as_file=False)
        return _SentCheckpoint(reply) if "state" in reply else None

    def save(self, key: Key, state: object, report: TaskReport, *, irreversible: bool) -> None:
        """Return when the state is on the disk, or raise."""
        refused_for = AwakeClock(suspended_after=2 * RETRY_AFTER, clamps=True)
        details = {"report": report, "irreversible": irreversible}
        while "refused" in (reply := self._try_to_save(key, state, details)):
            if reply.get("for_good") or refused_for.read(time.monotonic()) > GIVE_UP_AFTER:
                raise ElasticMPIError(
                    f"A checkpoint of {key!r} is not saved: {reply['refused']} The task's last "
                    "checkpoint stays, and a retry goes on from there."
                )
            time.sleep(RETRY_AFTER)

    def _try_to_save(self, key: Key, state: object, details: dict[str, Any]) -> CheckpointReply:
        details = {**details, "sources": self._sources.all()}
        packed = pickling.frames_or_size(state, SMALL)
        if isinstance(packed, int):
            reply = self._call("reserve_checkpoint", key, size=file_size(key, packed))
            if "refused" in reply:
                return reply
            if grant := reply.get("grant"):
                details["file"] = grant["name"]
                try:
                    write_value(grant, key, state, sync=True)
                except OSError as error:  # Unless the disk is full, the coordinator may do better.
                    if is_lack_of_room(error):
                        return self._call("put_checkpoint", key, **details, is_disk_full=True)
                else:
                    return self._call("put_checkpoint", key, **details)
            packed = pickling.frames_or_size(state)
            assert not isinstance(packed, int)
        return self._call("put_checkpoint", key, **details, state=sealed_value(packed))

    def _call(self, op: str, key: Key, **arguments: Any) -> CheckpointReply:
        """Call the coordinator, until it knows the attempt. A new one may need a while for that."""
        if os.getpid() != self._pid:
            raise ElasticMPIError("A subprocess of a task cannot save or restore its checkpoint.")
        while (ts := self._worker.state.tasks.get(key)) and ts.state in _RUNNING:
            # The run id may have changed, as a task that is cancelled and submitted again runs on.
            message = {"key": key, "run_id": ts.run_id, **arguments}
            if in_async_call(self._worker.loop):
                return self._call_beside_the_loop(op, message)
            reply: CheckpointReply | None = self._wait(getattr(self._calls, op)(**message))
            if reply is not None:
                return reply
            time.sleep(RETRY_AFTER)
        raise TaskReleased(f"The task {key!r} has ended or has been released.")

    def _call_beside_the_loop(self, op: str, message: dict[str, Any]) -> CheckpointReply:
        """Make a call for a coroutine task, which holds up the worker's own loop meanwhile."""

        async def call() -> CheckpointReply | None:
            async with rpc(self._calls.addr, connection_args=self._worker.connection_args) as to:
                reply: CheckpointReply | None = await getattr(to, op)(**message)
                return reply

        reply = None
        if self._calls.is_open:
            reply = start_disk_call(lambda: asyncio.run(call())).result()
        if reply is None:
            raise ElasticMPIError(
                "A coroutine task cannot wait for a new coordinator to take its checkpoint. Call "
                "checkpoint and restore through asyncio.to_thread."
            )
        return reply

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()
