"""Decides when a live worker counts as frozen. Times are on its rank's `AwakeClock`."""

from __future__ import annotations

from dataclasses import dataclass

from elastic_mpi.core.pool.reasons import Death, EndReason
from elastic_mpi.core.text import counted

STOPPED_TIMEOUT = 10.0
SILENT_TIMEOUT = 40.0
# This is for `client.run` and the like while no work waits. It equals Dask's own worker-ttl.
CALL_TIMEOUT = 300.0
LEAST_TTL = 5.0  # Dask has the same lower bound.


@dataclass(frozen=True)
class Signs:
    """The signs of life that a rank can see in its worker from outside."""

    stopped: bool
    # This changes whenever its event loop turns or moves much data. It is None at first.
    progress: object
    has_task: bool
    in_call: bool  # Its loop runs a client's function, or sets up a plugin.


@dataclass
class Vitals:
    """Follows the signs of life of one worker."""

    ttl: float | None
    _progress: object = None
    _unstopped_at: float | None = None
    _progressed_at: float = 0.0
    _excused_at: float = 0.0

    def diagnose(self, signs: Signs, work_waits: bool, now: float) -> Death | None:
        """Return why the worker must be killed, or None if it may live."""
        if not signs.stopped or self._unstopped_at is None:
            self._unstopped_at = now
        if signs.progress is None or signs.progress != self._progress:
            self._progress = signs.progress
            self._progressed_at = now
        if signs.has_task:  # A task may hold the GIL for as long as it likes.
            self._excused_at = now
        if now - self._unstopped_at >= STOPPED_TIMEOUT:
            return Death(
                EndReason.STOPPED, f"its process was stopped for {_in_words(STOPPED_TIMEOUT)}"
            )
        ttl = max(self.ttl, LEAST_TTL) if self.ttl else None
        if ttl and now - self._progressed_at >= ttl:
            cause = f"it was silent for {_in_words(ttl)} (Dask's worker-ttl)"
            return Death(EndReason.TTL_EXCEEDED, cause)
        timeout = SILENT_TIMEOUT
        if signs.in_call and not work_waits:
            timeout = max(CALL_TIMEOUT, self.ttl or 0)
        if now - max(self._progressed_at, self._excused_at) >= timeout:
            cause = f"its event loop was silent for {_in_words(timeout)}, with no task running"
            return Death(EndReason.FROZEN, cause)
        return None


def _in_words(seconds: float) -> str:
    return counted(round(seconds), "second")
