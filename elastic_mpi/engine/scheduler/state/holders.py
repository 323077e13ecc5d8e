"""What keeping needs to know of the workers that hold results."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Protocol

from distributed.scheduler import WorkerState

from elastic_mpi.core.pool.attempts import Place


class Holders(Protocol):
    draining: set[WorkerState]
    held: dict[WorkerState, set[str]]

    def is_leaving(self, ws: WorkerState) -> bool:
        """Its section drains, or it is held, and may be replaced."""

    def place_of(self, ws: WorkerState) -> Place: ...

    def group_of(self, ws: WorkerState) -> Hashable:
        """Equal for workers that one cancellation takes together."""

    def has_rank(self, ws: WorkerState) -> bool:
        """A stock worker has none. It writes no copies, and goes to no new coordinator."""
