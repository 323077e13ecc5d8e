"""The record of a script, which is a process that has clients, and of what it may reuse."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from elastic_mpi.core.resume.misses import Asked
from elastic_mpi.core.resume.origins import Origin
from elastic_mpi.store.results.copies import Copy


class Match(NamedTuple):
    """A stored copy that is a task's result, if its dependencies have not changed."""

    copy: Copy
    origin: Origin


@dataclass(eq=False)
class ScriptRecord:
    """All that the pool knows of a script while it has clients. Only `resume` writes it."""

    process: str  # It calls itself so. A client that gives no such name is a process of its own.
    signature: str  # Labels and exit codes have this name, which scripts under `run` share.
    name: str = field(default_factory=lambda: secrets.token_hex(6))
    campaign: str = ""  # Its restarts in later jobs have this name too.
    connected: set[str] = field(default_factory=set)  # These are its clients.
    modules: Mapping[str, str] = field(default_factory=dict)  # Its last snapshot has these digests.
    # Under --resume it has dropped these copies, in this order. They are offered when it leaves.
    retained: dict[Copy, None] = field(default_factory=dict)

    # The rest is for the log.
    asked: Asked = field(default_factory=Asked)
    reused: int = 0
    last_report: str = ""
