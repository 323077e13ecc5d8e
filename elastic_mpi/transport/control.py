"""The control plane, over which ranks and commands talk to the coordinator with ZeroMQ.

Both CURVE key pairs come from the user's key, and neither public half is published. The
handshake proves the coordinator to a peer and encrypts the connection. The peer proves itself
by knowing whom to encrypt for, and again by a secret that starts each of its messages.

That secret stands in for a ZAP handler. A handler in Python needs the GIL a dozen times for each
connection, which a busy scheduler grants every 5 ms; without one, a burst of thousands of ranks
connects in ZeroMQ's own thread.
"""

from __future__ import annotations

import contextlib
import hmac
import secrets
import socket
import time
from typing import Any

import zmq
from zmq.utils import z85

from elastic_mpi.config.values import ports_in
from elastic_mpi.core.pool.messages import Message, Reply, Request
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport import codec
from elastic_mpi.transport.codec import Malformed
from elastic_mpi.transport.keys import derive
from elastic_mpi.transport.refusals import Refusals
from elastic_mpi.transport.scheduler_file import Contact, key_for, probe_port

MAX_MESSAGE_BYTES = 2**20  # This limits a message to the coordinator.
MAX_REPLY_BYTES = 2**28  # A status reply holds the pool's whole history.
MAX_QUEUED_MESSAGES = 1000  # This holds for each peer and direction.
HANDSHAKE_TIMEOUT = 30

_CURVE_OVERHEAD = 64
_SAME_RELEASE = "Use the same release of elastic-mpi for the whole pool."


class Unreachable(ElasticMPIError):
    """No coordinator answered."""


class ControlServer:
    """The coordinator's end of the control plane. No method but `close` blocks."""

    def __init__(self, host: str, key: bytes, ports: str | None = None) -> None:
        self._password = _password(key)
        self._refusals = Refusals()
        self._socket = _open(zmq.Context(), zmq.ROUTER, MAX_MESSAGE_BYTES + _CURVE_OVERHEAD)
        self._socket.curve_secretkey = _secret_key(key, "coordinator")
        self._socket.curve_server = True
        self._socket.router_mandatory = True
        self._socket.router_handover = True
        self._socket.backlog = socket.SOMAXCONN
        try:
            ip = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
            self._socket.ipv6 = ":" in ip
            self._bind(f"[{ip}]" if ":" in ip else ip, ports_in(ports or "0"))
        except (OSError, zmq.ZMQError) as error:
            self.close()
            flags = f"--control-port {ports}, --interface" if ports else "--interface"
            raise ElasticMPIError(
                f"Cannot listen for sections on {host}: {error.strerror}. Check {flags} and --host."
            ) from None
        self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def _bind(self, ip: str, ports: range) -> None:
        for port in ports:
            try:
                self._socket.bind(f"tcp://{ip}:{port or '*'}")
                return
            except zmq.ZMQError as error:
                if error.errno != zmq.EADDRINUSE or port == ports[-1]:
                    raise

    def fileno(self) -> int:
        """Return an edge-triggered descriptor.

        Call `receive` until nothing is left, both when it fires and after any `send`.
        """
        return self._socket.fileno()

    def receive(self, limit: int = 1000) -> list[tuple[str, Message]]:
        """Return the waiting messages with their senders. Fewer than `limit` means that is all."""
        received: list[tuple[str, Message]] = []
        while len(received) < limit:
            try:
                sender, *frames = self._socket.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                break
            peer = sender.decode("latin-1")
            try:
                received.append((peer, self._unwrap(frames)))
            except codec.WrongVersion as error:
                self._refusals.report(f"Refused a process that speaks {error}. {_SAME_RELEASE}")
                # The peer cannot read this, but learns our version from it and gives up.
                self.send(peer, Reply(error=str(error)))
            except Malformed as error:
                self._refusals.report(f"Ignored a control message: {error}")
        return received

    def _unwrap(self, frames: list[bytes]) -> Message:
        size = len(self._password)
        if len(frames) != 1 or not hmac.compare_digest(frames[0][:size], self._password):
            raise Malformed("its sender did not prove that it has the key")
        return codec.decode(frames[0][size:])

    def send(self, peer: str, message: Message) -> bool:
        """Return False if the peer is not connected. One that has stopped reading misses out."""
        try:
            self._socket.send(peer.encode("latin-1"), zmq.NOBLOCK | zmq.SNDMORE)
        except zmq.Again:
            return True
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        body = b""  # A message that has begun must be ended, or the next one would join it.
        try:
            body = codec.encode(message)
        finally:
            self._socket.send(body, zmq.NOBLOCK)
        return True

    def close(self, linger: float = 0.5) -> None:
        _close(self._socket, linger)


