"""Sees that a worker begins a task only with the version of the user's modules that it is for."""

from __future__ import annotations

import math
import time

from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot

REPORT_EVERY = 1.0


class TaskCode:
    def __init__(self) -> None:
        self._snapshots = {modules.pinned.id: modules.pinned} if modules.pinned else {}
        self._fitting: tuple[Snapshot, int] | None = None  # and `modules.changes` at that time
        self._reported_at = -math.inf

    @property
    def ids(self) -> list[str]:
        return list(self._snapshots)

    def add(self, packed: bytes) -> None:
        snapshot = Snapshot.unpack(packed)
        self._snapshots.setdefault(snapshot.id, snapshot)

    def find(self, snapshot_id: str | None) -> Snapshot | None:
        return self._snapshots[snapshot_id] if snapshot_id else None

    def fits(self, snapshot: Snapshot | None) -> bool:
        """Whether all that has been imported agrees with it."""
        if snapshot is None or self._fitting == (state := (snapshot, modules.changes)):
            return True
        if modules.outdated_by(snapshot):
            return False
        self._fitting = state
        return True

    def is_report_due(self) -> bool:
        if is_due := time.monotonic() > self._reported_at + REPORT_EVERY:
            self._reported_at = time.monotonic()
        return is_due
