"""What a coordinator writes down for its successor. The field names are part of a stored format."""

from __future__ import annotations

from msgspec import Struct

from elastic_mpi.core.pool.attempts import FailedAttempt, Place


class Process(Struct, frozen=True):
    """Enough for another process on the same machine to see whether it lives."""

    machine: str
    pid: int
    began: int


class KnownSection(Struct, frozen=True):
    id: str
    ranks: int
    workers: dict[int, str] = {}  # their addresses, by rank
    patience: float = 0.0  # the longest lease that one of them may have


class Members(Struct, frozen=True):
    sections: dict[str, KnownSection] = {}  # by the id of their spec
    clients: dict[str, Process] = {}
    are_known: bool = True  # not if the last coordinator's notes are lost


class Underway(Struct, frozen=True, rename={"graph_id": "mark"}):
    """An attempt that was running."""

    graph_id: str | None
    label: str
    place: Place
    started_at: float
    saved: float = 0.0  # its seconds before its last checkpoint


class Past(Struct, frozen=True, rename={"graph_id": "mark"}):
    """The attempts that count against a task."""

    graph_id: str
    attempts: list[FailedAttempt]


class Plugins(Struct, frozen=True):
    """Pickles by name. A nanny's comes with its serial number."""

    scheduler: dict[str, bytes] = {}
    worker: dict[str, bytes] = {}
    nanny: dict[str, tuple[int, bytes]] = {}
