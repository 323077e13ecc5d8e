"""Finds hosts on which tasks fail far more often than on the others, and bans them for a while.

A failure counts against its host only once the task has succeeded on another. All failures count
towards the rate of the rest of the pool, over the same stretch of time. Both favour the host.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

# With one rate for all hosts, the chance that a host's evidence ever gets this far is at most one
# in a million, however often it is looked at (Ville's inequality).
EVIDENCE_TO_BAN = math.log(1e6)
WORSE_BY = 3.0  # in the odds of failing. With enough tasks even a slight difference is certain
LEAST_RATE = 0.01
WINDOW = 1000  # successes on a host, so that a good past hides no present fault
BANNED_SHARE = 0.25
FORGET_AFTER = 3600.0


class OutcomeCount(NamedTuple):
    failed: int
    passed: int


@dataclass(slots=True)
class _Record:
    pool_before: OutcomeCount
    seen_at: float
    failed: int = 0
    passed: int = 0
    cleared: int = 0  # failures of tasks that then succeeded elsewhere


@dataclass
class BadHosts:
    ban_time: float  # 0 to ban none
    banned: dict[str, float] = field(default_factory=dict)  # until when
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
        """A task that failed on these has succeeded elsewhere. Returns those that this bans."""
        newly_banned = []
        for host in failed_on:
            if record := self._records.get(host):
                record.cleared = min(record.cleared + 1, record.failed)
                if self.ban_time and self._stands_out(record) and self._can_spare_one(now):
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
            record = self._records[host] = _Record(OutcomeCount(self._failed, self._passed), now)
        record.seen_at = now
        return record

    def _stands_out(self, record: _Record) -> bool:
        own = OutcomeCount(record.cleared, record.passed)
        others = OutcomeCount(
            self._failed - record.pool_before.failed - record.failed,
            self._passed - record.pool_before.passed - record.passed,
        )
        is_worse = own.failed * others.passed > WORSE_BY * others.failed * own.passed
        matters = own.failed >= LEAST_RATE * sum(own)
        return is_worse and matters and evidence(own, others) >= EVIDENCE_TO_BAN

    def _can_spare_one(self, now: float) -> bool:
        in_use = sum(now - record.seen_at < FORGET_AFTER for record in self._records.values())
        return len(self.banned) < max(1, int(BANNED_SHARE * (in_use + len(self.banned))))


def evidence(one: OutcomeCount, other: OutcomeCount) -> float:
    """The log of how much better two unknown rates explain these than the best single rate does."""
    both = OutcomeCount(one.failed + other.failed, one.passed + other.passed)
    single = sum(count * math.log(count / sum(both)) for count in both if count)
    return _averaged(one) + _averaged(other) - single


def _averaged(tally: OutcomeCount) -> float:
    """The log of its likelihood, averaged over all rates with Jeffreys' prior."""
    each = sum(math.lgamma(count + 0.5) for count in tally)
    return each - math.lgamma(sum(tally) + 1) - math.log(math.pi)
