"""For how long a rank's worker may run without a word from its coordinator.

A coordinator gives a rank up, and runs its tasks elsewhere, when it has *listened* for the rank's
*patience* and heard nothing. The rank's worker must be dead by then. So each receipt for a beat
renews the worker's lease, and a fence kills the worker when that ends.

A coordinator that is busy, frozen or dead sends no receipts, but it does not listen either. It
publishes its listening time in a file, from which a rank can tell that it still has time. A
successor counts from zero, and starts no task again before the rank has come or its time is up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from elastic_mpi.core.pool.messages import Receipt

# The listening time never gets further ahead of what the file says.
UNPUBLISHED = 0.5
# A coordinator takes a closed connection for a dead rank, so a live one has only this long to dial.
REDIAL_WITHIN = 1.0
LONGEST_TURN = 300.0  # A longer suspension is a preemption, and not worth waiting for.


@dataclass
class WorkerLease:
    """Times are on the rank's monotonic clock, except listening times."""

    ends_at: float = -math.inf
    patience: float = 0.0
    _epoch: int = 0
    _heard_on: float = 0.0
    _cut_on: float | None = None

    def confirm(self, epoch: int, receipt: Receipt) -> None:
        self._epoch, self._heard_on, self._cut_on = epoch, receipt.heard_on, None
        self.patience = receipt.patience
        self.ends_at = max(self.ends_at, receipt.sent_at + receipt.patience)

    def observe(self, epoch: int, listened: float, read_at: float, *, is_cut: bool) -> None:
        """Take in what the file of the newest coordinator said, no earlier than `read_at`."""
        if epoch == self._epoch and is_cut:
            self._cut_on = listened if self._cut_on is None else self._cut_on
            if listened - self._cut_on > REDIAL_WITHIN:
                return self.revoke()
        silence = listened + UNPUBLISHED - (self._heard_on if epoch == self._epoch else 0.0)
        self.extend(read_at - max(0.0, silence))

    def extend(self, silent_from: float) -> None:
        """The coordinator can have missed the rank only since then."""
        self.ends_at = max(self.ends_at, silent_from + self.patience)

    def for_guards(self, now: float) -> float:
        """Say until when a wide task's other ranks may run.

        The last beat of one that is cut off now may be a quarter of its patience ago.
        """
        return min(self.ends_at, now + 0.75 * self.patience)

    def revoke(self) -> None:
        self.ends_at, self.patience = -math.inf, 0.0


@dataclass
class Suspensions:
    """Learns for how long a job that runs in turns with others is away."""

    usual: float  # as far as is known
    _longest: float = 0.0

    def add(self, seconds: float) -> None:
        """One suspension makes no habit, so the second longest counts."""
        if seconds <= LONGEST_TURN:
            self.usual = max(self.usual, min(seconds, self._longest))
            self._longest = max(self._longest, seconds)
