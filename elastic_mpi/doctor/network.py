"""Checks that this host can join the pool: its interface, the key and the coordinator's ports."""

from __future__ import annotations

import ipaddress
import socket
from collections.abc import Iterator, Mapping

from elastic_mpi.config.settings import Settings
from elastic_mpi.core.text import counted
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.site.checks.obstacles import ipv4_interfaces
from elastic_mpi.site.checks.surroundings import Finding, Level, check_versions, package_versions
from elastic_mpi.transport import keys
from elastic_mpi.transport.control import request
from elastic_mpi.transport.scheduler_file import (
    Contact,
    NotReady,
    host_and_port,
    key_for,
    probe_port,
    read_contact,
)

CONNECT_SECONDS = 5.0


def network_findings(settings: Settings, *, hosts: int) -> Iterator[Finding]:
    """Check this host's way to the pool. The ranks are spread over `hosts` hosts."""
    assert settings.scheduler_file is not None  # The flag has a default.
    contact = None
    try:
        contact = read_contact(settings.scheduler_file)
    except NotReady as error:
        yield Finding("coordinator", Level.SKIPPED, f"No pool is running: {error}.")
    except ElasticMPIError as error:
        yield Finding("coordinator", Level.PROBLEM, str(error))
    route = _address_towards(contact) if contact else None
    yield check_interface(settings.interface, ipv4_interfaces(), route, hosts)
    key = _check_key(contact)
    yield key
    if contact:
        yield from _check_coordinator(contact, has_key=key.level is Level.OK)


def check_interface(
    chosen: str | None, interfaces: Mapping[str, str], route: str | None, hosts: int
) -> Finding:
    """Check the `chosen` interface. `route` is our address towards the coordinator, if known."""
    listed = ", ".join(f"{name} ({address})" for name, address in interfaces.items())
    outward = [name for name, address in interfaces.items() if not _is_loopback(address)]
    leading = next((name for name, address in interfaces.items() if address == route), None)

    def finding(level: Level, text: str, fix: str = "") -> Finding:
        return Finding("interface", level, text, fix)

    if chosen and chosen not in interfaces:
        text = f"There is no interface {chosen!r} with an IPv4 address."
        return finding(Level.PROBLEM, text, f"Choose from: {listed}.")
    if chosen and chosen not in outward and (hosts > 1 or leading in outward):
        text = f"Other hosts cannot reach workers on {chosen}."
        return finding(Level.PROBLEM, text, f"Use --interface {leading or 'with a real network'}.")
    if chosen and leading in outward and leading != chosen:
        text = f"Workers would listen on {chosen}, but the coordinator is reached over {leading}."
        fix = f"Give every section the same network, such as --interface {leading}."
        return finding(Level.WARNING, text, fix)
    if chosen or leading:
        return finding(Level.OK, f"Workers will listen on {chosen or leading}.")
    if len(outward) > 1:
        best = next((name for name in outward if name.startswith(("ib", "hsn"))), "NAME")
        text = f"Dask will take the default route's, often the slowest of: {', '.join(outward)}."
        return finding(Level.WARNING, text, f"Choose one with --interface {best}.")
    return finding(Level.OK, f"There is no choice to make: {', '.join(outward or interfaces)}.")


def _address_towards(contact: Contact) -> str | None:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect(host_and_port(contact.address))  # This picks a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError:
        return None  # The check of the coordinator reports it.


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_key(contact: Contact | None) -> Finding:
    try:
        key_for(contact) if contact else keys.read_key()
    except ElasticMPIError as error:
        if isinstance(error, keys.KeyMissing) and not (contact and contact.control):
            text = f"The first coordinator will make {keys.key_path()}."
            return Finding("key", Level.SKIPPED, text)
        return Finding("key", Level.PROBLEM, str(error))
    whose = "is the pool's" if contact and contact.key_id else "is valid and private"
    return Finding("key", Level.OK, f"{keys.key_path()} {whose}.")


def _check_coordinator(contact: Contact, *, has_key: bool) -> Iterator[Finding]:
    for address in filter(None, (contact.control, contact.address)):
        if error := probe_port(address, CONNECT_SECONDS):
            text = f"Cannot reach {address} on {contact.host}: {error.strerror or error}."
            yield Finding("coordinator", Level.PROBLEM, text, _why_unreachable(contact, error))
            return
    if contact.control and not has_key:
        text = f"{contact.address} is open, but will not answer without the key."
        yield Finding("coordinator", Level.SKIPPED, text)
        return
    try:
        reply = request(contact, "ping")
    except ElasticMPIError as error:
        yield Finding("coordinator", Level.PROBLEM, str(error))
        return
    text = f"{contact.address} answers, and has {counted(reply['workers'], 'worker')}."
    yield Finding("coordinator", Level.OK, text)
    yield check_versions(package_versions(), reply["versions"])


def _why_unreachable(contact: Contact, error: OSError) -> str:
    if _is_loopback(host_and_port(contact.address)[0]) and contact.host != socket.gethostname():
        return "It listens on loopback only. Start it with an --interface that this host reaches."
    if isinstance(error, ConnectionRefusedError):
        return "It has ended and left its scheduler file behind. Start a coordinator."
    return (
        "Its host is gone, a firewall is in the way, or it listens on a network that this host "
        "is not on. Start it with an --interface that all nodes share."
    )
