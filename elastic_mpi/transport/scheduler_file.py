"""Reads and writes the scheduler file, which leads to a pool, and the stop marker beside it.

The file is the JSON that Dask writes, with one more entry, "elastic-mpi". That has the `format`,
and the fields of `Contact` but the address. Readers ignore unknown fields, and refuse a higher
format.

The marker, NAME.stopped, has the time of the stop, and goes when the next coordinator starts. It
ends only jobs that were submitted before that time, so that jobs for a new pool can be submitted at
once. A requeue resets a job's submission time, so such a job asks `sacct` for the first, and exits
if it gets no answer.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import socket
import time
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from elastic_mpi.core.clock import clock_offset
from elastic_mpi.errors import ElasticMPIError
from elastic_mpi.runtime.atomic import replace_text
from elastic_mpi.runtime.retries import disk_error, may_pass
from elastic_mpi.transport import keys
from elastic_mpi.transport.codec import Malformed
from elastic_mpi.transport.shared_files import age_of, open_afresh

FORMAT = 1
BLOCK = "elastic-mpi"
MAX_FILE_BYTES = 16 * 2**20


class Missing(Enum):
    """What keeps a process from its pool.

    A waiting rank logs the value. That log is all that `doctor --sbatch` has of such a rank.
    """

    FILE = "[no-file]"
    ANSWER = "[no-answer]"
    KEY = "[no-key]"


class NotReady(ElasticMPIError):
    """There is no pool to join now, but there may be one a moment later."""

    def __init__(self, text: str, missing: Missing = Missing.FILE) -> None:
        super().__init__(text)
        self.missing = missing


@dataclass(frozen=True)
class Contact:
    """The addresses and the identity of a pool's coordinator. Nothing here is secret."""

    address: str
    control: str | None = None  # Ranks and commands dial this. A stock Dask scheduler has none.
    pool: str | None = None
    host: str = ""
    pid: int = 0
    started: float = 0.0
    state_dir: str | None = None
    key_id: str | None = None  # This public tag lets a client notice that it has the wrong key.
    campaign: str = ""  # It is empty if workers and clients cannot outlive this coordinator.
    epoch: int = 0

    def succeeds(self, other: Contact) -> bool:
        """Return whether the workers of the other coordinator can go on with this one."""
        is_later = (
            bool(self.campaign) and self.campaign == other.campaign and self.epoch > other.epoch
        )
        return is_later and self.address.partition(":")[0] == other.address.partition(":")[0]

    def to_json(self) -> dict[str, Any]:
        ours = dataclasses.asdict(self)
        return {"address": ours.pop("address"), BLOCK: {"format": FORMAT, **ours}}

    @classmethod
    def from_json(cls, data: Any) -> Contact:
        """Parse a scheduler file. Raise `Malformed`, or `ElasticMPIError` for a newer format."""
        if not isinstance(data, dict) or not isinstance(data.get("address"), str):
            raise Malformed("it has no address")
        address = data["address"]
        if BLOCK not in data:
            return cls(address, host=host_and_port(address)[0])
        ours = data[BLOCK]
        if not isinstance(ours, dict) or not isinstance(ours.get("format"), int):
            raise Malformed(f"its {BLOCK} entry has no format")
        if ours["format"] > FORMAT:
            raise ElasticMPIError(
                f"The pool's scheduler file has format {ours['format']}, and this release of "
                f"elastic-mpi reads up to {FORMAT}. Use the coordinator's release here too."
            )
        try:
            contact = msgspec.convert({**ours, "address": address}, cls)
        except msgspec.ValidationError as error:
            raise Malformed(str(error)) from None
        host_and_port(address)
        if contact.control is not None:
            host_and_port(contact.control)
        return contact


