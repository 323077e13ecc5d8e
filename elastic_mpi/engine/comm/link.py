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
from elastic_mpi.engine.comm.calls import RetryingCalls
from elastic_mpi.engine.comm.lasting import Batch, ResumableStream
from elastic_mpi.engine.comm.new_clients import every_client
from elastic_mpi.engine.comm.replay import Replay
from elastic_mpi.engine.comm.script_code import ScriptCode
from elastic_mpi.engine.comm.successor import PoolIsGone, SuccessorFinder
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.processes import linux
from elastic_mpi.transport.scheduler_file import probe_port

logger = logging.getLogger(__name__)

RETRY_INTERVAL = 0.1
POLL_INTERVAL = 0.5
SILENCE_TIMEOUT = 2.0  # The coordinator sends something every second.
WARN_AFTER = 1.0  # A shorter wait is not worth a warning.
WARN_OF_SILENCE_AFTER = 15.0  # A large graph can explain a shorter silence.
CONNECT_TIMEOUT = 2.0
GREETING_TIMEOUT = 60.0
# A coordinator that was only busy gets this long to speak on the old connection.
RECOVERY_GRACE = 1.0


class ClientLink(ResumableStream):
    """The client's end of the stream, with a task that keeps it connected."""

    def __init__(self, first: Comm, client: Client, registration: wire.Message) -> None:
        """Take the place of `first`, the connection on which the client was about to register."""
        super().__init__(first)
        self._client = client
        options = _options_of(first)
        self._options = options
        plain: Any = client.scheduler
        is_in_worker = client.id.startswith(wire.WORKER_CLIENT) and isinstance(plain, RetryingCalls)
        self._worker_calls: RetryingCalls | None = plain if is_in_worker else None
        self._calls = RetryingCalls(plain, options.epoch, self._worker_calls)
        client.scheduler = self._calls
        path = client.scheduler_file or options.scheduler_file
        self._finder = SuccessorFinder(Path(path) if path else None, options.campaign)
        self._greeting = {
            "op": wire.LINK,
            "reply": False,
            "link": secrets.token_hex(8),
            "client": client.id,
            "versions": registration["versions"],
            "process": msgspec.to_builtins(linux.own_process()),
        }
        self._code = ScriptCode(client, options.address)
        self._replay = Replay(self._code)
        # This is the id of the coordinator's run that the stream belongs to.
        self._pool: str | None = None
        self._carrying: asyncio.Task[None] | None = None
        self._is_ending = False
        self._has_started = False
        self._is_replaying = False
        self._has_warned = False
        self._reconnecting = asyncio.create_task(self._keep_connected())

    async def read(self) -> Batch:
        batch: Batch = ()
        try:
            while not batch:  # All of a batch may have been intercepted.
                batch = await super().read()
        except asyncio.CancelledError:  # The client has given up, or is closing.
            self.abort()
            raise
        return batch

    def send(self, *messages: wire.Message) -> None:
        snapshots = [each for message in messages for each in self._replay.attach_snapshot(message)]
        for message in messages:
            self._is_ending |= message["op"] == "close-client"
            self._replay.on_sending(message)
        super().send(*snapshots, *messages)

    def abort(self) -> None:
        super().abort()
        self._calls.give_up("the client has lost its pool")
        self._finder.close()
        self._reconnecting.cancel()

    def _on_arrival(self, batch: Batch) -> Batch:
        return [message for message in batch if not self._intercept(message)]

    def _intercept(self, message: wire.Message) -> bool:
        """Act on a message, and return whether it must be hidden from Dask."""
        match message["op"]:
            case "stream-start":
                is_repeat = self._has_started
                self._has_started = True
                return is_repeat
            case wire.CAUGHT_UP:
                self._is_replaying = False
                # Calls resume only when Dask has handled the earlier messages.
                asyncio.get_running_loop().call_soon(self._resume)
            case wire.STOPPED:
                self._is_ending = True
            case _:
                return self._replay.intercept(message)
        return True

    def _on_confirmed(self, batch: Batch) -> None:
        for message in batch:
            self._replay.on_confirmed(message)

    async def _keep_connected(self) -> None:
        try:
            await self._code.wait_for_scan()
            while True:
                await self._connect()
                await self._wait_for_break()
        except (PoolIsGone, ElasticMPIError) as error:
            if not self._is_ending and self._client.status == "running":
                self._warn(f"This client gives up, and its futures are cancelled: {error}.")
        except Exception:
            logger.exception("This client's link to its pool met an internal error.")
        finally:
            # `shutdown()` returns when the coordinator hangs up, so that call must go on.
            if not self._is_ending:
                self._calls.suspend()
            self.abort()

    async def _wait_for_break(self) -> None:
        """Return when the connection has broken, or may have."""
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
            is_silent = not self._worker_calls and now - heard_at >= SILENCE_TIMEOUT
            if self._carrying.done() or is_silent or self._has_worker_moved():
                return

    def _has_worker_moved(self) -> bool:
        return self._worker_calls is not None and self._worker_calls.epoch > self._options.epoch

    async def _connect(self) -> None:
        """Dial until a coordinator answers, or until the old connection comes back to life."""
        heard = self.heard
        waited = AwakeClock()
        waited.read(time.monotonic())
        address = ""

        def has_recovered() -> bool:
            return self.is_connected and self.heard != heard and not self._has_worker_moved()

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
                address = self._choose_address()
                if address != last_address or not dialling or dialling.done():
                    if dialling:
                        dialling.cancel()
                    dialling = asyncio.create_task(self._dial(address, has_recovered))
                await asyncio.wait([dialling], timeout=RETRY_INTERVAL)
                self._check_wait(waited.read(time.monotonic()))
        finally:
            if dialling:
                dialling.cancel()
        self._resume()

    def _choose_address(self) -> str:
        if self._worker_calls:
            return str(self._worker_calls.addr)
        return str(self._finder.successor_to(self._options.epoch) or self._calls.addr)

    def _check_wait(self, waited: float) -> None:
        """Warn of a long wait, and give up after --death-timeout."""
        if self._worker_calls:  # A worker's rank decides how long to wait.
            return
        limit = format_duration(self._options.death_timeout)
        if waited > self._options.death_timeout:
            raise PoolIsGone(f"no coordinator has answered for {limit} (--death-timeout)")
        warn_after = WARN_OF_SILENCE_AFTER if self.is_connected else WARN_AFTER
        if waited > warn_after and not self._has_warned:
            self._has_warned = True
            path = self._finder.path
            self._warn(
                f"Lost the coordinator at {self._calls.addr}. Waiting up to {limit} for it"
                f"{f', or for a successor on {path}' if path else ''}. Futures stay valid."
            )

    async def _dial(self, address: str, has_recovered: Callable[[], bool]) -> bool:
        """Try once to move the stream to this address, and return whether it has moved."""
        comm = None
        pool = self._calls.pool
        try:
            async with asyncio.timeout(GREETING_TIMEOUT):
                comm = await connect(address, CONNECT_TIMEOUT, **pool.connection_args)
                if _is_of_another_release(comm):
                    raise PoolIsGone(f"the coordinator at {address} is of another release")
                if wire.LINKS not in comm.remote_info:
                    raise ConnectionError(f"the scheduler at {address} takes no links yet")
                options = _options_of(comm)
                if options.campaign != self._options.campaign:
                    raise PoolIsGone(f"another pool has taken its place at {address}")
                if self.is_connected and options.pool == self._pool:
                    await asyncio.sleep(RECOVERY_GRACE)
                if options.epoch >= self._options.epoch and not has_recovered():
                    await self._greet(comm, address, options)
                    comm = None
                    return True
        except OSError:
            if self._is_only_address() and await _is_refused(address):
                raise PoolIsGone(f"nothing listens at {address} any more") from None
        finally:
            if comm:
                self._abandon(comm)
        await asyncio.sleep(RETRY_INTERVAL)
        return False

    def _is_only_address(self) -> bool:
        """Return whether the pool can have no successor, and is reached without a tunnel.

        A tunnel refuses connections only until it is back.
        """
        return not self._options.campaign and self._calls.addr == self._options.address

    def _abandon(self, comm: Comm) -> None:
        if self._comm is comm:
            self._drop_connection()
        comm.abort()

    async def _greet(self, comm: Comm, address: str, options: wire.LinkOptions) -> None:
        """Move the stream to a new connection, and replay it if the coordinator is a successor."""
        if self._pool:
            self._calls.suspend()
        received = self.move_to(comm)
        await comm.write({**self._greeting, "was_with": self._pool, "received": received})
        has_arrived = await comm.read()
        if has_arrived is None:
            raise PoolIsGone("the coordinator has given it up for dead")
        is_successor = self._pool not in (None, options.pool)
        if options.pool != self._options.pool and not self._worker_calls:
            script_end.follow(comm)
        self._pool = options.pool
        self._options = options
        self._calls.redirect(address, options.epoch)
        if is_successor:
            self._is_replaying = True
            locks = self._calls.locks.held()
            self._unconfirmed += self._replay.batches_for_successor(
                self._client, self._reset(), locks
            )
        self._carrying = asyncio.create_task(self.serve(comm, has_arrived))
        self._resume()

    def _resume(self) -> None:
        if self.is_connected and not self._is_replaying:
            self._calls.resume()
            if self._has_warned:
                self._has_warned = False
                self._warn(f"Going on with the coordinator at {self._calls.addr}.")

    def _warn(self, text: str) -> None:
        if not self._worker_calls:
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


async def _is_refused(address: str) -> bool:
    return isinstance(await asyncio.to_thread(probe_port, address), ConnectionRefusedError)


def _options_of(comm: Comm) -> wire.LinkOptions:
    return msgspec.convert(comm.remote_info[wire.LINKS], wire.LinkOptions)
