"""When a standby takes over, and which standby a coordinator would hand over to.

A standby has two witnesses. The network says whether the coordinator answers. The coordinator's
*lease*, a file that one of its threads renews, says whether it lives. Neither is enough: a busy
coordinator answers nobody, and a standby that is itself cut off hears nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from msgspec import Struct

from elastic_mpi.core.clock import AwakeClock

RENEW_EVERY = 0.2
REPORT_EVERY = 0.4  # a standby, to the coordinator
DEAD_AFTER = 1.2  # a firewall can refuse connections too, so the lease must agree
JUST_DIED_AFTER = 2.5 * RENEW_EVERY  # if its port and its lease have stopped at the same moment
START_TIMEOUT = 3.0
HEIR_GOES_FIRST = 0.6
SUSPENDED_AFTER = 2.0  # A longer gap between two checks was the standby's own freeze.


class Lease(Struct, frozen=True):
    """The field names are part of a stored format."""

    beat: int = 0
    hears_others: bool = False  # someone on another host, outside its own job
    heir: str | None = None
    ended: Literal["stopped", "left"] | None = None
    sections: tuple[int, int] | None = None  # the first script's bounds, as they were last scaled
    later_sections: tuple[tuple[int, int], ...] = ()  # those of the other scripts
    listened: float | None = None  # see `core/pool/worker_lease.py`
    patience: float = 0.0  # how long to wait for it at least, as its job runs in turns


def successor_is_due_within(lease: Lease, *, is_starting: bool, lost_after: float) -> float:
    """For how long after the last renewal of this lease a pool with no coordinator may get one."""
    if lease.ended == "stopped":
        return 0.0
    if lease.heir:
        return max(lost_after, lease.patience) + HEIR_GOES_FIRST + START_TIMEOUT
    return START_TIMEOUT if is_starting and not lease.ended else 0.0


class Port(Enum):
    OPEN = auto()
    REFUSES = auto()
    SILENT = auto()
    UNPUBLISHED = auto()


@dataclass
class LeaderMonitor:
    """One standby's watch over one coordinator."""

    standby: str
    lost_after: float
    _beat: int | None = None
    # A check probes the port and reads the disk, and both may block.
    _awake: AwakeClock = field(default_factory=lambda: AwakeClock(SUSPENDED_AFTER, clamps=True))
    _answered_at: float = 0.0  # This time and the next are on that clock.
    _renewed_at: float = 0.0
    _has_outlived_its_port: bool = True  # A standby that has never had an answer must assume so.

    def answered(self, now: float) -> None:
        self._answered_at = self._awake.read(now)
        self._beat = None
        self._has_outlived_its_port = False

    def look(self, lease: Lease, port: Port, now: float) -> str | None:
        """Why to take over now, if at all."""
        awake = self._awake.read(now)
        if lease.beat != self._beat:
            self._has_outlived_its_port |= self._beat is not None
            self._beat = lease.beat
            self._renewed_at = awake
        unanswered = awake - self._answered_at
        unrenewed = awake - self._renewed_at
        quiet = min(unanswered, unrenewed)
        turn = 0.0 if lease.heir in (None, self.standby) else HEIR_GOES_FIRST
        if lease.ended:
            return "it has left" if unrenewed >= 3 * turn else None
        dead_after = DEAD_AFTER if self._has_outlived_its_port else JUST_DIED_AFTER
        if port is Port.REFUSES and quiet >= dead_after + turn:
            return "it was killed"
        if port is Port.UNPUBLISHED and quiet >= START_TIMEOUT:
            return "it did not start"
        timeout = max(self.lost_after, lease.patience)
        if unanswered < timeout + turn or unanswered < DEAD_AFTER:
            return None
        if unrenewed >= max(timeout / 2, DEAD_AFTER):
            return f"it was silent for {timeout:g} s (--lost-after)"
        if port in (Port.SILENT, Port.REFUSES) and not lease.hears_others:
            return f"it was cut off for {timeout:g} s (--lost-after)"
        return None


@dataclass
class Standbys:
    """Those that report to a coordinator."""

    _known: dict[str, tuple[float, float]] = field(default_factory=dict)  # heard and ends at

    def heard(self, standby: str, time_left: float, now: float) -> None:
        self._known[standby] = now, now + time_left
        self._known = {name: times for name, times in self._known.items() if _is_fresh(times, now)}

    def withdrew(self, standby: str) -> None:
        self._known.pop(standby, None)

    def count(self, now: float) -> int:
        return sum(_is_fresh(times, now) for times in self._known.values())

    def heir(self, now: float, outlasting: float = -math.inf) -> str | None:
        """The one with the most time left, and among equals the first to have come."""
        ends = {name: times[1] for name, times in self._known.items() if _is_fresh(times, now)}
        best = max(ends, key=ends.__getitem__, default=None)
        return best if best and ends[best] > outlasting else None

    def may_be_taking_over(self, now: float, rank_heard_at: float, lost_after: float) -> bool:
        """Whether they have fallen silent with all ranks, as when the coordinator is cut off."""
        heard_at = max((times[0] for times in self._known.values()), default=-math.inf)
        is_recent = 2 * REPORT_EVERY < now - heard_at < 2 * lost_after + START_TIMEOUT
        return is_recent and rank_heard_at < heard_at + REPORT_EVERY

    def all_heard_since(self, since: float, now: float) -> bool:
        return all(times[0] >= since for times in self._known.values() if _is_fresh(times, now))


def _is_fresh(times: tuple[float, float], now: float) -> bool:
    return now - times[0] < 4 * REPORT_EVERY
