"""The record of a script, which is a process that has clients, and of what it may reuse."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from elastic_mpi.core.resume.misses import Asked
from elastic_mpi.core.resume.origins import Origin
from elastic_mpi.store.results.copies import Copy


class Fate(Enum):
    OPEN = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class Match(NamedTuple):
    """A stored copy that is a task's result, if its dependencies have not changed."""

    copy: Copy
    origin: Origin


@dataclass(eq=False)
class ScriptRecord:
    """All that the pool knows of one script. Only `resume` writes it."""

    process: str | None  # It calls itself so, if it will tell how it ends.
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    fate: Fate = Fate.OPEN
    connected: set[str] = field(default_factory=set)  # These are its clients.
    modules: Mapping[str, str] = field(default_factory=dict)  # Its last snapshot has these digests.

    # It has released these copies, in this order, and they are retained in case it fails.
    retained: dict[Copy, None] = field(default_factory=dict)
    # It has released these too, and they are on offer to other scripts.
    lent: set[Copy] = field(default_factory=set)
    # A client of its has died holding these, and they are on offer to all.
    orphaned: set[Copy] = field(default_factory=set)
    # These offers have matched its tasks, and it has not taken them.
    matched: set[Copy] = field(default_factory=set)

    # The rest is for the log.
    asked: Asked = field(default_factory=Asked)
    objections: dict[Copy, str] = field(default_factory=dict)
    reused: int = 0
    last_report: str = ""

    def clear_copies(self) -> None:
        self.retained.clear()
        self.lent.clear()
        self.orphaned.clear()
        self.matched.clear()
        self.objections.clear()
