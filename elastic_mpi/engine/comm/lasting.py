"""A stream of Dask's messages that outlasts its connections. Dask uses it as a comm.

Each end keeps what it has sent until the other confirms that it has processed it. On a new
connection they tell each other how much has arrived, and go on from there.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any

from distributed.comm import Comm, CommClosedError

from elastic_mpi.engine.wire import Message

Batch = Sequence[Message]

CONFIRM_DELAY = 0.25
FLUSH_TIMEOUT = 1.0
# `write` reports this size, because Dask keeps the last thousand batches that were smaller.
_LARGE = 10**6


class ResumableStream:
    """One end of a stream that outlasts its connection."""

    def __init__(self, first: Comm) -> None:
        self.name: str | None = None
        self.peer_address = first.peer_address
        self.local_info = first.local_info
        self.remote_info = first.remote_info
        self.heard = 0  # This counts the other end's signs of life.
        self._comm: Comm | None = None
        self._inbox: deque[Batch] = deque()
        self._unconfirmed: deque[Batch] = deque()
        # These count batches since the stream began.
        self._received = 0
        self._handed_out = 0
        self._processed = 0
        self._sent = 0
        self._confirmed = 0
        self._has_input = asyncio.Event()
        self._has_output = asyncio.Event()
        self._is_flushed = asyncio.Event()
        self._confirmation: asyncio.TimerHandle | None = None
        self._error: Exception | None = None
        self._is_closed = False

    @property
    def is_connected(self) -> bool:
        return self._comm is not None

    # Dask calls these.

    async def read(self) -> Batch:
        # Dask reads again only when it has processed the last batch.
        if self._processed < self._handed_out:
            self._processed = self._handed_out
            loop = asyncio.get_running_loop()
            self._confirmation = self._confirmation or loop.call_later(CONFIRM_DELAY, self.pulse)
        while not self._inbox:
            if self._is_closed:
                raise self._error or CommClosedError(f"the stream to {self.peer_address} has ended")
            self._has_input.clear()
            await self._has_input.wait()
        self._handed_out += 1
        return self._inbox.popleft()

    async def write(self, batch: Batch, *_: Any, **__: Any) -> int:
        if self._is_closed:
            raise CommClosedError(f"the stream to {self.peer_address} has ended")
        self.send(*batch)
        return _LARGE

    async def close(self) -> None:
        if self._comm and self._sent < self._confirmed + len(self._unconfirmed):
            self._is_flushed.clear()
            waiting = asyncio.ensure_future(self._is_flushed.wait())
            await asyncio.wait([waiting], timeout=FLUSH_TIMEOUT)
            waiting.cancel()
        comm = self._comm
        self._comm = None
        self.abort()
        if comm:
            await comm.close()

    def abort(self) -> None:
        self._is_closed = True
        self._unconfirmed.clear()
        self._has_input.set()
        self._is_flushed.set()
        if self._confirmation:
            self._confirmation.cancel()
        self._drop_connection()

    def closed(self) -> bool:
        return self._is_closed

    # The stream's owner calls these.

    def send(self, *messages: Message) -> None:
        if not self._is_closed:
            self._unconfirmed.append(messages)
            self._has_output.set()

    def pulse(self) -> None:
        """Send something, if only a confirmation."""
        self._has_output.set()

    def move_to(self, comm: Comm) -> int:
        """Switch to a new connection, and return how many batches have arrived on earlier ones."""
        self._drop_connection()
        self._comm = comm
        return self._received

    async def serve(self, comm: Comm, has_arrived: int) -> None:
        """Serve the connection given to `move_to` until it breaks or is replaced.

        `has_arrived` is the number of batches that the other end has received.
        """
        if self._comm is not comm:
            return
        self._sent = has_arrived
        sending = asyncio.create_task(self._keep_sending(comm))
        try:
            while self._comm is comm:
                confirmed, batches = await comm.read()
                if self._comm is comm:
                    self._receive(confirmed, batches)
        except OSError:
            pass  # The owner sees that the stream is not connected.
        except Exception as error:
            self._fail(error)
        finally:
            sending.cancel()
            if self._comm is comm:
                self._drop_connection()

    # The client's end overrides or calls these.

    def _on_arrival(self, batch: Batch) -> Batch:
        """Return the part of a batch that Dask is to read."""
        return batch

    def _on_confirmed(self, batch: Batch) -> None:
        pass

    def _reset(self) -> list[Batch]:
        """Start afresh with a new other end, and return what the last one did not confirm."""
        unconfirmed = list(self._unconfirmed)
        self._unconfirmed.clear()
        self._received = 0
        self._processed = 0
        self._sent = 0
        self._confirmed = 0
        self._handed_out = -len(self._inbox)
        return unconfirmed

    def _receive(self, confirmed: int, batches: Sequence[Batch]) -> None:
        self.heard += 1
        while self._confirmed < confirmed and self._unconfirmed:
            self._confirmed += 1
            self._on_confirmed(self._unconfirmed.popleft())
        for batch in batches:
            self._received += 1
            self._inbox.append(self._on_arrival(batch))
            self._has_input.set()

    async def _keep_sending(self, comm: Comm) -> None:
        try:
            while self._comm is comm:
                self._has_output.clear()
                if self._confirmation:
                    self._confirmation.cancel()
                    self._confirmation = None
                unsent = self._confirmed + len(self._unconfirmed) - self._sent
                batches = list(islice(reversed(self._unconfirmed), unsent))[::-1]
                # Both go in one message, so that no confirmation overtakes the replies to it.
                await comm.write((self._processed, batches), on_error="raise")
                self._sent += len(batches)
                del batches
                if not self._has_output.is_set():
                    self._is_flushed.set()
                await self._has_output.wait()
        except OSError:
            comm.abort()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """End the stream on an error that any other connection would meet too."""
        self._error = error
        self.abort()

    def _drop_connection(self) -> None:
        comm = self._comm
        self._comm = None
        if comm:
            comm.abort()
