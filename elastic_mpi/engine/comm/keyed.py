"""The `elastic-mpi://` protocol: Dask's TCP, with the key checked both ways before any message.

Dask finds `KeyedBackend` through an entry point, so clients and workers need no change.

A task that holds the GIL can stall either end for minutes. So a caller waits for a listener as long
as the connection lives, as in stock Dask. A listener cannot wait that long for an unknown caller:
it hangs up, and a genuine caller dials again when it wakes.
"""

from __future__ import annotations

import asyncio
import functools
import os
import resource
import time
from pathlib import Path
from typing import Any

from distributed import Client
from distributed.comm.addressing import parse_host_port, unparse_host_port
from distributed.comm.core import CommClosedError, FatalCommClosedError
from distributed.comm.tcp import (
    MAX_BUFFER_SIZE,
    TCP,
    BaseTCPBackend,
    TCPConnector,
    TCPListener,
    get_stream_address,
)
from tornado.iostream import IOStream, StreamClosedError

from elastic_mpi.core.clock import AwakeClock
from elastic_mpi.engine import wire
from elastic_mpi.engine.comm import script_end
from elastic_mpi.engine.comm.disk import disk_call
from elastic_mpi.engine.comm.link import ClientLink, open_link
from elastic_mpi.engine.comm.new_clients import (
    client_starting_at,
    dial_current_address,
    greet_current_address,
)
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.periodic import Jobs
from elastic_mpi.transport import handshake, keys
from elastic_mpi.transport.refusals import Refusals

SCHEME = "elastic-mpi"
PREFIX = f"{SCHEME}://"
TUNNEL_VARIABLE = "ELASTIC_MPI_ALLOW_TUNNEL"

# A caller has this long to prove itself, not counting stalls of the listener's own loop.
PROOF_TIMEOUT = 60.0
POLL_INTERVAL = 0.25
MAX_DIALS = 10

# This has the last key from each file that a listener has accepted. It spares a shared file system
# one read for each connection, and lets a running pool outlive its key file.
_accepted_keys: dict[Path, bytes] = {}


