"""The records that a coordinator leaves for its successor.

The field names are part of a stored format.
"""

from __future__ import annotations

from msgspec import Struct

from elastic_mpi.core.pool.attempts import FailedAttempt, Place


class Process(Struct, frozen=True):
    """Identifies a process, so that another on the same machine can see whether it lives."""

    machine: str
    pid: int
    began: int


class KnownSection(Struct, frozen=True, rename={"longest_lease": "patience"}):
    """A section that the successor should wait for."""

    id: str
    ranks: int
    workers: dict[int, str] = {}  # These are their addresses, by rank.
    longest_lease: float = 0.0  # No worker of the section has a longer one.


class Members(Struct, frozen=True):
    """The sections and clients of a coordinator."""

    sections: dict[str, KnownSection] = {}  # The key is the id of the section's spec.
    clients: dict[str, Process] = {}
    are_known: bool = True  # This is false if the last coordinator's handover is lost.


class Underway(Struct, frozen=True, rename={"graph_id": "mark"}):
    """An attempt that was running when the record was written."""

    graph_id: str | None
    label: str
    place: Place
    started_at: float
    saved: float = 0.0  # The attempt had run for this many seconds at its last checkpoint.


class Past(Struct, frozen=True, rename={"graph_id": "mark"}):
    """The failed attempts that count against a task."""

    graph_id: str
    attempts: list[FailedAttempt]


class Plugins(Struct, frozen=True):
    """The pickles of registered plugins, by name. A nanny plugin has a serial number too."""

    scheduler: dict[str, bytes] = {}
    worker: dict[str, bytes] = {}
    nanny: dict[str, tuple[int, bytes]] = {}
