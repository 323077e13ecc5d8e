"""Finds what would stop a server on this host: its address, TLS files, port or scheduler file."""

from __future__ import annotations

import errno
import os
import socket
import ssl
from collections.abc import Iterator
from pathlib import Path

import psutil

from elastic_mpi.config.settings import Settings, flag_of
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.transport.lock import refuse_if_live


def coordinator_problems(settings: Settings) -> list[str]:
    """Return the problems that would stop a coordinator or a standby here."""
    # A live pool would hold the port too, and is the better explanation.
    found = [*_network(settings), *_own_file(settings), *_job_script(settings)]
    return found if found or settings.standby else [*_scheduler_port(settings)]


def joining_problems(settings: Settings) -> list[str]:
    """Return the problems that would keep a rank here from joining a pool."""
    return [*_network(settings), *_joinable_file(settings)]


def _network(settings: Settings) -> Iterator[str]:
    interfaces = ipv4_interfaces() if settings.interface else {}
    if settings.interface and settings.interface not in interfaces:
        listed = ", ".join(f"{name} ({address})" for name, address in interfaces.items())
        yield (
            f"--interface {settings.interface!r} is not an interface with an IPv4 address on "
            f"{socket.gethostname()}. Choose from: {listed}."
        )
    if settings.host and (error := bind_error(settings.host, 0)):
        yield (
            f"--host {settings.host!r} is not an address of {socket.gethostname()}: "
            f"{error.strerror}. A section on several nodes needs --interface instead."
        )
    yield from _tls(settings)


def ipv4_interfaces() -> dict[str, str]:
    """Return the IPv4 address of each of this host's interfaces."""
    return {
        name: address.address
        for name, addresses in sorted(psutil.net_if_addrs().items())
        for address in reversed(addresses)  # The first one wins, as in Dask.
        if address.family == socket.AF_INET
    }


def _tls(settings: Settings) -> Iterator[str]:
    files = {name: getattr(settings, name) for name in ("tls_ca_file", "tls_cert", "tls_key")}
    unreadable = [name for name, path in files.items() if path and not is_readable(path)]
    if unreadable:
        yield from (f"{flag_of(name)} {files[name]} is not a readable file." for name in unreadable)
        return
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if settings.tls_ca_file:
            context.load_verify_locations(settings.tls_ca_file)
        if settings.tls_cert:
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except ssl.SSLError as error:
        yield (
            f"The TLS files cannot be loaded ({error.reason or 'not PEM'}). --tls-ca-file and "
            "--tls-cert need PEM certificates, and --tls-key the latter's key with no passphrase."
        )
    if settings.protocol == "tls" and not settings.tls_ca_file:
        import dask.config

        if not dask.config.get("distributed.comm.tls.ca-file", None):
            yield (
                "--protocol tls needs --tls-ca-file, --tls-cert and --tls-key, or "
                "distributed.comm.tls in Dask's configuration."
            )


def is_readable(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)


def bind_error(host: str, port: int) -> OSError | None:
    """Try to bind a socket, and return the error if that fails."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host.strip("[]"), port))
    except OSError as error:
        return error
    return None


def listening_host(settings: Settings) -> str:
    return settings.host or ipv4_interfaces().get(settings.interface or "", "")


def _scheduler_port(settings: Settings) -> Iterator[str]:
    port = settings.scheduler_port
    if port and (error := bind_error(listening_host(settings), port)):
        why = "is in use" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        yield (
            f"--scheduler-port {port} {why} on {socket.gethostname()}. Choose another, or leave "
            "the flag out to get a free one."
        )


def _joinable_file(settings: Settings) -> Iterator[str]:
    """Check a scheduler file's path. Its folder may be missing, as the coordinator may make it."""
    path = settings.scheduler_file
    if path is None:
        return
    if os.path.isdir(path):
        yield f"--scheduler-file {path} is a folder. Name a file, such as {path}/scheduler.json."
        return
    ancestor = nearest_existing(path.parent)
    if not os.path.isdir(ancestor):
        yield f"--scheduler-file {path} cannot exist, as {ancestor} is no folder. Check the path."


def _own_file(settings: Settings) -> Iterator[str]:
    """Check that a coordinator can write its scheduler file, and that no live pool has it."""
    path = settings.scheduler_file
    if path is None:
        return
    if impossible := list(_joinable_file(settings)):
        yield from impossible
    elif not os.path.isdir(path.parent):
        yield (
            f"--scheduler-file {path} is in a folder that does not exist. Make {path.parent}, "
            "or choose one that all your jobs can see."
        )
    elif not os.access(path.parent, os.W_OK | os.X_OK):
        yield (
            f"--scheduler-file {path} is in a folder that you cannot write to. Choose a writable "
            "one that all your jobs can see."
        )
    elif not settings.standby:
        try:
            refuse_if_live(path)
        except ElasticMPIError as error:
            yield str(error)


def nearest_existing(path: Path) -> Path:
    return next(level for level in (path, *path.parents) if os.path.exists(level))


def _job_script(settings: Settings) -> Iterator[str]:
    for path in settings.scripts:
        if not is_readable(path):
            advice = "Name a job script that starts one section."
            yield f"--sbatch {path} is not a readable file. {advice}"
        elif b"\r\n" in path.read_bytes():
            yield (
                f"--sbatch {path} has Windows (CRLF) line ends, which Slurm refuses. "
                "Convert it with dos2unix or sed -i 's/\\r$//'."
            )
