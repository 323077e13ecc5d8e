"""A worker's stream to its scheduler, with a say in when it is written and read.

Dask does both in the background, so a task that takes the GIL stops them at any point.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from distributed.batched import BatchedSend
from distributed.comm import Comm

from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.network import has_unread
from elastic_mpi.engine.comm.small import write_at_once
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

WAKE_AFTER = 0.01
FRESH_FOR = 0.1  # A worker reads its messages before it begins a task, unless it did this recently.
TURNS_OF_A_MESSAGE = 4  # of the event loop, from its last byte to its handler


async def catch_up_on(comm: Comm | None) -> None:
    """Let its reader handle all that has arrived."""
    calm = 0
    for _ in range(10_000):
        await asyncio.sleep(0)
        calm = 0 if has_unread(comm) else calm + 1
        if calm == TURNS_OF_A_MESSAGE:
            return


class SchedulerStream:
    def __init__(self, stream: BatchedSend, send_later: Callable[[wire.Message], None]) -> None:
        self._stream, self._send_later = stream, send_later
        self.sends_at_once = works(Patch.SILENT_RECALL)
        self._coalesces = self.sends_at_once and works(Patch.COALESCED_SENDS)
        self._caught_up_at = 0.0
        self._wake_is_due = False

    def connected(self) -> None:
        if self.sends_at_once and self._stream.comm:
            # Without the offload thread, a write reaches the socket before it returns.
            self._stream.comm.allow_offload = False

    @property
    def may_be_behind(self) -> bool:
        return self.sends_at_once and time.monotonic() - self._caught_up_at > FRESH_FOR

    async def catch_up(self) -> None:
        """Read what came while a task held the GIL: the next task may have been cancelled."""
        await catch_up_on(self._stream.comm)
        self._caught_up_at = time.monotonic()

    async def send_now(self, *messages: wire.Message) -> None:
        """These, after all that is waiting."""
        if not self.sends_at_once:
            for message in messages:
                self._send_later(message)
            return
        stream = self._stream
        stream.buffer.extend(messages)
        if stream.buffer and stream.comm:
            payload, stream.buffer = stream.buffer, []
            with contextlib.suppress(OSError):  # the reader meets the same, and closes the worker
                if not write_at_once(stream.comm, payload):
                    await stream.comm.write(payload, serializers=stream.serializers)

    def send_with_next(self, message: wire.Message) -> bool:
        """Leave it for the next `send_now`, which spares waking Dask's sender for each task."""
        if self._coalesces:
            self._stream.buffer.append(message)
            if not self._wake_is_due:
                self._wake_is_due = True
                asyncio.get_running_loop().call_later(WAKE_AFTER, self._wake_if_unsent)
        return self._coalesces

    def _wake_if_unsent(self) -> None:
        self._wake_is_due = False
        if self._stream.buffer:
            self._stream.waker.set()