def host_and_port(address: str) -> tuple[str, int]:
    """Split `scheme://host:port` or `host:port`, or raise `Malformed`."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host = parts.hostname
        port = parts.port
        if host and port and address.isprintable():
            host.encode("idna")  # The socket module will do this too.
            return host, port
    except ValueError as error:
        raise Malformed(f"{address[:80]!r} is not an address") from error
    raise Malformed(f"{address[:80]!r} is not an address")


def probe_port(address: str, timeout: float = 3.0) -> OSError | None:
    """Try to connect to an address. Return the error, or None if something accepts."""
    try:
        socket.create_connection(host_and_port(address), timeout).close()
    except OSError as error:
        return error
    return None


def is_listening(contact: Contact) -> bool:
    return probe_port(contact.control or contact.address) is None


def read_contact(path: Path) -> Contact:
    try:
        with open_afresh(path) as file:
            owner = os.fstat(file.fileno()).st_uid
            content = file.read(MAX_FILE_BYTES)
    except FileNotFoundError:
        raise NotReady(f"the scheduler file {path} does not exist") from None
    except OSError as error:  # A shared file system's errors can pass.
        raise NotReady(f"the scheduler file {path} cannot be read: {error.strerror}") from error
    if owner != os.geteuid():
        raise ElasticMPIError(
            f"The scheduler file {path} belongs to another user (uid {owner}), who could lead you "
            "to a scheduler of their own. Give --scheduler-file a path in a folder of yours."
        )
    if not content.strip():
        raise NotReady(f"the scheduler file {path} is empty")
    try:
        return Contact.from_json(json.loads(content))
    except Malformed as error:
        raise NotReady(f"{path} is not a scheduler file: {error}") from None
    except (ValueError, RecursionError):
        raise NotReady(f"the scheduler file {path} is half-written, or is not JSON") from None


def find_contact(path: Path, *, must_know: bool = False) -> Contact | None:
    """Read the scheduler file, or return None if it names no pool now.

    With `must_know`, a disk error that may pass is raised, and not taken for a missing file.
    """
    try:
        return read_contact(path)
    except NotReady as error:
        cause = error.__cause__
        if must_know and isinstance(cause, OSError) and may_pass(cause):
            raise cause from None
        return None


def write_contact(path: Path, contact: Contact, identity: dict[str, Any]) -> None:
    """Publish the pool. `identity` is what Dask itself would have written."""
    try:
        replace_text(path, _text_of(contact, identity))
    except OSError as error:
        raise unwritable(path, error) from None


def is_as_written(path: Path, contact: Contact, identity: dict[str, Any]) -> bool:
    """Return whether the file is as `write_contact` left it, with the fewest calls possible."""
    expected = _text_of(contact, identity).encode()
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        return os.read(descriptor, len(expected)) == expected
    finally:
        os.close(descriptor)


def _text_of(contact: Contact, identity: dict[str, Any]) -> str:
    return json.dumps({**identity, **contact.to_json()}, indent=2) + "\n"


def unwritable(path: Path, error: OSError) -> ElasticMPIError:
    advice = (
        "Check that its file system works and has room."
        if may_pass(error)
        else "Give --scheduler-file a path in a writable folder that all your jobs can see."
    )
    return disk_error(error, f"Cannot write the scheduler file {path}: {error.strerror}. {advice}")


def remove_contact(path: Path, pool: str) -> None:
    """Remove the file, unless another pool has taken it over."""
    try:
        contact = find_contact(path, must_know=True)
    except ElasticMPIError:  # It is another user's, or another release's.
        return
    if contact and contact.pool == pool:
        Path(os.path.realpath(path)).unlink(missing_ok=True)


def key_for(contact: Contact) -> bytes:
    """Read the user's key, and check that it is the pool's."""
    key = keys.read_key()
    if contact.key_id not in (None, keys.key_id(key)):
        raise ElasticMPIError(keys.wrong_key(f"the pool at {contact.address}"))
    return key


def _stop_marker(path: Path) -> Path:
    return path.with_name(f"{path.name}.stopped")


def write_stop_marker(path: Path, reason: str) -> None:
    """Tell jobs that are still queued that their pool has ended."""
    marker = {"format": FORMAT, "stopped": time.time(), "reason": reason}
    replace_text(_stop_marker(path), json.dumps(marker) + "\n")


def read_stop_marker(path: Path, *, must_know: bool = False) -> float | None:
    """Return when the last pool on this scheduler file was stopped, by the marker's writer's clock.

    With `must_know`, a disk error that may pass is raised, and not taken for a missing marker.
    """
    try:
        with open_afresh(_stop_marker(path)) as file:
            stopped = float(json.load(file)["stopped"])
    except OSError as error:
        if must_know and may_pass(error):
            raise
        return None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return None
    return stopped if math.isfinite(stopped) else None


def was_stopped_since(path: Path, since: float, *, must_know: bool = False) -> bool:
    """Return whether the stop marker was left after a time on this host's clock."""
    stopped = read_stop_marker(path, must_know=must_know)
    return stopped is not None and _on_own_clock(_stop_marker(path), stopped) >= since


@functools.lru_cache(maxsize=1)  # A waiting rank asks again and again, and each answer is a write.
def _on_own_clock(marker: Path, stopped: float) -> float:
    try:
        return stopped - clock_offset(stopped, age_of(marker), time.time())
    except OSError:  # A host that cannot write here has only the writer's word.
        return stopped


def clear_stop_marker(path: Path) -> None:
    _stop_marker(path).unlink(missing_ok=True)