class ControlClient:
    """A peer's end of the control plane. It connects, and reconnects, in the background."""

    def __init__(
        self,
        address: str,
        key: bytes,
        context: zmq.Context[Any] | None = None,
        *,
        watched: bool = False,
    ) -> None:
        """Many clients in one process can share a `context`, and so its two threads."""
        self.address = address
        self._shares_context = context is not None
        self.peer = secrets.token_hex(12)
        self._password = _password(key)
        self._refusals = Refusals()
        secret = _secret_key(key, "peer")
        self.socket = _open(context or zmq.Context(), zmq.DEALER, MAX_REPLY_BYTES)
        self.socket.curve_secretkey = secret
        self.socket.curve_publickey = zmq.curve_public(secret)
        self.socket.curve_serverkey = zmq.curve_public(_secret_key(key, "coordinator"))
        self.socket.routing_id = self.peer.encode()
        self.socket.reconnect_ivl_max = 2000
        self.socket.ipv6 = "[" in address
        self._cuts = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) if watched else None
        try:
            self.socket.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise Unreachable(f"{address} is not a control address: {error.strerror}") from None

    def send(self, message: Message) -> None:
        """Queue a message. If the queue is full the coordinator is long gone, and it is dropped."""
        data = self._password + codec.encode(message)
        if len(data) > MAX_MESSAGE_BYTES:
            raise ElasticMPIError(
                f"A {type(message).__name__} message of {len(data)} bytes is over the "
                f"coordinator's limit of {MAX_MESSAGE_BYTES}."
            )
        with contextlib.suppress(zmq.Again):
            self.socket.send(data, zmq.NOBLOCK)

    def receive(self) -> list[Message]:
        received: list[Message] = []
        while True:
            try:
                received.append(codec.decode(self.socket.recv(zmq.NOBLOCK)))
            except zmq.Again:
                return received
            except codec.WrongVersion as error:
                raise ElasticMPIError(
                    f"The coordinator at {self.address} speaks {error}. {_SAME_RELEASE}"
                ) from None
            except Malformed as error:
                self._refusals.report(f"Ignored a message from the coordinator: {error}")

    def was_cut(self) -> bool:
        """Return whether the connection of a `watched` client has closed since the last call."""
        was_cut = False
        while self._cuts and self._cuts.poll(0):
            was_cut = bool(self._cuts.recv_multipart())
        return was_cut

    def close(self, linger: float = 0.0) -> None:
        """Give unsent messages up to `linger` seconds to leave."""
        if self._cuts and not self._cuts.closed:
            self.socket.disable_monitor()
            self._cuts.close(linger=0)
        if self._shares_context:
            self.socket.close(linger=int(linger * 1000))
        else:
            _close(self.socket, linger)


def request(contact: Contact, verb: str, *, timeout: float = 10, **args: Any) -> dict[str, Any]:
    """Ask the coordinator one thing and wait for its answer."""
    if contact.control is None:
        raise ElasticMPIError(
            f"The scheduler at {contact.address} is a stock Dask scheduler, not a pool's "
            "coordinator. Start the pool with elastic-mpi."
        )
    key = key_for(contact)
    deadline = time.monotonic() + timeout
    # ZeroMQ would redial in silence until the deadline, but a plain socket says why it fails.
    if error := probe_port(contact.control, timeout):
        raise Unreachable(
            f"No coordinator answers at {contact.control} ({error.strerror or error}). "
            "The pool has ended, or this host cannot reach it."
        )
    with contextlib.closing(ControlClient(contact.control, key)) as client:
        client.send(Request(verb, args))
        while (left := deadline - time.monotonic()) > 0:
            client.socket.poll(int(left * 1000) + 1)
            for message in client.receive():
                if isinstance(message, Reply):
                    if message.error is not None:
                        raise ElasticMPIError(message.error)
                    return message.result
    raise Unreachable(
        f"The coordinator at {contact.control} (process {contact.pid} on {contact.host}) did not "
        f"answer within {timeout:g} s. It is very busy or suspended."
    )


def _secret_key(key: bytes, role: str) -> bytes:
    secret: bytes = z85.encode(derive(key, f"curve {role}"))
    return secret


def _password(key: bytes) -> bytes:
    return derive(key, "control password")[:16]


def _open(context: zmq.Context[Any], kind: int, max_bytes: int) -> zmq.Socket[bytes]:
    if not zmq.has("curve"):
        raise ElasticMPIError(
            "This pyzmq was built without CURVE, which protects the pool. "
            "Install the wheel: pip install --force-reinstall --only-binary :all: pyzmq"
        )
    opened: zmq.Socket[bytes] = context.socket(kind)
    opened.linger = 0
    opened.maxmsgsize = max_bytes
    opened.hwm = MAX_QUEUED_MESSAGES
    opened.handshake_ivl = HANDSHAKE_TIMEOUT * 1000
    # A host that vanishes closes nothing, so let the kernel find its connections.
    opened.tcp_keepalive = 1
    opened.tcp_keepalive_idle = 60
    opened.tcp_keepalive_intvl = 20
    return opened


def _close(opened: zmq.Socket[bytes], linger: float) -> None:
    if not opened.closed:
        opened.close(linger=int(linger * 1000))
        opened.context.term()
