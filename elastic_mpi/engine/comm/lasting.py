"""A stream of Dask's messages that outlasts its connections. To Dask it is a comm.

Each end keeps what it has sent until the other confirms that it has dealt with it. On a new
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

CONFIRM_WITHIN = 0.25
LAST_WORDS_TIMEOUT = 1.0
# Dask holds on to the last thousand batches that it is told were smaller than this.
_LARGE = 10**6


class LastingStream:
    def __init__(self, first: Comm) -> None:
        self.name: str | None = None
        self.peer_address = first.peer_address
        self.local_info, self.remote_info = first.local_info, first.remote_info
        self.heard = 0  # it goes up with each sign of life
        self._comm: Comm | None = None
        self._inbox: deque[Batch] = deque()
        self._unconfirmed: deque[Batch] = deque()
        # In batches, since the stream began.
        self._received = self._handed_out = self._dealt_with = self._sent = self._confirmed = 0
        self._has_mail, self._has_news = asyncio.Event(), asyncio.Event()
        self._has_sent = asyncio.Event()
        self._confirmation: asyncio.TimerHandle | None = None
        self._error: Exception | None = None
        self._is_closed = False

    @property
    def is_connected(self) -> bool:
        return self._comm is not None

    # What Dask calls

    async def read(self) -> Batch:
        if self._dealt_with < self._handed_out:  # Dask reads again only when it has
            self._dealt_with = self._handed_out
            loop = asyncio.get_running_loop()
            self._confirmation = self._confirmation or loop.call_later(CONFIRM_WITHIN, self.pulse)
        while not self._inbox:
            if self._is_closed:
                raise self._error or CommClosedError(f"the stream to {self.peer_address} has ended")
            self._has_mail.clear()
            await self._has_mail.wait()
        self._handed_out += 1
        return self._inbox.popleft()

    async def write(self, batch: Batch, *_: Any, **__: Any) -> int:
        if self._is_closed:
            raise CommClosedError(f"the stream to {self.peer_address} has ended")
        self.send(*batch)
        return _LARGE

    async def close(self) -> None:
        if self._comm and self._sent < self._confirmed + len(self._unconfirmed):
            self._has_sent.clear()
            waiting = asyncio.ensure_future(self._has_sent.wait())
            await asyncio.wait([waiting], timeout=LAST_WORDS_TIMEOUT)
            waiting.cancel()
        comm, self._comm = self._comm, None
        self.abort()
        if comm:
            await comm.close()

    def abort(self) -> None:
        self._is_closed = True
        self._unconfirmed.clear()
        self._has_mail.set()
        self._has_sent.set()
        if self._confirmation:
            self._confirmation.cancel()
        self._drop_connection()

    def closed(self) -> bool:
        return self._is_closed

    # What its owner calls

    def send(self, *messages: Message) -> None:
        if not self._is_closed:
            self._unconfirmed.append(messages)
            self._has_news.set()

    def pulse(self) -> None:
        """Send something, if only a confirmation."""
        self._has_news.set()

    def move_to(self, comm: Comm) -> int:
        """Nothing more is taken from the last connection. Returns how much has arrived."""
        self._drop_connection()
        self._comm = comm
        return self._received

    async def carry(self, comm: Comm, has_arrived: int) -> None:
        """After `move_to`, and until that connection breaks or another takes its place."""
        if self._comm is not comm:
            return
        self._sent = has_arrived
        sending = asyncio.create_task(self._keep_sending(comm))
        try:
            while self._comm is comm:
                confirmed, batches = await comm.read()
                if self._comm is comm:
                    self._take(confirmed, batches)
        except OSError:
            pass  # the owner sees that it is not connected
        except Exception as error:
            self._fail(error)
        finally:
            sending.cancel()
            if self._comm is comm:
                self._drop_connection()

    # For the client's end

    def _arrived(self, batch: Batch) -> Batch:
        """Returns what Dask is to read of it."""
        return batch

    def _was_confirmed(self, batch: Batch) -> None:
        pass

    def _start_again(self) -> list[Batch]:
        """With another end, which has had nothing. Returns what the last did not confirm."""
        unconfirmed = list(self._unconfirmed)
        self._unconfirmed.clear()
        self._received = self._dealt_with = self._sent = self._confirmed = 0
        self._handed_out = -len(self._inbox)
        return unconfirmed

    def _take(self, confirmed: int, batches: Sequence[Batch]) -> None:
        self.heard += 1
        while self._confirmed < confirmed and self._unconfirmed:
            self._confirmed += 1
            self._was_confirmed(self._unconfirmed.popleft())
        for batch in batches:
            self._received += 1
            self._inbox.append(self._arrived(batch))
            self._has_mail.set()

    async def _keep_sending(self, comm: Comm) -> None:
        try:
            while self._comm is comm:
                self._has_news.clear()
                if self._confirmation:
                    self._confirmation.cancel()
                    self._confirmation = None
                unsent = self._confirmed + len(self._unconfirmed) - self._sent
                batches = list(islice(reversed(self._unconfirmed), unsent))[::-1]
                # One message, so that no confirmation overtakes what was said in answer.
                await comm.write((self._dealt_with, batches), on_error="raise")
                self._sent += len(batches)
                del batches
                if not self._has_news.is_set():
                    self._has_sent.set()
                await self._has_news.wait()
        except OSError:
            comm.abort()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """It would meet the same on any other connection."""
        self._error = error
        self.abort()

    def _drop_connection(self) -> None:
        comm, self._comm = self._comm, None
        if comm:
            comm.abort()
