"""Ensures that a worker begins a task only with the version of the user's modules that it needs."""

from __future__ import annotations

import math
import time

from elastic_mpi.code.loading import modules
from elastic_mpi.code.snapshot import Snapshot

REPORT_INTERVAL = 1.0


class TaskCode:
    """The snapshots that this worker has been sent."""

    def __init__(self) -> None:
        self._snapshots = {modules.pinned.id: modules.pinned} if modules.pinned else {}
        # This is the last snapshot that fitted, with `modules.changes` at that time.
        self._last_fit: tuple[Snapshot, int] | None = None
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
        """Return whether all imported modules agree with a snapshot."""
        if snapshot is None:
            return True
        state = snapshot, modules.changes
        if state == self._last_fit:
            return True
        if modules.outdated_by(snapshot):
            return False
        self._last_fit = state
        return True

    def is_report_due(self) -> bool:
        is_due = time.monotonic() > self._reported_at + REPORT_INTERVAL
        if is_due:
            self._reported_at = time.monotonic()
        return is_due