class KeyedComm(TCP):
    """The caller's end of a connection.

    The key check waits for the first read or write, because Dask times `connect` out. Once a client
    has registered on this comm, it forwards everything to that client's `ClientLink`.
    """

    _is_trusted = False
    _link: ClientLink | None = None
    _answer: Any = None  # This holds the answer to a new client's greeting until Dask reads it.
    # A starting client is noted here until it has greeted the scheduler.
    new_client: Client | None = None
    # Looking up a host name takes a thread, which an exiting Python cannot start.
    numeric_address: str

    async def read(self, *args: Any, **kwargs: Any) -> Any:
        if self._link:
            return await self._link.read()
        if (answer := self._answer) is not None:
            self._answer = None
            return answer
        if not self._is_trusted:
            await self._authenticate()
        return await super().read(*args, **kwargs)  # type: ignore[no-untyped-call]

    async def write(self, msg: Any, *args: Any, **kwargs: Any) -> Any:
        if self._link:
            return await self._link.write(msg)
        if client := self.new_client:
            self.new_client = None
            greet = functools.partial(self._greet, msg)
            address = self.peer_address
            self._answer = await greet_current_address(client, address, greet, self._redial)
            return 0
        if not self._is_trusted:
            await self._authenticate()
        if isinstance(msg, dict) and msg.get("op") == "register-client":
            if not msg["client"].startswith(wire.WORKER_CLIENT):
                script_end.follow(self)
            self._link = open_link(self, msg)
            if self._link:
                return 0
        return await super().write(msg, *args, **kwargs)  # type: ignore[no-untyped-call]

    def close(self, *args: Any, **kwargs: Any) -> Any:
        return self._link.close() if self._link else super().close(*args, **kwargs)

    def abort(self, *args: Any, **kwargs: Any) -> None:
        return self._link.abort() if self._link else super().abort(*args, **kwargs)

    def closed(self, *args: Any, **kwargs: Any) -> bool:
        return self._link.closed() if self._link else super().closed(*args, **kwargs)

    def handshake_info(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        ours = {wire.SCRIPT: script_end.process_name(), wire.DIALS_FROM: self.local_address}
        ours[wire.CAMPAIGN] = script_end.campaign_name()
        return {**super().handshake_info(*args, **kwargs), **ours}

    async def _greet(self, handshake: dict[str, Any]) -> Any:
        await self.write(handshake | {wire.DIALS_FROM: self.local_address})
        return await self.read()

    async def _authenticate(self) -> None:
        try:
            for dial in range(MAX_DIALS):
                if dial:
                    await asyncio.sleep(0.01 * (dial - 1))
                    if self.stream is None:
                        raise CommClosedError(f"the connection to {self.peer_address} was closed")
                    await self._redial(self.peer_address)
                if await self._shake_hands():
                    self._is_trusted = True
                    return
            raise CommClosedError(f"{self.peer_address} keeps hanging up during the key check")
        except BaseException:
            self.abort()
            raise

    async def _shake_hands(self) -> bool:
        """Run the key check, and return False if the listener hung up."""
        stream = self.stream
        if stream is None:
            raise CommClosedError(f"the connection to {self.peer_address} was closed")
        greeting = handshake.make_greeting()
        try:
            await stream.write(greeting)
            dialled = stream.socket.getpeername()[:2] if stream.socket else None
            answer = await _read_message(stream, handshake.ANSWER_BYTES)
            key = await self._find_key(greeting, answer)
            if dialled is None:
                return False
            self._check_not_relayed(answer, dialled)
            self.numeric_address = PREFIX + unparse_host_port(*dialled)
            _accepted_keys[keys.key_path()] = key
            await stream.write(handshake.make_proof(key, greeting, answer))
            return await stream.read_bytes(len(handshake.ACCEPTED)) == handshake.ACCEPTED
        except handshake.WrongHandshakeVersion as error:
            raise _refusal(
                f"{self.peer_address} {error}. Use one release of elastic-mpi for the whole pool."
            ) from None
        except handshake.Refused as error:
            raise _refusal(
                f"{self.peer_address} {error}. Another program has that port now, or the pool "
                "was started with another --protocol."
            ) from None
        except FatalCommClosedError:
            raise
        except OSError:
            return False

    async def _find_key(self, greeting: bytes, answer: bytes) -> bytes:
        """Return the key that the listener has proved to hold, or refuse the listener."""
        known = _accepted_keys.get(keys.key_path())
        if known is not None and handshake.answer_is_genuine(known, greeting, answer):
            return known
        try:
            key = await disk_call(keys.read_key)
        except ElasticMPIError as error:
            raise _refusal(str(error)) from None
        if not handshake.answer_is_genuine(key, greeting, answer):
            raise _refusal(keys.wrong_key(self.peer_address))
        return key

    def _check_not_relayed(self, answer: bytes, dialled: handshake.Address) -> None:
        if not handshake.answer_is_from(answer, dialled) and os.environ.get(TUNNEL_VARIABLE) != "1":
            raise _refusal(
                f"{self.peer_address} passes connections on to another address. If that is a "
                f"tunnel of your own, set {TUNNEL_VARIABLE}=1."
            )

    async def _redial(self, address: str) -> None:
        if self.stream is not None:
            self.stream.set_close_callback(None)
            self.stream.close()
        self._finalizer.detach()
        self._is_trusted = False
        host, port = parse_host_port(address.removeprefix(PREFIX))
        try:
            stream = await KeyedConnector.client.connect(
                host, port, max_buffer_size=int(MAX_BUFFER_SIZE)
            )
        except StreamClosedError as error:
            raise CommClosedError(f"{address} went away during the key check") from error
        TCP.__init__(self, stream, PREFIX + get_stream_address(stream), address, self.deserialize)


def _refusal(text: str) -> Exception:
    """Make the kind of error that Dask will handle rightly.

    Until the key has worked once, the user's set-up is at fault, and an OSError would send a
    starting worker into endless retries. After that the fault is one peer's, such as a dead worker
    whose port has a new owner, and only an OSError makes Dask look elsewhere.
    """
    if keys.key_path() in _accepted_keys:
        return FatalCommClosedError(text)
    return ElasticMPIError(text)


async def _read_message(stream: IOStream, size: int) -> bytes:
    start = await stream.read_bytes(handshake.PROTOCOL_BYTES)
    handshake.check_protocol(start)
    return start + await stream.read_bytes(size - len(start))


class KeyedConnector(TCPConnector):
    prefix = PREFIX
    comm_class = KeyedComm

    async def connect(self, address: str, *args: Any, **kwargs: Any) -> Any:
        plainly: Any = super().connect

        def dial(whole_address: str) -> Any:
            return plainly(whole_address.removeprefix(PREFIX), *args, **kwargs)

        if (client := client_starting_at(PREFIX + address)) is None:
            return await dial(address)
        comm = await dial_current_address(client, dial)
        comm.new_client = client
        return comm


class PendingConnections:
    """The connections that have yet to prove that they have the key, bounded in time and number."""

    def __init__(self) -> None:
        # Strangers must not use up the file descriptors that the pool needs.
        self._capacity = max(16, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        self._deadlines: dict[IOStream, float] = {}  # The oldest connection comes first.
        self._clock = AwakeClock()
        self._expiring: asyncio.Task[None] | None = None

    def enter(self, stream: IOStream) -> None:
        if len(self._deadlines) >= self._capacity:
            self._evict(next(iter(self._deadlines)))
        self._deadlines[stream] = self._clock.read(time.monotonic()) + PROOF_TIMEOUT
        if self._expiring is None:
            self._expiring = asyncio.create_task(Jobs(self._evict_overdue).repeat(POLL_INTERVAL))

    def leave(self, stream: IOStream) -> None:
        self._deadlines.pop(stream, None)
        if self._expiring and not self._deadlines:
            self._expiring.cancel()
            self._expiring = None

    def close(self) -> None:
        for stream in list(self._deadlines):
            self._evict(stream)

    def _evict_overdue(self) -> None:
        now = self._clock.read(time.monotonic())
        for stream, deadline in list(self._deadlines.items()):
            if now > deadline:
                self._evict(stream)

    def _evict(self, stream: IOStream) -> None:
        self.leave(stream)
        stream.close()


class KeyedListener(TCPListener):
    """A TCP listener that hands Dask only the connections that pass the key check."""

    prefix = PREFIX

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._pending = PendingConnections()
        self._refusals = Refusals()
        self.introduction: dict[str, Any] = {}  # These entries are added to Dask's handshake.

    async def start(self, *args: Any, **kwargs: Any) -> None:
        self._key = await disk_call(keys.read_key)
        await super().start(*args, **kwargs)  # type: ignore[no-untyped-call]

    async def on_connection(self, comm: Any, *_: Any, **__: Any) -> None:
        await super().on_connection(comm, self.introduction)

    def stop(self, *args: Any, **kwargs: Any) -> None:
        super().stop(*args, **kwargs)  # type: ignore[no-untyped-call]
        self._pending.close()

    async def _prepare_stream(
        self, stream: IOStream, address: str, *_: Any, **__: Any
    ) -> IOStream | None:
        admitted = False
        self._pending.enter(stream)
        try:
            admitted = await self._admit(stream)
        except handshake.Refused as error:
            caller = address.removeprefix(PREFIX)
            self._refusals.report(f"Refused a connection from {caller}, which {error}")
        except OSError:
            pass  # The caller hung up, as a port scan does, or a peer that finds its key wrong.
        finally:
            self._pending.leave(stream)
            if not admitted:
                stream.close()
        return stream if admitted else None

    async def _admit(self, stream: IOStream) -> bool:
        if self.tcp_server is None or stream.closed():  # The listener has stopped meanwhile.
            return False
        listening_at = stream.socket.getsockname()[:2]
        stream.set_nodelay(True)
        try:
            greeting = await _read_message(stream, handshake.GREETING_BYTES)
        except handshake.WrongHandshakeVersion:
            await stream.write(handshake.protocol())  # The caller can then say what is wrong.
            raise
        answer = handshake.make_answer(self._key, greeting, listening_at)
        await stream.write(answer)
        proof = await stream.read_bytes(handshake.PROOF_BYTES)
        if not handshake.proof_is_genuine(self._key, greeting, answer, proof):
            raise handshake.Refused("does not have the key")
        await stream.write(handshake.ACCEPTED)
        return not stream.closed()


class KeyedBackend(BaseTCPBackend):
    _connector_class = KeyedConnector
    _listener_class = KeyedListener
