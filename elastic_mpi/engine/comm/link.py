"""A client's link to its pool, which outlasts connections and coordinators.

A stock client cancels its futures when its stream closes. This stream closes only when the pool
was stopped, or has been out of reach for its --death-timeout.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from distributed import Client
from distributed.comm import Comm, connect

from elastic_mpi.config.units import format_duration
from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm import script_end
from elastic_mpi.engine.comm.calls import PatientCalls
from elastic_mpi.engine.comm.lasting import Batch, LastingStream
from elastic_mpi.engine.comm.new_clients import every_client
from elastic_mpi.engine.comm.replay import Replay
from elastic_mpi.engine.comm.script_code import ScriptCode
from elastic_mpi.engine.comm.successor import PoolIsGone, SuccessorFinder
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.processes import linux
from elastic_mpi.transport.scheduler_file import knock

logger = logging.getLogger(__name__)

STEP = 0.1
POLL_INTERVAL = 0.5
QUIET = 2.0  # the coordinator speaks every second
SPEAK_AFTER = 1.0  # a shorter wait is not worth a line
BUSY_FOR = 15.0  # nor is a silence that a large graph can explain
CONNECT_SECONDS = 2.0
GREETING_SECONDS = 60.0
LAST_CHANCE = 1.0


class ClientLink(LastingStream):
    def __init__(self, first: Comm, client: Client, registration: wire.Message) -> None:
        """`first` is the connection on which the client was about to register."""
        super().__init__(first)
        self._client = client
        self._terms = terms = _terms_of(first)
        plain: Any = client.scheduler
        is_a_workers = client.id.startswith(wire.WORKER_CLIENT) and isinstance(plain, PatientCalls)
        self._of_its_worker: PatientCalls | None = plain if is_a_workers else None
        self._calls = client.scheduler = PatientCalls(plain, terms.epoch, self._of_its_worker)
        path = client.scheduler_file or terms.scheduler_file
        self._finder = SuccessorFinder(Path(path) if path else None, terms.campaign)
        self._greeting = {
            "op": wire.LINK,
            "reply": False,
            "link": secrets.token_hex(8),
            "client": client.id,
            "versions": registration["versions"],
            "process": msgspec.to_builtins(linux.own_process()),
        }
        self._code = ScriptCode(client, terms.address)
        self._replay = Replay(self._code)
        self._pool: str | None = None  # the run that its stream is with
        self._carrying: asyncio.Task[None] | None = None
        self._is_ending = self._has_started = self._is_replaying = self._has_spoken = False
        self._keeping = asyncio.create_task(self._keep_connected())

    async def read(self) -> Batch:
        try:
            while not (batch := await super().read()):
                pass
        except asyncio.CancelledError:  # the client has given up, or is closing
            self.abort()
            raise
        return batch

    def send(self, *messages: wire.Message) -> None:
        snapshots = [each for message in messages for each in self._replay.ahead_of(message)]
        for message in messages:
            self._is_ending |= message["op"] == "close-client"
            self._replay.sending(message)
        super().send(*snapshots, *messages)

    def abort(self) -> None:
        super().abort()
        self._calls.give_up("the client has lost its pool")
        self._finder.close()
        self._keeping.cancel()

    def _arrived(self, batch: Batch) -> Batch:
        return [message for message in batch if not self._takes(message)]

    def _takes(self, message: wire.Message) -> bool:
        match message["op"]:
            case "stream-start":
                is_repeat, self._has_started = self._has_started, True
                return is_repeat
            case wire.CAUGHT_UP:
                self._is_replaying = False
                asyncio.get_running_loop().call_soon(self._go_on)  # after the news before it
            case wire.STOPPED:
                self._is_ending = True
            case _:
                return self._replay.arrived(message)
        return True

    def _was_confirmed(self, batch: Batch) -> None:
        for message in batch:
            self._replay.confirmed(message)

    async def _keep_connected(self) -> None:
        try:
            await self._code.wait_for_scan()
            while True:
                await self._connect()
                await self._watch()
        except (PoolIsGone, ElasticMPIError) as error:
            if not self._is_ending and self._client.status == "running":
                self._say(f"This client gives up, and its futures are cancelled: {error}.")
        except Exception:
            logger.exception("This client's link to its pool met an internal error.")
        finally:
            if not self._is_ending:  # `shutdown()` returns when the coordinator hangs up on it
                self._calls.suspend()
            self.abort()

    async def _watch(self) -> None:
        """Returns when the connection has broken, or may have."""
        assert self._carrying is not None
        awake = AwakeClock()
        heard = self.heard
        heard_at = awake.read(time.monotonic())
        while True:
            await asyncio.wait([self._carrying], timeout=POLL_INTERVAL)
            now = awake.read(time.monotonic())
            if heard != self.heard:
                heard = self.heard
                heard_at = now
            is_silent = not self._of_its_worker and now - heard_at >= QUIET
            if self._carrying.done() or is_silent or self._its_worker_has_moved():
                return

    def _its_worker_has_moved(self) -> bool:
        return self._of_its_worker is not None and self._of_its_worker.epoch > self._terms.epoch

    async def _connect(self) -> None:
        heard = self.heard
        waited = AwakeClock()
        waited.read(time.monotonic())
        address = ""

        def has_recovered() -> bool:
            return self.is_connected and self.heard != heard and not self._its_worker_has_moved()

        dialling: asyncio.Task[bool] | None = None
        try:
            while not has_recovered():
                if self._is_ending and not self.is_connected:
                    raise PoolIsGone("it is closing")
                if not self.is_connected and self._pool:
                    self._calls.suspend()
                if dialling and dialling.done() and dialling.result():
                    return
                last_address = address
                address = self._address()
                if address != last_address or not dialling or dialling.done():
                    if dialling:
                        dialling.cancel()
                    dialling = asyncio.create_task(self._dial(address, has_recovered))
                await asyncio.wait([dialling], timeout=STEP)
                self._mind_the_wait(waited.read(time.monotonic()))
        finally:
            if dialling:
                dialling.cancel()
        self._go_on()

    def _address(self) -> str:
        if self._of_its_worker:
            return str(self._of_its_worker.addr)
        return str(self._finder.successor_to(self._terms.epoch) or self._calls.addr)

    def _mind_the_wait(self, waited: float) -> None:
        if self._of_its_worker:  # whose rank does the waiting
            return
        patience = format_duration(self._terms.patience)
        if waited > self._terms.patience:
            raise PoolIsGone(f"no coordinator has answered for {patience} (--death-timeout)")
        if waited > (BUSY_FOR if self.is_connected else SPEAK_AFTER) and not self._has_spoken:
            self._has_spoken, path = True, self._finder.path
            self._say(
                f"Lost the coordinator at {self._calls.addr}. Waiting up to {patience} for it"
                f"{f', or for a successor on {path}' if path else ''}. Futures stay valid."
            )

    async def _dial(self, address: str, is_needless: Callable[[], bool]) -> bool:
        comm, pool = None, self._calls.pool
        try:
            async with asyncio.timeout(GREETING_SECONDS):
                comm = await connect(address, CONNECT_SECONDS, **pool.connection_args)
                if _is_of_another_release(comm):
                    raise PoolIsGone(f"the coordinator at {address} is of another release")
                if wire.LINKS not in comm.remote_info:
                    raise ConnectionError(f"the scheduler at {address} takes no links yet")
                terms = _terms_of(comm)
                if terms.campaign != self._terms.campaign:
                    raise PoolIsGone(f"another pool has taken its place at {address}")
                if self.is_connected and terms.pool == self._pool:
                    await asyncio.sleep(LAST_CHANCE)  # it may have been busy, and no more
                if terms.epoch >= self._terms.epoch and not is_needless():
                    await self._greet(comm, address, terms)
                    comm = None
                    return True
        except OSError:
            if self._can_have_no_successor() and await _refuses(address):
                raise PoolIsGone(f"nothing listens at {address} any more") from None
        finally:
            if comm:
                self._leave(comm)
        await asyncio.sleep(STEP)
        return False

    def _can_have_no_successor(self) -> bool:
        """And no tunnel, which refuses connections only until it is back."""
        return not self._terms.campaign and self._calls.addr == self._terms.address

    def _leave(self, comm: Comm) -> None:
        if self._comm is comm:
            self._drop_connection()
        comm.abort()

    async def _greet(self, comm: Comm, address: str, terms: wire.LinkOptions) -> None:
        if self._pool:
            self._calls.suspend()
        received = self.move_to(comm)
        await comm.write({**self._greeting, "was_with": self._pool, "received": received})
        if (has_arrived := await comm.read()) is None:
            raise PoolIsGone("the coordinator has given it up for dead")
        is_successor = self._pool not in (None, terms.pool)
        if terms.pool != self._terms.pool and not self._of_its_worker:
            script_end.follow(self._terms.pool, comm)
        self._pool, self._terms = terms.pool, terms
        self._calls.redirect(address, terms.epoch)
        if is_successor:
            self._is_replaying, locks = True, self._calls.locks.held()
            self._unconfirmed += self._replay.for_successor(
                self._client, self._start_again(), locks
            )
        self._carrying = asyncio.create_task(self.carry(comm, has_arrived))
        self._go_on()

    def _go_on(self) -> None:
        if self.is_connected and not self._is_replaying:
            self._calls.resume()
            if self._has_spoken:
                self._has_spoken = False
                self._say(f"Going on with the coordinator at {self._calls.addr}.")

    def _say(self, text: str) -> None:
        if not self._of_its_worker:
            logger.warning("elastic-mpi: %s", text)


def open_link(comm: Comm, registration: wire.Message) -> ClientLink | None:
    """Make the link for a client that is about to register. None leaves it a stock client."""
    if _is_of_another_release(comm):
        logger.warning(
            "elastic-mpi: The coordinator at %s is of another release, so this client works as a "
            "stock Dask client: it sends none of your modules, and does not outlive its "
            "connection. Use one release of elastic-mpi for the pool and its scripts.",
            comm.peer_address,
        )
    elif wire.LINKS in comm.remote_info:
        for client in every_client():
            if client.id == registration["client"]:
                comm.abort()
                return ClientLink(comm, client, registration)
    return None


def _is_of_another_release(comm: Comm) -> bool:
    return any(
        name != wire.LINKS and name.startswith(wire.LINKS_PREFIX) for name in comm.remote_info
    )


async def _refuses(address: str) -> bool:
    return isinstance(await asyncio.to_thread(knock, address), ConnectionRefusedError)


def _terms_of(comm: Comm) -> wire.LinkOptions:
    return msgspec.convert(comm.remote_info[wire.LINKS], wire.LinkOptions)
