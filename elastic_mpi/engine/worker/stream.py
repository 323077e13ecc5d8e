"""Lets a worker decide when its stream to the scheduler is written and read.

Dask does both in the background, so a task that takes the GIL can stop them at any point.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from distributed.batched import BatchedSend
from distributed.comm import Comm

from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm.network import is_caught_up
from elastic_mpi.engine.compat.probe import works
from elastic_mpi.engine.compat.uses import Patch

# A worker reads its messages before it begins a task, unless it has done so this recently.
CATCH_UP_INTERVAL = 0.1
# A stream that never pauses must not keep a task from beginning.
CATCH_UP_TIMEOUT = 1.0


async def catch_up_on(comm: Comm | None) -> None:
    """Wait until the comm's reader has handled every message that has arrived."""
    waited = AwakeClock()
    while not is_caught_up(comm) and waited.read(time.monotonic()) < CATCH_UP_TIMEOUT:
        await asyncio.sleep(0)


class SchedulerStream:
    """A stream to one scheduler. Without `silent-recall` it leaves the timing to Dask."""

    def __init__(self, stream: BatchedSend, send_later: Callable[[wire.Message], None]) -> None:
        self._stream = stream
        self._send_later = send_later
        self._sends_at_once = works(Patch.SILENT_RECALL)
        self._caught_up_at = 0.0

    def on_connected(self) -> None:
        if self._sends_at_once and self._stream.comm:
            # Without the offload thread, a write reaches the socket before it returns.
            self._stream.comm.allow_offload = False

    @property
    def may_be_behind(self) -> bool:
        return self._sends_at_once and time.monotonic() - self._caught_up_at > CATCH_UP_INTERVAL

    async def catch_up(self) -> None:
        """Read what arrived while a task held the GIL, as the next task may have been cancelled."""
        await catch_up_on(self._stream.comm)
        self._caught_up_at = time.monotonic()

    async def send_now(self, *messages: wire.Message) -> None:
        """Write everything that waits to be sent, followed by these messages."""
        if not self._sends_at_once:
            for message in messages:
                self._send_later(message)
            return
        stream = self._stream
        stream.buffer.extend(messages)
        if stream.buffer and stream.comm:
            payload = stream.buffer
            stream.buffer = []
            with contextlib.suppress(OSError):  # The stream's reader meets the same error.
                await stream.comm.write(payload, serializers=stream.serializers)
