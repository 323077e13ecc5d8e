"""Decides for how long a rank's worker may run without a word from its coordinator.

A coordinator gives a rank up, and runs its tasks elsewhere, when it has *listened* for the rank's
timeout and heard nothing. The rank's worker must be dead by then. So each receipt for a beat renews
the worker's lease, and a fence kills the worker when the lease ends.

A coordinator that is busy, frozen or dead sends no receipts, but it does not listen either. It
publishes its listening time in a file, from which a rank can tell that it still has time. A
successor counts from zero, and starts no task again before the rank has come or its time is up.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from elastic_mpi.core.pool.messages import Receipt

# The listening time never gets further than this ahead of what the file allows.
UNPUBLISHED = 0.5
# A coordinator takes a closed connection for a dead rank, so a live one has only this long to dial.
REDIAL_WITHIN = 1.0
LONGEST_TURN = 300.0  # A longer suspension is a preemption, and not worth waiting for.


@dataclass
class WorkerLease:
    """The time until which a worker may run.

    Times are on the rank's monotonic clock, except for the coordinator's listening times.
    """

    ends_at: float = -math.inf
    timeout: float = 0.0
    _epoch: int = 0
    _heard_on: float = 0.0
    _cut_on: float = math.inf

    def confirm(self, epoch: int, receipt: Receipt) -> None:
        """Renew the lease by a receipt from the coordinator of this epoch."""
        self._epoch = epoch
        self._heard_on = receipt.heard_on
        self._cut_on = math.inf
        self.timeout = receipt.timeout
        self.ends_at = max(self.ends_at, receipt.sent_at + receipt.timeout)

    def observe(
        self, epoch: int, listened: float, read_at: float, *, is_cut: bool, rest: float = 0.0
    ) -> None:
        """Take in what the file of the newest coordinator said, no earlier than `read_at`.

        That coordinator may have listened for its `rest` since, without a word in the file.
        """
        at_most = listened + rest
        if epoch == self._epoch and is_cut:
            self._cut_on = min(self._cut_on, at_most)
            if listened - self._cut_on > REDIAL_WITHIN:
                return self.revoke()
        silence = at_most + UNPUBLISHED - (self._heard_on if epoch == self._epoch else 0.0)
        self.extend(read_at - max(0.0, silence))

    def extend(self, silent_from: float) -> None:
        """Renew the lease, given that the coordinator can have missed the rank only since then."""
        self.ends_at = max(self.ends_at, silent_from + self.timeout)

    def guard_deadline(self, now: float) -> float:
        """Return the time until which the other ranks of a multi-rank task may run.

        If one of them is cut off now, its last beat may be a quarter of the timeout ago.
        """
        return min(self.ends_at, now + 0.75 * self.timeout)

    def revoke(self) -> None:
        self.ends_at = -math.inf
        self.timeout = 0.0


@dataclass
class Suspensions:
    """Learns for how long a job that runs in turns with others is away."""

    usual: float  # This is the usual length of a suspension, as far as it is known.
    _longest: float = 0.0

    def add(self, seconds: float) -> None:
        """Note a suspension. A single one may be an exception, so the second longest counts."""
        if seconds <= LONGEST_TURN:
            self.usual = max(self.usual, min(seconds, self._longest))
            self._longest = max(self._longest, seconds)
