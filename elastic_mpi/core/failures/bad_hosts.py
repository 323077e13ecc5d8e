"""Finds hosts on which tasks fail far more often than on the others, and bans them for a while.

A failure counts against its host only once the task has succeeded on another. All failures count
towards the rate of the rest of the pool, over the same stretch of time. Both favour the host.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# If all hosts have one rate, the chance that a host's evidence ever gets this far is at most one in
# a million, however often it is checked (Ville's inequality).
EVIDENCE_TO_BAN = math.log(1e6)
# The odds of failing must be this much worse, as with enough tasks any difference is certain.
WORSE_BY = 3.0
LEAST_RATE = 0.01
# A host's record starts anew after so many successes, so that a good past hides no fault.
WINDOW = 1000
BANNED_SHARE = 0.25
FORGET_AFTER = 3600.0


class OutcomeCount(NamedTuple):
    failed: int
    passed: int


@dataclass(slots=True)
class _Record:
    """The outcomes on one host, and those of the whole pool before this record began."""

    pool_before: OutcomeCount
    seen_at: float
    failed: int = 0
    passed: int = 0
    cleared: int = 0  # This many of the failed tasks have then succeeded elsewhere.


@dataclass
class BadHosts:
    """The record of each host, and the bans that follow from them."""

    ban_time: float  # With 0, no host is banned.
    banned: dict[str, float] = field(default_factory=dict)  # The values say when each ban ends.
    _records: dict[str, _Record] = field(default_factory=dict)
    _failed: int = 0
    _passed: int = 0

    def failed(self, host: str, now: float) -> None:
        if host not in self.banned:
            self._record_of(host, now).failed += 1
            self._failed += 1

    def succeeded(self, host: str, now: float) -> None:
        if host not in self.banned:
            self._record_of(host, now).passed += 1
            self._passed += 1

    def cleared(self, failed_on: Iterable[str], now: float) -> list[str]:
        """Note that a task that failed on these hosts has succeeded. Return the new bans."""
        newly_banned = []
        for host in failed_on:
            if record := self._records.get(host):
                record.cleared = min(record.cleared + 1, record.failed)
                if self.ban_time and self._is_outlier(record) and self._can_ban_another(now):
                    self.banned[host] = now + self.ban_time
                    del self._records[host]
                    newly_banned.append(host)
        return newly_banned

    def expired(self, now: float) -> list[str]:
        return [host for host, until in self.banned.items() if now >= until]

    def lift(self, host: str) -> None:
        del self.banned[host]

    def _record_of(self, host: str, now: float) -> _Record:
        record = self._records.get(host)
        if record is None or record.passed >= WINDOW:
            record = _Record(OutcomeCount(self._failed, self._passed), now)
            self._records[host] = record
        record.seen_at = now
        return record

    def _is_outlier(self, record: _Record) -> bool:
        own = OutcomeCount(record.cleared, record.passed)
        others = OutcomeCount(
            self._failed - record.pool_before.failed - record.failed,
            self._passed - record.pool_before.passed - record.passed,
        )
        is_worse = own.failed * others.passed > WORSE_BY * others.failed * own.passed
        matters = own.failed >= LEAST_RATE * sum(own)
        return is_worse and matters and evidence(own, others) >= EVIDENCE_TO_BAN

    def _can_ban_another(self, now: float) -> bool:
        in_use = sum(now - record.seen_at < FORGET_AFTER for record in self._records.values())
        return len(self.banned) < max(1, int(BANNED_SHARE * (in_use + len(self.banned))))


def evidence(one: OutcomeCount, other: OutcomeCount) -> float:
    """Return the log of how much better two unknown rates explain these than any one rate does."""
    both = OutcomeCount(one.failed + other.failed, one.passed + other.passed)
    single = sum(count * math.log(count / sum(both)) for count in both if count)
    return _averaged(one) + _averaged(other) - single


def _averaged(tally: OutcomeCount) -> float:
    """Return the log of the likelihood, averaged over all rates with Jeffreys' prior."""
    each = sum(math.lgamma(count + 0.5) for count in tally)
    return each - math.lgamma(sum(tally) + 1) - math.log(math.pi)
