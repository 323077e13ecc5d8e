"""Chooses where Dask's servers listen, finds a scheduler by its address, and inspects comms."""

from __future__ import annotations

import asyncio
import fcntl
import struct
import termios
from typing import Any

from distributed import Security
from distributed.comm import Comm, get_address_host
from distributed.core import rpc
from distributed.utils import get_ip

from elastic_mpi.config.settings import Settings
from elastic_mpi.engine import wire
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.scheduler_file import Contact, Missing, NotReady, probe_port

ASK_TIMEOUT = 10.0


def security_for(settings: Settings) -> Security:
    files = {"tls_ca_file": settings.tls_ca_file}
    for role in ("scheduler", "worker", "client"):  # A task can be a client.
        files |= {f"tls_{role}_cert": settings.tls_cert, f"tls_{role}_key": settings.tls_key}
    return Security(**{name: str(path) for name, path in files.items() if path})


def listening(settings: Settings, scheduler: str | None = None) -> dict[str, Any]:
    """Return the arguments that tell a server where to listen.

    With no choice made, a worker listens on its route to the scheduler.
    """
    if settings.interface:
        return {"interface": settings.interface}
    host = settings.host or (get_ip(get_address_host(scheduler)) if scheduler else None)
    if host and ":" in host and not host.startswith("["):
        host = f"[{host}]"
    return {"host": host}


def ask_contact(address: str, settings: Settings) -> Contact:
    """Find a pool by its scheduler's address alone. Raise `NotReady` if nothing answers."""
    if failure := probe_port(address, ASK_TIMEOUT):
        text = f"nothing answers at {address} ({failure.strerror or failure})"
        raise NotReady(text, Missing.ANSWER)
    candidates = [address]
    if "://" not in address:
        candidates = [
            f"{scheme}://{address}" for scheme in dict.fromkeys([settings.protocol, "tcp"])
        ]
    failures: list[Exception] = []
    for candidate in candidates:
        try:
            identity = asyncio.run(
                asyncio.wait_for(_ask_identity(candidate, settings), ASK_TIMEOUT)
            )
        except (OSError, ElasticMPIError) as error:
            failures.append(error)
        else:
            return Contact.from_json(identity)
    if isinstance(failures[0], ElasticMPIError):
        raise failures[0]
    raise NotReady(
        f"{address} does not answer as a scheduler. Use the address as the coordinator prints it, "
        "with its protocol",
        Missing.ANSWER,
    )


async def _ask_identity(address: str, settings: Settings) -> Any:
    arguments = security_for(settings).get_connection_args("worker")
    async with rpc(address, connection_args=arguments, timeout=ASK_TIMEOUT / 2) as scheduler:
        return await scheduler.identity(n_workers=0)


def has_unread(comm: Comm | None) -> bool:
    """Return whether bytes have arrived on a comm that its reader has not read yet."""
    stream = getattr(comm, "stream", None)
    if stream is None or stream.socket is None:
        return False
    waiting = fcntl.ioctl(stream.socket.fileno(), termios.FIONREAD, bytes(4))
    return bool(stream._read_buffer_size or struct.unpack("i", waiting)[0])


def is_caught_up(comm: Comm | None) -> bool:
    """Return whether a comm's reader has handled all that has arrived, and waits for more."""
    stream = getattr(comm, "stream", None)
    if stream is None or stream.closed():
        return True
    return bool(stream.reading()) and not has_unread(comm)


class CloseWatcher:
    """Watches an open connection, so as to say afterwards how it has ended."""

    def __init__(self, comm: Comm) -> None:
        self._stream = getattr(comm, "stream", None)
        self.is_elsewhere = get_address_host(comm.peer_address) != get_address_host(
            comm.local_address
        )
        # With a tunnel in between, the caller's end has another address than is seen from here.
        self._is_direct = comm.remote_info.get(wire.DIALS_FROM) == comm.peer_address

    @property
    def was_closed_by_peer(self) -> bool:
        """Return whether the caller's kernel closed the connection, as when its process ends."""
        return self._is_direct and self._stream is not None and self._stream.error is None
