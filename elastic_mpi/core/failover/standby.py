"""Decides when a standby takes over, and which standby a coordinator would hand over to.

A standby has two sources of evidence. The network says whether the coordinator answers. The
coordinator's *lease*, a file that one of its threads renews, says whether it lives. Neither is
enough: a busy coordinator answers nobody, and a standby that is itself cut off hears nothing.

A standby takes over if the lease is no longer renewed, or says that the coordinator hears from no
other host. While the lease is renewed, it waits if the port accepts connections, or if the
coordinator hears others. With only two hosts it cannot tell which of them is cut off, and takes
over.

The lease is on a shared file system, so a coordinator *rests* between renewals while nobody needs
them. The lease states the rest, and its readers allow for it. A standby that has just been answered
need not: its coordinator stops resting as soon as a report is overdue.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from elastic_mpi.core.clock import AwakeClock

RENEW_EVERY = 0.2
LONGEST_REST = 2.8
ALERT_FOR = 3.0  # A coordinator does not rest for this long after it has lost a standby or a rank.
REPORT_EVERY = 0.4  # A standby reports to the coordinator this often.
DEAD_AFTER = 1.2  # A firewall can refuse connections too, so the lease must be this stale as well.
# This suffices if the port and the lease have stopped at the same moment.
JUST_DIED_AFTER = 2.5 * RENEW_EVERY
START_TIMEOUT = 3.0
PREFERRED_HEAD_START = 0.6  # The other standbys wait this much longer than the preferred one.
SUSPENDED_AFTER = 2.0  # A longer gap between two checks was the standby's own freeze.


class Lease(Struct, frozen=True, rename={"preferred_standby": "heir", "least_timeout": "patience"}):
    """The contents of a coordinator's lease file. The field names are part of a stored format."""

    beat: int = 0
    hears_others: bool = False  # It hears someone on another host, outside its own job.
    preferred_standby: str | None = None
    ended: Literal["stopped", "left"] | None = None
    # These are the bounds of the first job script, as they were last scaled.
    sections: tuple[int, int] | None = None
    later_sections: tuple[tuple[int, int], ...] = ()  # These are the bounds of the other scripts.
    listened: float | None = None  # `core/pool/worker_lease.py` explains the listening time.
    # A standby waits at least this long, because the coordinator's job runs in turns with others.
    least_timeout: float = 0.0
    rest: float = 0.0  # The next renewal may come this much later than `RENEW_EVERY`.
    at: float | None = None  # This is the time of the renewal, on the journal's clock.
    keep_limit: str | None = None  # `elastic-mpi keep-limit` has changed it to this.

    @property
    def listened_at_most(self) -> float:
        """Return the listening time that may be reached by the end of the rest."""
        return (self.listened or 0.0) + self.rest


def longest_rest(lost_after: float) -> float:
    """Return the rest of an undisturbed coordinator. It shortens workers' leases by as much."""
    return min(LONGEST_REST, round(lost_after / 7, 2))


def is_renewal_due(written: Lease, present: Lease, age: float) -> bool:
    """Return whether to replace a lease that was written `age` seconds ago. News ends a rest."""
    without_news = structs.replace(
        written, beat=present.beat, listened=present.listened, at=present.at
    )
    return age >= written.rest or present != without_news


def successor_is_due_within(lease: Lease, *, is_starting: bool, lost_after: float) -> float:
    """Return how long after this lease's last renewal a successor may still appear."""
    if lease.ended == "stopped":
        return 0.0
    if lease.preferred_standby:
        timeout = max(lost_after, lease.least_timeout)
        return timeout + lease.rest + PREFERRED_HEAD_START + START_TIMEOUT
    return START_TIMEOUT if is_starting and not lease.ended else 0.0


class Port(Enum):
    """The result of probing the coordinator's port."""

    OPEN = auto()
    REFUSES = auto()
    SILENT = auto()
    UNPUBLISHED = auto()


@dataclass
class LeaderMonitor:
    """Weighs one standby's evidence on whether one coordinator is gone."""

    standby: str
    lost_after: float
    _beat: int | None = None
    # A check probes the port and reads the disk, and both may block.
    _awake: AwakeClock = field(default_factory=lambda: AwakeClock(SUSPENDED_AFTER, clamps=True))
    _answered_at: float = 0.0  # This time and the next are on that clock.
    _renewed_at: float = 0.0
    _has_outlived_its_port: bool = True  # A standby that has never had an answer must assume so.

    def answered(self, now: float) -> None:
        """Note that the coordinator has answered this standby."""
        self._answered_at = self._awake.read(now)
        self._beat = None
        self._has_outlived_its_port = False

    def check(self, lease: Lease, port: Port, now: float) -> str | None:
        """Take in a check of a silent coordinator. Return why to take over now, or None."""
        awake = self._awake.read(now)
        self._has_outlived_its_port |= bool(self._awake.gap)  # Its alert may be over by now.
        if lease.beat != self._beat:
            self._has_outlived_its_port |= self._beat is not None
            self._beat = lease.beat
            self._renewed_at = awake
        unanswered = awake - self._answered_at
        unrenewed = awake - self._renewed_at
        quiet = min(unanswered, unrenewed)
        turn = 0.0 if lease.preferred_standby in (None, self.standby) else PREFERRED_HEAD_START
        if lease.ended:
            return "it has left" if unrenewed >= 3 * turn else None
        stale_after = DEAD_AFTER + lease.rest
        dead_after = stale_after if self._has_outlived_its_port else JUST_DIED_AFTER
        if port is Port.REFUSES and quiet >= dead_after + turn:
            return "it was killed"
        if port is Port.UNPUBLISHED and quiet >= START_TIMEOUT + lease.rest:
            return "it did not start"
        timeout = max(self.lost_after, lease.least_timeout)
        if unanswered < timeout + turn or unanswered < DEAD_AFTER:
            return None
        if unrenewed >= max(timeout / 2, stale_after):
            return f"it was silent for {timeout:g} s (--lost-after)"
        if port in (Port.SILENT, Port.REFUSES) and not lease.hears_others:
            return f"it was cut off for {timeout:g} s (--lost-after)"
        return None

    def serves_on_for(self, lease: Lease) -> float:
        """Return for how long the coordinator may go on after a claim, before it notices that."""
        is_renewed = self._awake.seconds - self._renewed_at < DEAD_AFTER + lease.rest
        return lease.rest if is_renewed and self._has_outlived_its_port and not lease.ended else 0.0


class _StandbyReport(NamedTuple):
    heard_at: float
    ends_at: float


@dataclass
class Standbys:
    """The standbys that report to a coordinator."""

    _reports: dict[str, _StandbyReport] = field(default_factory=dict)

    def heard(self, standby: str, time_left: float, now: float) -> None:
        self._reports[standby] = _StandbyReport(now, now + time_left)
        reports = self._reports.items()
        self._reports = {name: each for name, each in reports if now - each.heard_at < ALERT_FOR}

    def withdrew(self, standby: str) -> None:
        self._reports.pop(standby, None)

    def count(self, now: float) -> int:
        return len(self._fresh(now))

    def preferred(self, now: float, outlasting: float = -math.inf) -> str | None:
        """Return the preferred standby, if its job ends later than `outlasting`.

        It is the one with the most time left, and among equals the first to have come.
        """
        ends = {name: report.ends_at for name, report in self._fresh(now).items()}
        best = max(ends, key=ends.__getitem__, default=None)
        return best if best and ends[best] > outlasting else None

    def may_be_taking_over(self, now: float, rank_heard_at: float, lost_after: float) -> bool:
        """Return whether they fell silent with all ranks, as when the coordinator is cut off."""
        heard_at = max((report.heard_at for report in self._reports.values()), default=-math.inf)
        is_recent = 2 * REPORT_EVERY < now - heard_at < 2 * lost_after + START_TIMEOUT
        return is_recent and rank_heard_at < heard_at + REPORT_EVERY

    def is_any_overdue(self, now: float) -> bool:
        """Return whether a standby has just fallen silent, and so may be watching the lease."""
        silences = (now - report.heard_at for report in self._reports.values())
        return any(1.5 * REPORT_EVERY < silence < ALERT_FOR for silence in silences)

    def all_heard_since(self, since: float, now: float) -> bool:
        return all(report.heard_at >= since for report in self._fresh(now).values())

    def _fresh(self, now: float) -> dict[str, _StandbyReport]:
        reports = self._reports.items()
        return {name: each for name, each in reports if now - each.heard_at < 4 * REPORT_EVERY}
